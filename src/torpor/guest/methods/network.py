"""The guest's side of the network: the proxy's port, the name table and the certificates that it trusts."""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import os
from typing import Any

from .. import proxy_env
from ..agent import agent
from ..group import proxied
from ..names import NameTable
from ..streams import CallError, Stream
from ..tunnel import abort, splice

_IMAGE_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/cert.pem",
)
_WINDOW = 1 << 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class _Roots:
    image_bytes: int = 0  # the image's authorities are the start of the bundle
    host: str = ""


_names, _roots = NameTable(), _Roots()


@agent.on_boot
async def keep_buffers() -> None:
    """glibc returns each large buffer to the kernel, and in a guest every fresh page costs a fault."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 2 << 20)
    libc.mallopt(_M_TRIM_THRESHOLD, 6 << 20)


@agent.on_boot
async def start() -> None:
    os.makedirs(proxy_env.FOLDER, exist_ok=True)
    with open(proxy_env.APT_CONFIG, "w") as file:
        file.write(f'Acquire::https::CAInfo "{proxy_env.BUNDLE}";\n')
    with open(proxy_env.BUNDLE, "wb") as bundle:
        for path in _IMAGE_BUNDLES:
            with contextlib.suppress(OSError), open(path, "rb") as source:
                _roots.image_bytes = bundle.write(source.read().rstrip() + b"\n")
                break
    server = await asyncio.start_server(
        _tunnel, "127.0.0.1", proxy_env.PROXY_PORT, limit=1 << 18, backlog=512
    )
    agent.background(server.serve_forever())


async def _tunnel(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Relay a connection to the daemon's proxy. This end is on loopback, so it survives a checkpoint."""
    try:
        if (first := await proxied.serve_if_for_member(reader, writer)) is None:
            return
        with agent.open("proxy") as stream:
            stream.widen(_WINDOW)
            await stream.send(first)
            await splice(stream, reader, writer)
            await stream.result()
    except (CallError, OSError, EOFError, asyncio.LimitOverrunError):
        abort(writer)
    finally:
        writer.close()


@agent.on_config
def trust(former: dict[str, Any]) -> None:
    given = agent.config.get("trust")
    if given and given != former.get("trust"):
        _write_bundles()
    if given and not _roots.host and (given["partial"] or not _roots.image_bytes):
        agent.background(_fetch_roots())


def _write_bundles() -> None:
    added = f"{agent.config['trust']['authorities']}{_roots.host}".encode()
    for path, kept in ((proxy_env.BUNDLE, _roots.image_bytes), (proxy_env.ADDED, 0)):
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o644), "wb") as file:
            file.seek(kept)
            file.write(added)
            file.truncate()


async def _fetch_roots() -> None:
    """Fetch the host's root certificates, too large for a handshake.

    After a failure the next config retries.
    """
    with contextlib.suppress(CallError), agent.open("trust") as stream:
        _roots.host = b"".join([data async for data in stream]).decode()
        _write_bundles()


@agent.method("names.address")
async def address_of(stream: Stream) -> dict[str, Any]:
    return {"address": _names.address_of(stream.params["name"])}


@agent.method("names.name")
async def name_of(stream: Stream) -> dict[str, Any]:
    return {"name": _names.name_of(stream.params["address"])}
