"""How full the sandbox's disk is."""

from __future__ import annotations

import os
from typing import Any

from ..agent import agent
from ..streams import Stream


@agent.method("disk")
async def disk(stream: Stream) -> dict[str, Any]:
    status = os.statvfs("/.torpor/disk")
    return {"used": (status.f_blocks - status.f_bfree) * status.f_frsize}
