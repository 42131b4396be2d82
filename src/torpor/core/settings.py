"""The lifecycle's settings, and the operator's key."""

from __future__ import annotations

import re
import secrets
import socket
from pathlib import Path

from pydantic import Field, SecretStr

from torpor import durable
from torpor.errors import InvalidError
from torpor.settings import Duration, Section

KEY_FILE = "operator.key"


class HostSettings(Section):
    host_name: str = Field(default_factory=socket.gethostname, min_length=1, max_length=253)
    operator_key: SecretStr | None = None
    database_url: SecretStr | None = None  # makes this a fleet host
    memory_tier_time: Duration = 60  # how long a resting sandbox stays in RAM
    pool_size: int = Field(default=2, ge=0, le=64)


class FleetSettings(Section):
    lease: Duration = Field(default=15, ge=1, le=3600)
    link_address: str | None = None  # HOST or HOST:PORT, where the other hosts reach this one
    runtimes: str | list[str] = ""  # those that this host offers; by default, those that it can run
    drain_time: Duration = 300  # how long a host that is stopping goes on migrating its sandboxes


def operator_key(home: Path, settings: HostSettings) -> bytes:
    """Read the operator key. A single host that has none makes one."""
    if (key := existing_key(home, settings)) is not None:
        return key
    if settings.database_url is not None:
        message = "a fleet's hosts share one key; set TORPOR_OPERATOR_KEY (`openssl rand -hex 32` makes one)"
        raise InvalidError(message, code="invalid_setting")
    durable.write(home / KEY_FILE, f"{(key := secrets.token_bytes(32)).hex()}\n".encode())
    return key


def existing_key(home: Path, settings: HostSettings) -> bytes | None:
    if settings.operator_key is not None:
        text, origin = settings.operator_key.get_secret_value(), "TORPOR_OPERATOR_KEY"
    elif (path := home / KEY_FILE).exists():
        text, origin = path.read_text("utf-8-sig", errors="replace"), str(path)
    else:
        return None
    if not re.fullmatch(r"[0-9a-fA-F]{64}", text.strip()):
        raise InvalidError(f"{origin} must be 32 bytes in hex, 64 digits", code="invalid_setting")
    return bytes.fromhex(text.strip())
