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


class HostSettings(Section):
    host_name: str = Field(default_factory=socket.gethostname, min_length=1, max_length=253)
    operator_key: SecretStr | None = None
    memory_tier_time: Duration = 60  # how long a resting sandbox stays in RAM
    pool_size: int = Field(default=2, ge=0, le=64)


def operator_key(home: Path, settings: HostSettings) -> bytes:
    path = home / "operator.key"
    if settings.operator_key is not None:
        text, origin = settings.operator_key.get_secret_value(), "TORPOR_OPERATOR_KEY"
    else:
        if not path.exists():
            durable.write(path, f"{secrets.token_hex(32)}\n".encode())
        text, origin = path.read_text("utf-8-sig", errors="replace"), str(path)
    if not re.fullmatch(r"[0-9a-fA-F]{64}", text.strip()):
        raise InvalidError(f"{origin} must be 32 bytes in hex, 64 digits", code="invalid_setting")
    return bytes.fromhex(text.strip())
