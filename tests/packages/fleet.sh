# Debian's PostgreSQL. Left to itself the package would make a cluster and start it as a service.
if ! compgen -G '/usr/lib/postgresql/*/bin/initdb' > /dev/null; then
    as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }
    echo "Installing postgresql"
    rule=/etc/postgresql-common/createcluster.d/torpor-tests.conf
    echo 'create_main_cluster = false' | as_root install -D -m 644 /dev/stdin "$rule"
    trap 'as_root rm -f "$rule"' EXIT
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends postgresql > /dev/null 9>&-
fi
