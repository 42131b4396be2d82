"""Finds the sandbox and port that a request names. Every request passes here, so it imports nothing heavy."""

from __future__ import annotations

import re
from typing import NamedTuple

from starlette.types import Scope

ENVD_PORT, INTERPRETER_PORT = 49983, 49999

_ROOTS = {"sandboxes", "v2", "v3", "snapshots", "templates", "volumes", "volumecontent", "secrets", "files"}
_HOST = re.compile(r"([0-9]{1,5})-(sb[a-z0-9]{14})\.")


class Address(NamedTuple):
    sandbox_id: str
    port: int  # 0 if it is malformed


def address_of(scope: Scope) -> Address | None:
    """Read the address from the routing headers, or else from a Host of the form PORT-ID.DOMAIN."""
    headers = dict(scope["headers"])
    if sandbox_id := headers.get(b"e2b-sandbox-id"):
        port = headers.get(b"e2b-sandbox-port", b"%d" % ENVD_PORT)
        return Address(sandbox_id.decode("latin-1"), int(port) if port.isdigit() and len(port) < 6 else 0)
    found = _HOST.match(headers.get(b"host", b"").decode("latin-1").lower())
    return Address(found[2], int(found[1])) if found else None


def is_ours(scope: Scope) -> bool:
    return scope["path"][1:].partition("/")[0] in _ROOTS or address_of(scope) is not None
