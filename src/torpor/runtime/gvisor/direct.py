"""Driving a sandbox over its control socket, for the releases whose internal calls are known.

Each runsc command spends some 25 ms on starting, mostly in a system call that waits for every CPU. Calling
the sandbox directly spares that, lets the network be set up ahead of need, and lets a checkpoint's memory
load while it is still being checked. The files are the same either way.
"""

from __future__ import annotations

import asyncio
import base64
import contextlib
import ipaddress
import os
import socket
from collections.abc import Awaitable, Sequence
from pathlib import Path
from typing import Any

from torpor.errors import UnavailableError
from torpor.runtime.base import GATEWAY_ADDRESS, GUEST_ADDRESS
from torpor.runtime.gvisor import control
from torpor.runtime.gvisor.commands import BULK_TIMEOUT, CommandDriver, failure
from torpor.runtime.launcher import GUEST_MAC

RELEASES = ("20240729.0",)
STATE, LAYOUT, PAGES = "checkpoint.img", "pages_meta.img", "pages.img"
_FIFO_QUEUE = 1


def _route(network: str, gateway: str | None = None) -> dict[str, Any]:
    parsed = ipaddress.ip_network(network, strict=False)
    mask = base64.b64encode(parsed.netmask.packed).decode()
    return {"Destination": {"IP": str(parsed.network_address), "Mask": mask}, "Gateway": gateway}


def _link(name: str, *addresses: str) -> dict[str, Any]:
    pairs = [address.split("/") for address in addresses]
    return {
        "Name": name,
        "Addresses": [{"Address": address, "PrefixLen": int(length)} for address, length in pairs],
        "Routes": [_route(address) for address in addresses],
    }


# What runsc would make of the link that `launcher` sets up for it, with its default flags.
_ETHERNET = {
    "MTU": 1500,
    "GSOMaxSize": 65536,
    "RXChecksumOffload": True,
    "LinkAddress": base64.b64encode(bytes.fromhex(GUEST_MAC.replace(":", ""))).decode(),
    "QDisc": _FIFO_QUEUE,
    "NumChannels": 1,
}
_NETWORK = {
    "LoopbackLinks": [_link("lo", "127.0.0.1/8", "::1/128")],
    "FDBasedLinks": [_link("eth0", f"{GUEST_ADDRESS}/30") | _ETHERNET],
    "Defaultv4Gateway": {"Route": _route("0.0.0.0/0", GATEWAY_ADDRESS), "Name": "eth0"},
    "DisconnectOk": True,
}


class SocketDriver(CommandDriver):
    takes_link = True

    async def connect(self) -> None:
        with self._enclosure.take_link() as link:
            await self._call("connect", "Network.CreateLinksAndRoutes", _NETWORK, [link.fileno()])

    async def boot(self) -> None:
        await self._call("boot", "containerManager.StartRoot", control.NAME)

    async def restore(self, folder: Path, checked: Awaitable[object] | None) -> None:
        """Load a checkpoint while it is being checked.

        The kernel cannot start the guest until it has read the whole layout file, so that file's last byte is
        held back until the check has passed.
        """
        loop = asyncio.get_running_loop()
        with contextlib.ExitStack() as stack:
            try:
                layout = await asyncio.to_thread((folder / LAYOUT).read_bytes)
                state, pages = (stack.enter_context(open(folder / name, "rb", 0)) for name in (STATE, PAGES))
            except OSError as error:
                raise failure("restore", str(error)) from error
            ours, theirs = map(stack.enter_context, socket.socketpair())
            ours.setblocking(False)

            async def feed() -> None:
                with ours:  # closing it early makes the restore fail
                    await loop.sock_sendall(ours, layout[:-1])
                    if checked is not None:
                        await asyncio.shield(checked)
                    await loop.sock_sendall(ours, layout[-1:])

            feeding = asyncio.ensure_future(feed())
            try:
                files = [state.fileno(), theirs.fileno(), pages.fileno()]
                await self._call("restore", "containerManager.Restore", {"HavePagesFile": True}, files)
            finally:
                feeding.cancel()
                await asyncio.gather(feeding, return_exceptions=True)
                if checked is not None:
                    await checked  # damage is the better explanation of any failure

    async def save(self, folder: Path) -> None:
        options = {"metadata": {"compression": "none"}, "have_pages_file": True, "Resume": True}
        with contextlib.ExitStack() as stack:
            files = []
            for name in (STATE, LAYOUT, PAGES):
                files.append(os.open(folder / name, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o644))
                stack.callback(os.close, files[-1])
            await self._call("save", "containerManager.Checkpoint", options, files)

    async def _call(self, step: str, method: str, argument: object, descriptors: Sequence[int] = ()) -> None:
        try:
            async with asyncio.timeout(BULK_TIMEOUT):
                with control.connect(self._enclosure.folder) as connection:
                    control.send(connection, method, argument, descriptors)
                    why = await control.refusal(connection)
        except TimeoutError:
            why = f"no answer in {BULK_TIMEOUT} s"
        except (OSError, UnavailableError) as error:
            why = self._enclosure.last_words() or str(error)
        if why is not None:
            raise failure(step, why)
