"""/etc/hosts, /etc/hostname and /etc/resolv.conf.

They are ordinary files of the writable layer, so any tool can edit them and every save keeps the edits. The
agent writes them at boot, over the image's, and afterwards changes only the sandbox's name in them.
"""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections.abc import Iterable
from typing import Any

from .. import system
from ..agent import agent
from ..trees import tar
from .autosave import untracked

_DEFAULTS = {
    "/etc/hosts": b"127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n",
    "/etc/hostname": b"",
    "/etc/resolv.conf": b"nameserver 169.254.77.1\noptions timeout:5 attempts:2\n",
}
PATHS = tuple(_DEFAULTS)

_ID = rb"sb[a-z2-7]{14}"  # saved files may come from any sandbox
_MAX_BYTES = 32 << 20

put_off = False  # until saved files have been unpacked, since those may need all of the disk


def remove(paths: Iterable[str] = PATHS) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            os.unlink(path)


@agent.on_boot
async def remove_image_copies() -> None:
    remove()
    with contextlib.suppress(OSError):
        os.mkdir("/etc")


@agent.on_config
def follow_name(former: dict[str, Any]) -> None:
    if agent.config["id"] != former.get("id") and not put_off:
        update(former.get("id"))


def update(former_name: str | None = None) -> None:
    """Put the sandbox's name in place of an earlier one, and fill a file that is missing or empty."""
    name = agent.config["id"].encode()
    earlier = rb"\b(?:%s|%s)\b" % (_ID, re.escape(former_name.encode()) if former_name else _ID)
    for path, default in _DEFAULTS.items():
        if (found := _read(path)) is None:
            continue
        text = found or default
        if path == "/etc/hostname":
            text = re.sub(earlier, name, text) or name + b"\n"
        elif path == "/etc/hosts":
            text, count = re.subn(rb"(?m)^(127\.0\.1\.1[ \t]+)" + earlier, rb"\g<1>" + name, text)
            if not count and name not in text.split():
                text = text.removesuffix(b"\n") + b"\n127.0.1.1\t%s\n" % name
        if text != found:
            # A fork that changes nothing else must not have all of its files saved anew.
            with untracked(tar.split(os.fsencode(path[1:]))):
                _write(path, text)


def _read(path: str) -> bytes | None:
    """Read a file; b"" if it is missing. None if it should be left alone, such as a dangling link."""
    if not os.path.lexists(path):
        return b""
    with contextlib.suppress(OSError):
        if stat.S_ISREG((status := os.stat(path)).st_mode) and status.st_size <= _MAX_BYTES:
            with open(path, "rb") as file:
                return file.read()
    return None


def _write(path: str, text: bytes) -> None:
    """Overwrite a file in place. If the disk is full, mount a copy over it, so that the sandbox starts."""
    try:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o644), "wb") as file:
            file.write(text)
            file.truncate()
    except OSError:
        with contextlib.suppress(OSError), open(system.provide(path), "wb") as file:
            file.write(text)
