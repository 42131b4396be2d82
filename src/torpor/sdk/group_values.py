"""The fields of a group, and its checkpoints."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

from torpor.sdk.base import Handle
from torpor.sdk.client import Client
from torpor.sdk.values import SandboxInfo, Value


@dataclasses.dataclass(frozen=True)
class GroupInfo(Value):
    """A group and its members at one moment."""

    id: str
    """The group's id."""
    name: str | None
    """Its name, if it has one."""
    state: Literal["running", "paused", "terminated"]
    """`paused` if a member is, and none runs or sleeps."""
    labels: dict[str, str]
    """Its labels."""
    source_id: str | None
    """The group that it was forked from."""
    created_at: float
    """When it was created, as Unix time."""
    by_agent: bool
    """Whether an agent key made it. If not, an agent key cannot terminate it."""
    sandboxes: dict[str, SandboxInfo]
    """Its members, by alias."""


def group_info(body: Mapping[str, Any]) -> GroupInfo:
    members = {alias: SandboxInfo.from_json(each) for alias, each in body["sandboxes"].items()}
    return GroupInfo.from_json({**body, "sandboxes": members})


@dataclasses.dataclass(frozen=True)
class GroupCheckpoint(Value):
    """One saved moment of all members of a group. It lasts as long as the group."""

    id: str
    """The checkpoint's id."""
    group_id: str
    """The group of which it was taken."""
    name: str | None
    """Its name, if it was given one."""
    kind: str
    """`manual`, or `undo` for what a rollback replaced."""
    checkpoints: dict[str, str]
    """The id of each member's own checkpoint, by alias."""
    created_at: float
    """When it was taken, as Unix time."""
    by_agent: bool
    """Whether an agent key made it. If not, an agent key cannot delete it."""


class BaseGroup(Handle):
    """The fields of a group."""

    __iter__ = None  # or Python would try `group[0]`; `sandboxes()` lists the members

    def __init__(self, client: Client, body: Mapping[str, Any], *, created: bool = False) -> None:
        self._client = client
        self.created = created
        """Whether the call that returned this handle made the group."""
        self.id: str = body["id"]
        """The group's id."""
        self.last_info = group_info(body)
        """The group as this handle last saw it. `info()` asks again."""
        self._path = f"/groups/{self.id}"

    @property
    def name(self) -> str | None:
        """Its name as this handle last saw it, if it has one."""
        return self.last_info.name

    @property
    def labels(self) -> dict[str, str]:
        """Its labels."""
        return self.last_info.labels

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BaseGroup) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)
