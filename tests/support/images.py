"""Images for tests. Their steps are kept in `TORPOR_CACHE`, so each runs once for all homes."""

from pathlib import Path

from support.archives import busybox, tar
from torpor import Image

RECIPES = {
    "node": Image.base().apt("nodejs", "npm"),
    "postgres": Image.base().apt("postgresql"),
    "redis": Image.base().apt("redis-server"),
    "chromium": Image.base().apt("chromium"),
}


def image(name, recipe=None):
    """Build `recipe`, or the one of that name above, in the current home. Returns the name."""
    return (recipe or RECIPES[name]).build(name, on_log=lambda text: print(text, end="")).name


def busybox_recipe(folder: Path, *entries):
    """A tiny image that needs no network."""
    (path := folder / "busybox.tar").write_bytes(tar(*busybox(), *entries))
    return Image.from_archive(path)
