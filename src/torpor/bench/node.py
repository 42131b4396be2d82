"""Copies the host's Node into a sandbox, since `base` has none."""

from __future__ import annotations

import re
import subprocess
import tarfile
from pathlib import Path

NODE = "/tmp/node/bin/node"
_GLIBC = re.compile(r"lib(c|m|dl|rt|pthread|resolv|util)\.so")
# Its OpenSSL looks for settings under the host's path, and gives up if the guest's user may not look there.
_WRAPPER = """#!/bin/sh
OPENSSL_CONF=/dev/null LD_LIBRARY_PATH=/tmp/node/lib exec /tmp/node/bin/node.real "$@"
"""


def pack(node: Path, archive: Path) -> None:
    """A tar file to unpack in /tmp: the program, its libraries, and npm if that is installed beside it."""
    node = node.resolve()
    linked = subprocess.run(["ldd", node], capture_output=True, text=True, check=False).stdout
    wrapper = archive.with_suffix(".sh")
    wrapper.write_text(_WRAPPER)
    wrapper.chmod(0o755)
    with tarfile.open(archive, "w", dereference=True) as tar:
        tar.add(wrapper, "node/bin/node")
        tar.add(node, "node/bin/node.real")
        for name, path in re.findall(r"(\S+) => (/\S+)", linked):
            if not _GLIBC.match(name):
                tar.add(path, f"node/lib/{name}")
        if (npm := node.parent.parent / "lib/node_modules/npm").is_dir():
            tar.add(npm, "node/npm")
