# Debian's PostgreSQL. Left to itself the package would make a cluster and start it as a service.
if ! compgen -G '/usr/lib/postgresql/*/bin/initdb' > /dev/null; then
    echo "Installing postgresql"
    rule=/etc/postgresql-common/createcluster.d/torpor-tests.conf
    echo 'create_main_cluster = false' | install -D -m 644 /dev/stdin "$rule"
    trap 'rm -f "$rule"' EXIT
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends postgresql > /dev/null 9>&-
fi
