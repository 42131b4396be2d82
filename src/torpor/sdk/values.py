"""`SandboxInfo`, the types of common arguments, and their conversion for the wire."""

from __future__ import annotations

import dataclasses
import datetime
import enum
import os
from collections.abc import Mapping
from typing import Any, Literal, TypeVar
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
Path = str | os.PathLike[str]
State = Literal["running", "sleeping", "paused", "stopped", "failed", "terminated"]
Tier = Literal["memory", "disk", "archive"]
Unlisted = Literal["deny", "ask"]
Restart = Literal["always", "on-failure", "never"]
IfExists = Literal["error", "get"]
V = TypeVar("V", bound="Value")  # stands for `Self`, which Jedi would take for `Value` itself


def given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not UNSET}


def seconds(value: Duration | Unset | None) -> Any:
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    return value if value is None or value is UNSET else parse_duration(value)


def timestamp(value: float | datetime.datetime | None) -> float | None:
    return value.timestamp() if isinstance(value, datetime.datetime) else value


def segment(reference: object) -> str:
    """Quote an id or a name as one segment of a URL's path.

    Text that no id or name can be is shortened or altered, so that the server answers "not found".
    """
    text = getattr(reference, "id", reference)
    if not isinstance(text, str) or not text:
        raise InvalidError(f"{reference!r:.80} is not an id or a name")
    return quote(text[:300].replace("/", "\N{DIVISION SLASH}").encode(errors="replace"), safe="").replace(
        ".", "%2E"
    )


@dataclasses.dataclass(frozen=True)
class Value:
    """The base of the frozen records that calls return."""

    @classmethod
    def from_json(cls: type[V], body: Mapping[str, Any]) -> V:
        """Build one from a server's reply. Fields that a newer server has added are dropped."""
        return cls(
            **{field.name: body[field.name] for field in dataclasses.fields(cls) if field.name in body}
        )


@dataclasses.dataclass(frozen=True)
class SandboxInfo(Value):
    """A sandbox's state and settings at one moment."""

    id: str
    """The sandbox's id."""
    name: str | None
    """Its name, if it has one."""
    state: State
    """Where it is in its lifecycle."""
    tier: Tier | None
    """Where it is held while it is not running."""
    saved: bool
    """Whether its present state is on stable storage."""
    reason: str | None
    """Why it is in this state, such as the cause of a failure."""
    awake_because: str | None
    """What keeps it from sleeping when idle."""
    host: str
    """The host that owns it."""
    runtime: str
    """What isolates it, such as `gvisor`."""
    warning: str | None
    """What its user should know, such as how far back its files went after a failure."""
    image: str
    """The image that it was made from."""
    cpus: float
    """Its limit on CPUs."""
    memory_mb: int
    """Its limit on memory, in MiB."""
    disk_mb: int
    """Its limit on disk, in MiB."""
    env: dict[str, str]
    """Its environment variables. Each value is `[hidden]` for a key that may not use the sandbox."""
    labels: dict[str, str]
    """Its labels."""
    egress: list[str] | None
    """The rules for where it may connect. None is no limit."""
    unlisted: Unlisted
    """What happens to a connection that no rule allows."""
    secrets: list[str]
    """The names of the secrets that it may use."""
    volumes: dict[str, str]
    """Its volumes, by the path at which each is mounted."""
    idle_timeout: float | None
    """The idle seconds after which it sleeps. None is never."""
    recover: bool
    """Whether it is recovered after a crash."""
    instance_id: str | None
    """The id of its guest's present run."""
    checkpoint_id: str | None
    """The checkpoint that it stands on."""
    source_id: str | None
    """The sandbox that it was forked from."""
    created_at: float
    """When it was created, as Unix time."""
    changed_at: float
    """When its state last changed, as Unix time."""
    expires_at: float | None
    """When its `ttl` terminates it, as Unix time."""
    wake_at: float | None
    """When it wakes by itself, as Unix time."""
    files_saved_at: float | None = None
    """The moment of its newest saved files, as Unix time. None before the first save."""
    by_agent: bool = False
    """Whether an agent key made it. If not, an agent key can neither terminate it nor roll it back."""
    freeze_waiting: bool | None = None
    """Whether it is frozen while it waits for a reply. None follows the daemon's setting."""
    group_id: str | None = None
    """The group that it is a member of."""
    alias: str | None = None
    """The name by which the other members reach it."""
    aliases: list[str] = dataclasses.field(default_factory=list)
    """Its further names in the group."""
    ports: list[int] | None = None
    """The ports that the other members may reach. None is all."""
    mounts: dict[str, str] = dataclasses.field(default_factory=dict)
    """The host's folders and files that it has, by the path at which each is mounted."""
    pending: list[str] = dataclasses.field(default_factory=list)
    """The settings that have been updated, and take full effect only at the next `start()`."""
    applied: list[str] = dataclasses.field(default_factory=list, compare=False)
    """In the answer of `update()`, the given settings that are in effect already."""
