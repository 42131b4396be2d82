# Runs once, as root, inside the test host's new tree.
echo testhost > /etc/hostname
useradd --create-home --uid 1000 --shell /bin/bash --groups kvm user
mktirfs -m no -M no --include-modules=virtio_pci,virtio_blk -o /boot/initrd.img-"$(ls /lib/modules)" "$(ls /lib/modules)"
chmod 644 /boot/initrd.img-*
echo 'virtio_console' > /etc/modules-load.d/commands.conf

# The second disk has the code under test, and the artifacts of its cache.
mkdir /opt/torpor
cat > /etc/fstab << 'END'
/dev/vda / ext4 defaults 0 0
/dev/vdb /opt/torpor erofs ro 0 0
END
echo /opt/torpor/src > /usr/local/lib/python3.11/dist-packages/torpor.pth
printf '#!/bin/sh\nexec /usr/bin/python3 -m torpor "$@"\n' > /usr/local/bin/torpor
chmod 755 /usr/local/bin/torpor
python3 -m compileall -q -j 0 /usr/local/lib/python3.11/dist-packages

cat > /etc/systemd/system/commands.service << 'END'
[Unit]
Description=Run the test's commands
After=systemd-user-sessions.service systemd-logind.service

[Service]
ExecStart=/usr/bin/python3 -IS /usr/local/lib/commands.py
Restart=always

[Install]
WantedBy=multi-user.target
END
systemctl --quiet enable commands.service
systemctl --quiet mask apt-daily.timer apt-daily-upgrade.timer dpkg-db-backup.timer e2scrub_all.timer \
    e2scrub_reap.service fstrim.timer getty.target

# Emulation makes each program that a boot starts cost a fraction of a second, so leave out what no test needs.
systemctl --quiet mask dev-hugepages.mount dev-mqueue.mount modprobe@.service proc-sys-fs-binfmt_misc.automount \
    sys-kernel-config.mount sys-kernel-debug.mount sys-kernel-tracing.mount systemd-binfmt.service \
    systemd-random-seed.service systemd-sysusers.service systemd-update-utmp.service \
    systemd-update-utmp-runlevel.service systemd-tmpfiles-clean.timer
find /lib/systemd/system-generators /lib/systemd/user-generators -type f ! -name systemd-fstab-generator -delete
# udev looks only at the disks and the command port. A test that needs /dev/kvm runs `modprobe kvm_amd`.
mkdir /etc/systemd/system/systemd-udev-trigger.service.d
cat > /etc/systemd/system/systemd-udev-trigger.service.d/few.conf << 'END'
[Service]
ExecStart=
ExecStart=udevadm trigger --action=add --subsystem-match=block --subsystem-match=virtio-ports
END
