# The disk and the kernel of the emulated test host (tests/support/emulated): Debian with systemd, an
# ordinary user, and Torpor's dependencies. Torpor itself is added each time that a test starts the host.
folder=$TORPOR_TEST_TOOLS/host
requirements=$(uv export --quiet --frozen --no-dev --no-emit-project --no-header)
recipe=$(cat tests/packages/host.sh tests/support/emulated/{commands.py,customize.sh} - <<< "$requirements" | sha256sum)
[ "$(cat "$folder/done" 2> /dev/null)" != "$recipe" ] || exit 0

echo "Building the test host's image"
rm -rf --one-file-system "$folder"
mkdir -p "$folder"
uv pip install --quiet --no-config --python .venv/bin/python --python-version 3.11 --link-mode copy \
    --python-platform x86_64-manylinux_2_36 --target "$folder/dependencies" --requirements - <<< "$requirements"

mirror=$(.venv/bin/python -c 'from torpor.toolchain import mirror; print(mirror.choose().url)')
packages=linux-image-cloud-amd64,tiny-initramfs,kmod,systemd-sysv,udev,dbus-user-session,libpam-systemd
packages+=,iproute2,nftables,procps,python3
mmdebstrap --quiet --variant=apt --architectures=amd64 --include="$packages" \
    --dpkgopt=force-unsafe-io --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
    --customize-hook="sync-in '$folder/dependencies' /usr/local/lib/python3.11/dist-packages" \
    --customize-hook='upload tests/support/emulated/commands.py /usr/local/lib/commands.py' \
    --customize-hook='chroot "$1" sh -eu < tests/support/emulated/customize.sh' \
    bookworm "$folder/tree" "$mirror" 9>&-

cp "$folder"/tree/boot/vmlinuz-* "$folder/kernel"
cp "$folder"/tree/boot/initrd.img-* "$folder/initrd"
mke2fs -q -t ext4 -E lazy_itable_init=0,lazy_journal_init=0 -d "$folder/tree" "$folder/disk" 8G > /dev/null
rm -rf --one-file-system "$folder/tree" "$folder/dependencies"
echo "$recipe" > "$folder/done"
