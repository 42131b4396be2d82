"""What calls return, and the checks on what they are given."""

from __future__ import annotations

import dataclasses
import datetime
import enum
from collections.abc import Mapping
from typing import Any, Self
from urllib.parse import quote

from torpor.errors import InvalidError
from torpor.units import parse_duration


class Unset(enum.Enum):
    """The default of an argument for which None has a meaning."""

    UNSET = "unset"

    def __repr__(self) -> str:
        return "..."


UNSET = Unset.UNSET
Duration = float | str | datetime.timedelta


def given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not UNSET}


def seconds(value: Duration | Unset | None) -> Any:
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    return value if value is None or value is UNSET else parse_duration(value)


def timestamp(value: float | datetime.datetime | None) -> float | None:
    return value.timestamp() if isinstance(value, datetime.datetime) else value


def segment(reference: object) -> str:
    """An id or a name as one part of a path. One that no server could have is replaced by its like."""
    text = getattr(reference, "id", reference)
    if not isinstance(text, str) or not text:
        raise InvalidError(f"{reference!r:.80} is not an id or a name")
    return quote(text[:300].replace("/", "\N{DIVISION SLASH}").encode(errors="replace"), safe="").replace(
        ".", "%2E"
    )


@dataclasses.dataclass(frozen=True)
class Value:
    @classmethod
    def from_json(cls, body: Mapping[str, Any]) -> Self:
        """Fields that a newer server has added are dropped."""
        return cls(
            **{field.name: body[field.name] for field in dataclasses.fields(cls) if field.name in body}
        )


@dataclasses.dataclass(frozen=True)
class SandboxInfo(Value):
    id: str
    name: str | None
    state: str
    tier: str | None
    saved: bool
    reason: str | None
    awake_because: str | None
    host: str
    runtime: str
    warning: str | None  # such as how far back its files went after a failure
    image: str
    cpus: float
    memory_mb: int
    disk_mb: int
    env: dict[str, str]
    labels: dict[str, str]
    egress: list[str] | None
    unlisted: str
    secrets: list[str]
    volumes: dict[str, str]
    idle_timeout: float | None
    recover: bool
    instance_id: str | None
    checkpoint_id: str | None
    source_id: str | None
    created_at: float
    changed_at: float
    expires_at: float | None
    wake_at: float | None
    files_saved_at: float | None = None  # the moment of its newest saved files
    by_agent: bool = False  # if not, an agent key can neither terminate it nor roll it back
