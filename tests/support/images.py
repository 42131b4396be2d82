"""Images for tests. Their steps are kept in `TORPOR_CACHE`, so each runs once for all homes."""

from pathlib import Path

from support.archives import busybox, tar
from torpor import Image, config

# Unpacked and not installed, which spares dpkg's work on a hundred packages and the drivers for a GPU.
_CHROMIUM = """set -e
apt-get -qq update
apt-get -qq --download-only --no-install-recommends install chromium-headless-shell
cd /var/cache/apt/archives
rm -f *llvm* *mesa* libz3* libicu*
for deb in *.deb; do dpkg-deb --fsys-tarfile "$deb"; done |
    tar -x --ignore-zeros --keep-directory-symlink --exclude=./usr/share/doc -C /
rm -r *.deb /var/lib/apt/lists/*
"""
RECIPES = {
    "tools": Image.base().apt(
        *("postgresql", "redis-server", "tmux", "nano", "gdb-minimal", "gcc", "libc6-dev", "make"),
        *("openssh-server", "nginx-light", "gpg-agent"),
    ),
    "chromium": Image.base().run(_CHROMIUM),
}


def image(name, recipe=None):
    """Build `recipe`, or the one of that name above, in the current home. Returns the name."""
    return (recipe or RECIPES[name]).build(name, on_log=lambda text: print(text, end="")).name


def busybox_recipe(folder: Path, *entries):
    """A tiny image that needs no network."""
    (path := folder / "busybox.tar").write_bytes(tar(*busybox(), *entries))
    return Image.from_archive(path)


def cache_without_steps(folder: Path):
    """A `TORPOR_CACHE` with the shared toolchain and a step cache of its own.

    It is for a test that empties the step cache, as `DELETE /image-cache` does, since other tests take
    minutes to build their images again.
    """
    folder.mkdir(exist_ok=True)
    for part in config.cache().iterdir():
        if part.name != "builds":
            (folder / part.name).symlink_to(part)
    return str(folder)
