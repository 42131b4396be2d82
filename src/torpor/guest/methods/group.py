"""The guest's side of its group. See the package `guest.group`."""

from __future__ import annotations

from typing import Any

from ..agent import agent
from ..group import ports
from ..group.peer import Peer, named, peers
from ..streams import CallError, Stream


@agent.on_config
def follow_members(former: dict[str, Any]) -> None:
    group = agent.config.get("group")
    lives = group["lives"] if group else {}
    for alias in lives:
        if alias not in peers:
            high, low = divmod(len(peers), 250)
            peers[alias] = Peer(alias, f"{ports.PEERS}{high % 256}.{low + 1}")
    for alias, peer in peers.items():
        peer.follow([group["life"], lives[alias]] if group and alias in lives else None)


def _not_yet(name: str) -> CallError:
    return CallError("member_not_found", f"it has not been told of the member {name}", "NotFoundError")


@agent.method("group.receive")
async def receive(stream: Stream) -> None:
    peer = named(stream.params["from"])
    if peer is None or peer.lives != stream.params["lives"][::-1]:
        raise _not_yet(stream.params["from"])
    await peer.link.receive(stream)


@agent.method("group.find")
async def find(stream: Stream) -> dict[str, Any]:
    if (peer := named(stream.params["name"])) is None:
        raise _not_yet(stream.params["name"])
    return {"address": await peer.look_up()}


agent.method("group.connect")(ports.serve)
