# /// script
# requires-python = ">=3.11"
# dependencies = ["py-rattler==0.30.0"]
# ///
"""Install packages from conda-forge: `uv run --script scripts/install-conda.py FOLDER PACKAGE...`.

Rattler is the conda project's own library, so the machine needs no conda or micromamba.
"""

import asyncio
import sys

from rattler import VirtualPackage, install, solve


async def main(folder, *packages):
    records = await solve(["conda-forge"], packages, virtual_packages=VirtualPackage.detect())
    await install(records, folder, show_progress=False)


asyncio.run(main(*sys.argv[1:]))
