"""Methods that do nothing. An older guest agent lacks them, and would ignore the options that they name."""

from __future__ import annotations

from ..agent import agent
from ..streams import Stream


async def knows(stream: Stream) -> None:
    return


for _option in ("groups", "keep_owners", "languages", "long_commands", "mounts", "restart"):
    agent.method(f"knows.{_option}")(knows)
