#!/bin/busybox sh
# A microVM's first program. It lays out under /image what gVisor gives an agent, and starts the steward.
# The disks are in the order of torpor.runtime.microvm.machine.DISKS.
set -e
export PATH=/bin
busybox mkdir -p /dev /proc /sys /image /system /lib /sbin
busybox mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t devtmpfs dev /dev
for module in /first/*.ko; do insmod "$module"; done
mount -t erofs -o ro /dev/vda /image
mount -t erofs -o ro /dev/vdb /system

# The kernel loads its other modules when a program first needs them.
ln -s /system/modules /lib/modules
ln -s /bin/busybox /sbin/modprobe
modprobe -a overlay virtio_net

# No journal: a disk is only ever kept together with the memory that belongs to it.
format() {
    MKE2FS_CONFIG=/system/mke2fs.conf /system/lib/ld-linux-x86-64.so.2 --library-path /system/lib \
        /system/mke2fs -q -t ext4 -T default -b 4096 -i 8192 -m 0 -O ^has_journal,^resize_inode,sparse_super2 \
        -E nodiscard,assume_storage_prezeroed=1,num_backup_sb=0 "$1"
    mount -t ext4 -o noatime,discard "$1" "$2"
}
format /dev/vdc /image/.torpor/disk
format /dev/vdd /image/.torpor/state
for name in python agent; do
    mount -o bind "/.torpor/$name" "/image/.torpor/$name"
    mount -o remount,bind,ro "/image/.torpor/$name"
done

mkdir /dev/pts /dev/shm
mount -t devpts -o gid=5,mode=620,ptmxmode=666 devpts /dev/pts
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr
chmod 666 /dev/fuse

ip link set lo up
ip address add 169.254.77.2/30 dev eth0
ip link set eth0 up
ip route add default via 169.254.77.1
echo 0 > /proc/sys/net/ipv4/ip_unprivileged_port_start
ulimit -n 65536

exec /.torpor/python/bin/python3 -IS -c '
import sys
sys.path.insert(0, "/.torpor/agent")
from guest.machine.steward import main
main()'
