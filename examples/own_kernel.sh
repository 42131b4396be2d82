#!/bin/sh
# What a kernel of its own adds. Run it in a sandbox that was created with runtime="microvm".
set -eu

sudo install -m 4755 /usr/bin/id /tmp/root-id
echo "setuid: running as uid $(/tmp/root-id -u)"

sudo sh -eu <<'END'
mkdir -p /sys/fs/cgroup/small
echo 32M > /sys/fs/cgroup/small/memory.max
echo $$ > /sys/fs/cgroup/small/cgroup.procs
echo "cgroup: $(cut -d: -f3 /proc/self/cgroup) allows $(cat /sys/fs/cgroup/small/memory.max) bytes"

mkdir -p /tmp/box
mount -t tmpfs box /tmp/box
echo "mount: $(stat -f -c %T /tmp/box)"

# A container: that cgroup, namespaces of its own, and an overlay on the image as its root.
cd /tmp/box
mkdir changes work root
mount -t overlay -o lowerdir=/.torpor/image,upperdir=changes,workdir=work box root
mount -t proc proc root/proc  # unshare mounts the container's own over it
unshare --pid --fork --net --uts --ipc --root=root --mount-proc sh -c '
    echo box > /proc/sys/kernel/hostname
    echo "container: pid $$ on $(uname -n) sees only" $(grep -o "[a-z0-9]*:" /proc/net/dev | tr -d :)'
END
