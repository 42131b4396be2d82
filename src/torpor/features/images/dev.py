"""The recipe of the built-in image `dev`: `base` with the tools that a coding agent expects."""

from __future__ import annotations

from torpor.core.builds import BASE
from torpor.images import packages
from torpor.images.recipe import Configure, FromImage, Install, Recipe, Run

_NODE_MAJOR = 26

_DEBIAN = [
    *("gcc", "g++", "libc6-dev", "make", "pkgconf", "python3-dev"),
    *("ripgrep", "jq", "patch", "unzip", "xz-utils", "less", "openssh-client", "nano", "vim-tiny"),
]
_APT = packages.command(Install(kind="apt", packages=_DEBIAN))
# Debian's Node is years old, so it comes from conda-forge, by way of Rattler, conda's own library.
# Its folder is the user's, so that `npm install -g` needs no sudo.
_SCRIPT = f"""set -e
"$@"
work=$(mktemp -d)
export PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 RATTLER_CACHE_DIR="$work/cache"
python3 -m pip install uv
python3 -m pip install --target "$work" py-rattler==0.30.0
PYTHONPATH=$work python3 - <<'END'
import asyncio, rattler
async def main():
    host = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], ["nodejs={_NODE_MAJOR}"], virtual_packages=host)
    await rattler.install(records, "/opt/node", show_progress=False)
asyncio.run(main())
END
rm -rf "$work"
chown -R user: /opt/node
"""

RECIPE = Recipe(
    source=FromImage(name=BASE),
    steps=[
        # One step, whose arguments are apt's command, since each step packs the whole image again.
        Run(command=["/bin/sh", "-c", _SCRIPT, "dev", *_APT.command]),
        # Last, so that the programs that come with Node's libraries, such as openssl, hide none of Debian's.
        Configure(env={"PATH": "$PATH:/opt/node/bin", "EDITOR": "nano"}),
    ],
)
