"""`AsyncGroup`: sandboxes that reach one another by name, and that are saved and copied together."""

from __future__ import annotations

import builtins
import contextlib
import functools
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeVar

from torpor.errors import NotFoundError, TorporError
from torpor.sdk.group_values import BaseGroup, GroupCheckpoint, GroupInfo, group_info
from torpor.sdk.image_uploads import absolute
from torpor.sdk.sandbox import AsyncSandbox
from torpor.sdk.values import UNSET, Duration, Path, Tier, Unset, seconds, segment

G = TypeVar("G", bound=BaseGroup)  # stands for `Self` in a list, which Jedi misreads


class AsyncGroup(BaseGroup):
    """Sandboxes that reach one another by name. Add one with `AsyncSandbox.create(group=…, alias=…)`.

    `await group["db"]` is the member with that alias. The end of its `async with` block terminates a group
    that was created, and not one that was found.
    """

    @classmethod
    async def create(
        cls,
        name: str | None = None,
        *,
        labels: Mapping[str, str] | None = None,
        idempotency_key: str | None = None,
    ) -> Self:
        """Create an empty group."""
        client, body = cls._connect(), {"name": name, "labels": labels or {}}
        return cls(client, await client.json("POST", "/groups", body, key=idempotency_key), created=True)

    @classmethod
    async def from_compose(
        cls,
        path: Path = ".",
        name: str | None = None,
        *,
        files: Sequence[Path | Mapping[str, Any]] | None = None,
        env: Mapping[str, str] | None = None,
        profiles: Sequence[str] | None = None,
        egress: Sequence[str] | None = None,
        build_egress: Sequence[str] | Unset | None = UNSET,
        labels: Mapping[str, str] | None = None,
        on_log: Callable[[str], object] | None = None,
        idempotency_key: str | None = None,
    ) -> Self:
        """Create a group from a Compose file or its folder, and return when its services are healthy.

        Each service's name is its alias. `env` gives the file's variables further values, and `egress` and
        `labels` apply to every member. If anything fails, no group is left. `files` are paths or mappings to
        merge in order, with `path` as their folder. Builds follow `build_egress`, or else `egress`.
        """
        from torpor.compose.project import load
        from torpor.sdk import compose

        client, file = cls._connect(), absolute(path)
        project = await client.offload(lambda: load(file, env, profiles or (), files))
        launch = compose.Launch(client, project, egress, on_log or (lambda line: None), idempotency_key)
        images = await launch.build(egress if build_egress is UNSET else build_egress)
        labels = {**(labels or {}), compose.DIGEST: compose.digest(project)}
        key = secrets.token_hex(16) if idempotency_key is None else idempotency_key
        create, group = functools.partial(cls.create, name, labels=labels, idempotency_key=key), None
        try:
            group = await create()
            await launch.start(group, images)
            await group.info()
        except BaseException as error:
            if group or not isinstance(error, Exception):
                with contextlib.suppress(TorporError):  # an interrupted create may have made it all the same
                    await (group or await create()).terminate()
            raise
        return group

    @classmethod
    async def get(cls, id_or_name: str) -> Self:
        """Find a group by id or name. This wakes no member."""
        client = cls._connect()
        return cls(client, await client.json("GET", f"/groups/{segment(id_or_name)}"))

    @classmethod
    async def list(cls, labels: Mapping[str, str] | None = None) -> builtins.list[AsyncGroup]:
        """List the groups that have all the labels and have not been terminated, oldest first."""
        client, found, after = cls._connect(), builtins.list[AsyncGroup](), 0
        while after is not None:
            page = await client.json("GET", "/groups", params={"after": after})
            found += (cls(client, body) for body in page["items"])
            after = page["next"]
        return [each for each in found if (labels or {}).items() <= each.labels.items()]

    async def info(self) -> GroupInfo:
        """Fetch its present state and members. This wakes none."""
        return await self._change("GET", "")

    async def sandboxes(self) -> dict[str, AsyncSandbox]:
        """Fetch its members, by alias."""
        self.last_info = group_info(body := await self._client.json("GET", self._path))
        return {alias: AsyncSandbox(self._client, each) for alias, each in body["sandboxes"].items()}

    async def __getitem__(self, alias: str) -> AsyncSandbox:
        """Fetch the member with this alias, in any letter case."""
        members = await self.sandboxes()
        for each, sandbox in members.items():
            if each.lower() == str(alias).lower():
                return sandbox
        message = f"group {self.id} has no member {alias!r:.80}; it has {', '.join(members) or 'none'}"
        raise NotFoundError(message, code="member_not_found")

    async def pause(self, tier: Tier = "memory", *, idempotency_key: str | None = None) -> GroupInfo:
        """Freeze and save all members, until `resume()`."""
        return await self._change("POST", "/pause", {"tier": tier}, idempotency_key)

    async def resume(self, *, idempotency_key: str | None = None) -> GroupInfo:
        """Let all members go on, with their connections to one another."""
        return await self._change("POST", "/resume", None, idempotency_key)

    async def terminate(self, *, idempotency_key: str | None = None) -> GroupInfo:
        """End the group and all of its members for good."""
        return await self._change("DELETE", "", None, idempotency_key)

    async def checkpoint(
        self, name: str | None = None, *, idempotency_key: str | None = None
    ) -> GroupCheckpoint:
        """Save all members at one moment."""
        body = await self._client.json(
            "POST", f"{self._path}/checkpoints", {"name": name}, key=idempotency_key
        )
        return GroupCheckpoint.from_json(body)

    async def checkpoints(self) -> builtins.list[GroupCheckpoint]:
        """List its checkpoints, oldest first."""
        found = await self._client.json("GET", f"{self._path}/checkpoints")
        return [GroupCheckpoint.from_json(each) for each in found]

    async def delete_checkpoint(
        self, checkpoint: str | GroupCheckpoint, *, idempotency_key: str | None = None
    ) -> GroupCheckpoint:
        """Delete one of its checkpoints, by id or name."""
        path = f"{self._path}/checkpoints/{segment(checkpoint)}"
        return GroupCheckpoint.from_json(await self._client.json("DELETE", path, key=idempotency_key))

    async def rollback(
        self, checkpoint: str | GroupCheckpoint, *, idempotency_key: str | None = None
    ) -> GroupInfo:
        """Run all members on from a checkpoint. The present moment becomes one of the kind `undo`."""
        body = {"checkpoint": getattr(checkpoint, "id", checkpoint)}
        return await self._change("POST", "/rollback", body, idempotency_key)

    async def fork(
        self: G,
        count: int = 1,
        labels: Mapping[str, str] | None = None,
        ttl: Duration | None = None,
        *,
        idempotency_key: str | None = None,
    ) -> builtins.list[G]:
        """Make running copies of the whole group. They and their members also get `labels`."""
        body = {"count": count, "labels": labels or {}, "ttl": seconds(ttl)}
        forks = await self._client.json("POST", f"{self._path}/fork", body, key=idempotency_key)
        return [type(self)(self._client, each, created=True) for each in forks]

    async def _change(self, method: str, suffix: str, body: Any = None, key: str | None = None) -> GroupInfo:
        self.last_info = group_info(await self._client.json(method, self._path + suffix, body, key=key))
        return self.last_info

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self.created:
            await self.terminate()
