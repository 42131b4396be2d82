# Turn a tree of unpacked packages into an installed Debian, and pack it. Arguments: more packages to install.
# This runs in jail.py under fakeroot, which remembers the owners that a single uid cannot really give.

say() { echo "torpor: $*"; }

say "installing the essential packages"
: > /var/lib/dpkg/status
# The scripts of these packages need awk before mawk has offered it, and users before they name any.
ln -s mawk /usr/bin/awk
printf '#!/bin/sh\nexit 101\n' > /usr/sbin/policy-rc.d
chmod 755 /usr/sbin/policy-rc.d
dpkg --force-depends --force-unsafe-io --install /mnt/debs/base-passwd.deb
dpkg --force-depends --force-unsafe-io --install /mnt/debs/base-files.deb
dpkg --force-depends --force-unsafe-io --install /mnt/debs/*.deb

say "reading the package lists"
apt-get update --error-on=any
apt-get --yes dist-upgrade
apt-get --yes install -- "$@"

say "finishing"
useradd --uid 1000 --user-group --create-home --shell /bin/bash user
# A sandbox is disposable, so pip needs no virtual environment there.
rm -f /usr/lib/python3*/EXTERNALLY-MANAGED
printf '[global]\nbreak-system-packages = true\nroot-user-action = ignore\n' > /etc/pip.conf
cp /mnt/guest.list /etc/apt/sources.list
sh -e /mnt/script.sh

# Leave nothing that tells of the host.
echo sandbox > /etc/hostname
printf '127.0.0.1\tlocalhost\n::1\tlocalhost\n' > /etc/hosts
: > /etc/resolv.conf
find /var/cache/apt /var/lib/apt/lists /var/log /tmp -type f -delete
rm -f /var/cache/ldconfig/aux-cache /var/cache/debconf/*-old /var/lib/dpkg/*-old /etc/machine-id

say "packing the image"
sh -e /mnt/pack.sh
