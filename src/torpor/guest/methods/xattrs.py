"""Sets the image's extended attributes at boot, because gVisor cannot read them from EROFS."""

from __future__ import annotations

import contextlib
import json
import os

from ..agent import agent

_LISTING = "/.torpor/xattrs.json"
_DONE = "/.torpor/xattrs.set"  # in the writable layer, so that stop and start keep what the user changed


@agent.on_boot
async def set_xattrs() -> None:
    if not os.path.exists(_LISTING) or os.path.exists(_DONE):
        return
    with contextlib.suppress(OSError, ValueError, KeyError), open(_LISTING, "rb") as listing:
        for path, attributes in json.load(listing)["files"].items():
            with contextlib.suppress(OSError, ValueError):
                for name, value in attributes.items():
                    os.setxattr(path, name, bytes.fromhex(value), follow_symlinks=False)
        os.close(os.open(_DONE, os.O_CREAT, 0o600))
