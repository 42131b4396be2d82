"""`Sandbox` and `AsyncSandbox`: the groups of calls put together, and those that make or find a sandbox."""

from __future__ import annotations

import builtins
import json
from collections.abc import Mapping, Sequence
from typing import Any, Generic, Self, TypeVar, cast

from torpor.sdk.approvals import Asking
from torpor.sdk.checkpoints import Checkpoint, Checkpoints
from torpor.sdk.code import Code
from torpor.sdk.egress import Outbound
from torpor.sdk.events import EventCalls
from torpor.sdk.exports import Exports
from torpor.sdk.files import HasFiles
from torpor.sdk.images import BaseImage
from torpor.sdk.lifecycle import Lifecycle
from torpor.sdk.listeners import Listening
from torpor.sdk.modes import Async, M, Sync, call, class_call
from torpor.sdk.processes import Commands
from torpor.sdk.recovery import Recovering
from torpor.sdk.services import check_ports, start_service
from torpor.sdk.values import UNSET, Duration, Unset, given, seconds, segment

S = TypeVar("S")  # the class itself


def _name_of(thing: Any) -> Any:
    """Images, secrets and volumes can be given as objects or by name."""
    return getattr(thing, "name", thing) if thing is not UNSET else thing


class BaseSandbox(
    Asking[M],
    Checkpoints[M],
    Code[M],
    Commands[M],
    Exports[M, S],
    HasFiles[M],
    Lifecycle[M],
    Listening[M],
    Outbound[M],
    Recovering[M],
    EventCalls[M],
    Generic[M, S],
):
    @class_call
    async def create(
        cls: Any,
        image: Any = UNSET,
        name: str | None = None,
        *,
        runtime: str | None = None,
        cpus: float | Unset = UNSET,
        memory_mb: int | Unset = UNSET,
        disk_mb: int | Unset = UNSET,
        env: Mapping[str, str] | None = None,
        labels: Mapping[str, str] | None = None,
        egress: Sequence[str] | None = None,
        unlisted: str | Unset = UNSET,
        secrets: Sequence[Any] | None = None,
        volumes: Mapping[str, Any] | None = None,
        idle_timeout: Duration | Unset | None = UNSET,
        ttl: Duration | None = None,
        recover: bool | Unset = UNSET,
        if_exists: str = "error",
        checkpoint: str | Checkpoint[Any] | None = None,
        idempotency_key: str | None = None,
    ) -> S:
        """A running sandbox: by default `base`, 1 CPU, 1,024 MiB of memory and 10,240 MiB of disk.

        From a `checkpoint`, it has that one's processes, files and settings, but for those given here.
        With `if_exists="get"`, a sandbox that already has the name is returned as it is, with
        `created` false.
        """
        if isinstance(image, BaseImage):
            image = await image._build(cls._connect())
        if isinstance(secrets, builtins.list | tuple):
            secrets = [_name_of(secret) for secret in secrets]
        if isinstance(volumes, Mapping):
            volumes = {path: _name_of(volume) for path, volume in volumes.items()}
        optional = given(
            name=name,
            runtime=runtime,
            env=env,
            labels=labels,
            egress=egress,
            secrets=secrets,
            volumes=volumes,
        )
        optional |= given(
            ttl=seconds(ttl), checkpoint=getattr(checkpoint, "id", checkpoint), image=_name_of(image)
        )
        body = {key: value for key, value in optional.items() if value is not None}
        body |= given(cpus=cpus, memory_mb=memory_mb, disk_mb=disk_mb, idle_timeout=seconds(idle_timeout))
        body |= given(unlisted=unlisted, recover=recover, if_exists=if_exists)
        client = cls._connect()
        reply = await client.json("POST", "/sandboxes", body, key=idempotency_key)
        made: S = cls(client, reply, created=reply.get("created", if_exists != "get"))
        return made

    @class_call
    async def create_service(
        cls: Any,
        /,
        command: str | Sequence[str],
        ports: Sequence[int] = (),
        *,
        public: bool = False,
        tcp: bool = False,
        host_header: str | None = None,
        cwd: str | None = None,
        user: str | None = None,
        ready_timeout: Duration = 60,
        **options: Any,
    ) -> S:
        """A sandbox that runs the command as a service, with a listener on each port. See `listeners()`.

        It returns once every port accepts connections. `options` are those of `create`.
        """
        check_ports(ports)
        patience, keyed = seconds(ready_timeout), options.get("idempotency_key") is not None
        made: S = await vars(BaseSandbox)["create"].body(cls, **options)
        listening = {"public": public, "tcp": tcp, "host_header": host_header}
        await start_service(
            made, command, ports, listening, cwd=cwd, user=user, patience=patience, keyed=keyed
        )
        return made

    @class_call
    async def get(cls: Any, id_or_name: str) -> S:
        """A handle on a sandbox in any state. This never wakes it."""
        client = cls._connect()
        found: S = cls(client, await client.json("GET", f"/sandboxes/{segment(id_or_name)}"))
        return found

    @class_call
    async def list(
        cls: Any, state: str | Sequence[str] | None = None, labels: Mapping[str, str] | None = None
    ) -> builtins.list[S]:
        """Those with the state and all the labels, oldest first. Terminated ones only if `state` says so."""
        client, found = cls._connect(), builtins.list[S]()
        params = {"state": state, "labels": json.dumps(labels or {}, default=dict), "limit": 500, "after": 0}
        while params["after"] is not None:
            page = await client.json("GET", "/sandboxes", params=params)
            found += (cls(client, body) for body in page["items"])
            params["after"] = page["next"]
        return found

    @call
    async def fork(
        self,
        count: int = 1,
        labels: Mapping[str, str] | None = None,
        ttl: Duration | None = None,
        *,
        volumes: Mapping[str, Any] | None = None,
        idempotency_key: str | None = None,
    ) -> builtins.list[S]:
        """Running copies of this moment, processes included. They have this sandbox's labels and `labels`.

        They get its volumes read-only, or else those in `volumes`.
        """
        if isinstance(volumes, Mapping):
            volumes = {path: _name_of(volume) for path, volume in volumes.items()}
        body = {"count": count, "labels": labels or {}, "ttl": seconds(ttl), "volumes": volumes}
        forks = await self._client.json("POST", f"{self._path}/fork", body, key=idempotency_key)
        return [self._like(each, created=True) for each in forks]

    @call
    async def promote(self, *, idempotency_key: str | None = None) -> S:
        """Give this fork's state to its source, which is returned. The fork ends."""
        return self._like(await self._client.json("POST", f"{self._path}/promote", key=idempotency_key))

    def _like(self, body: Mapping[str, Any], *, created: bool = False) -> S:
        return cast(S, type(self)(self._client, body, created=created))


class Sandbox(BaseSandbox[Sync, "Sandbox"]):
    """An isolated Linux computer. A `with` block terminates one that was created, and not one found."""

    _blocking = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.created:
            self.terminate()


class AsyncSandbox(BaseSandbox[Async, "AsyncSandbox"]):
    """`Sandbox` for asyncio: `async with await AsyncSandbox.create() as sb`."""

    _blocking = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self.created:
            await self.terminate()
