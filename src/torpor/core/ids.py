"""Ids. They fit a host name and a URL, and begin with a letter so that nothing reads one as a number."""

from __future__ import annotations

import base64
import secrets


def new_id(prefix: str) -> str:
    return prefix + base64.b32encode(secrets.token_bytes(10)).decode().lower()[:14]
