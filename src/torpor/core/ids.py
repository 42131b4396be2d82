"""Random ids that fit a host name and a URL. They begin with a letter, so nothing reads one as a number."""

from __future__ import annotations

import base64
import re
import secrets


def new_id(prefix: str) -> str:
    return prefix + base64.b32encode(secrets.token_bytes(10)).decode().lower()[:14]


def looks_like_id(prefix: str, text: str) -> bool:
    return re.fullmatch(f"{prefix}[a-z2-7]{{14}}", text) is not None


def recovered_name(thing_id: str) -> str:
    """The name that a repair gives to something that it found with no record."""
    return f"recovered-{thing_id[:16]}"


def is_recovered_name(name: str | None) -> bool:
    return re.fullmatch("recovered-[a-z0-9]{16}", name or "") is not None
