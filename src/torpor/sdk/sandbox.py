"""`AsyncSandbox`: the groups of calls put together, and the calls that make or find a sandbox."""

from __future__ import annotations

import builtins
import json
from collections.abc import Mapping, Sequence
from typing import Self, TypedDict, TypeVar, Unpack

from torpor.sdk import exports
from torpor.sdk.approvals import ApprovalCalls
from torpor.sdk.base import SandboxHandle
from torpor.sdk.checkpoints import BaseCheckpoint, CheckpointCalls
from torpor.sdk.client import header_key
from torpor.sdk.code import CodeCalls
from torpor.sdk.egress import EgressCalls
from torpor.sdk.events import EventCalls
from torpor.sdk.exports import ExportCalls, ExportProgress, File
from torpor.sdk.files import FileCalls
from torpor.sdk.group_values import BaseGroup
from torpor.sdk.images import BaseImage, ImageInfo
from torpor.sdk.recovery import RecoveryCalls
from torpor.sdk.secrets import BaseSecret
from torpor.sdk.services import ServiceCalls, check_ports, start_service
from torpor.sdk.values import UNSET, Duration, IfExists, State, Unlisted, Unset, given, seconds, segment
from torpor.sdk.volumes import BaseVolume, HostPaths, absolute, name_of, names_in

S = TypeVar("S", bound=SandboxHandle)  # stands for `Self` in a list, which Jedi misreads


class CreateOptions(TypedDict, total=False):
    """The arguments of `create`, which `create_service` also takes."""

    image: str | ImageInfo | BaseImage | None
    name: str | None
    runtime: str | None
    cpus: float
    memory_mb: int
    disk_mb: int
    env: Mapping[str, str] | None
    labels: Mapping[str, str] | None
    egress: Sequence[str] | None
    unlisted: Unlisted
    secrets: Sequence[str | BaseSecret] | None
    volumes: Mapping[str, str | BaseVolume] | None
    mounts: HostPaths | None
    idle_timeout: Duration | None
    freeze_waiting: bool | None
    ttl: Duration | None
    recover: bool
    if_exists: IfExists
    checkpoint: str | BaseCheckpoint | None
    group: str | BaseGroup | None
    alias: str | None
    aliases: Sequence[str] | None
    idempotency_key: str | None


class AsyncSandbox(
    ApprovalCalls,
    CheckpointCalls,
    CodeCalls,
    ExportCalls,
    FileCalls,
    EgressCalls,
    RecoveryCalls,
    ServiceCalls,
    EventCalls,
):
    """An isolated Linux computer. Make one with `await AsyncSandbox.create()`.

    The end of its `async with` block terminates a sandbox that was created, and not one that was found.
    """

    @classmethod
    async def create(
        cls,
        image: str | ImageInfo | BaseImage | Unset | None = UNSET,
        name: str | None = None,
        *,
        runtime: str | None = None,
        cpus: float | Unset = UNSET,
        memory_mb: int | Unset = UNSET,
        disk_mb: int | Unset = UNSET,
        env: Mapping[str, str] | None = None,
        labels: Mapping[str, str] | None = None,
        egress: Sequence[str] | None = None,
        unlisted: Unlisted | Unset = UNSET,
        secrets: Sequence[str | BaseSecret] | None = None,
        volumes: Mapping[str, str | BaseVolume] | None = None,
        mounts: HostPaths | None = None,
        idle_timeout: Duration | Unset | None = UNSET,
        freeze_waiting: bool | Unset | None = UNSET,
        ttl: Duration | None = None,
        recover: bool | Unset = UNSET,
        if_exists: IfExists = "error",
        checkpoint: str | BaseCheckpoint | None = None,
        group: str | BaseGroup | None = None,
        alias: str | None = None,
        aliases: Sequence[str] | None = None,
        ports: Sequence[int] | None = None,
        idempotency_key: str | None = None,
    ) -> Self:
        """Create a running sandbox: by default `base`, 1 CPU, 1,024 MiB of memory and 10,240 MiB of disk.

        From a `checkpoint`, it has that one's processes, files and settings, but for those given here.
        With `if_exists="get"`, a sandbox that already has the name is returned as it is, with
        `created` false. In a `group`, the other members reach it as `alias` or any of `aliases`, on
        `ports` or else on every port.
        """
        if isinstance(image, BaseImage):
            image = await image._build(cls._connect())
        secrets, volumes = names_in(secrets), names_in(volumes)
        optional = given(
            name=name,
            runtime=runtime,
            env=env,
            labels=labels,
            egress=egress,
            secrets=secrets,
            volumes=volumes,
            mounts=absolute(mounts),
        )
        optional |= given(
            ttl=seconds(ttl), checkpoint=getattr(checkpoint, "id", checkpoint), image=name_of(image)
        )
        optional |= given(group=getattr(group, "id", group), alias=alias, aliases=aliases, ports=ports)
        body = {key: value for key, value in optional.items() if value is not None}
        body |= given(cpus=cpus, memory_mb=memory_mb, disk_mb=disk_mb, idle_timeout=seconds(idle_timeout))
        body |= given(unlisted=unlisted, recover=recover, if_exists=if_exists, freeze_waiting=freeze_waiting)
        client = cls._connect()
        reply = await client.json("POST", "/sandboxes", body, key=idempotency_key)
        return cls(client, reply, created=reply.get("created", if_exists != "get"))

    @classmethod
    async def create_service(
        cls,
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
        **options: Unpack[CreateOptions],
    ) -> Self:
        """Create a sandbox that runs the command as a service, with a listener on each port.

        It returns once every port accepts connections; see `listeners()`. `options` are those of `create`.
        """
        check_ports(ports)
        timeout, keyed = seconds(ready_timeout), options.get("idempotency_key") is not None
        made = await cls.create(**options)
        listening = {"public": public, "tcp": tcp, "host_header": host_header}
        await start_service(made, command, ports, listening, cwd=cwd, user=user, timeout=timeout, keyed=keyed)
        return made

    @classmethod
    async def import_(
        cls,
        file: File,
        name: str | None = None,
        *,
        trust_runtime: bool = False,
        progress: ExportProgress | None = None,
        idempotency_key: str | None = None,
    ) -> Self:
        """Create a running sandbox from an export. It keeps the name that it had, if that is free."""
        client, params = cls._connect(), {"name": name, "trust_runtime": trust_runtime}
        body = await exports.import_(client, file, params, header_key(idempotency_key), progress)
        return cls(client, body, created=True)

    @classmethod
    async def get(cls, id_or_name: str) -> Self:
        """Find a sandbox in any state, by id or name. This never wakes it."""
        client = cls._connect()
        return cls(client, await client.json("GET", f"/sandboxes/{segment(id_or_name)}"))

    @classmethod
    async def list(
        cls, state: State | Sequence[State] | None = None, labels: Mapping[str, str] | None = None
    ) -> builtins.list[AsyncSandbox]:
        """List sandboxes with the state and all the labels, oldest first. Terminated ones only by `state`."""
        client, found = cls._connect(), builtins.list[AsyncSandbox]()
        params = {"state": state, "labels": json.dumps(labels or {}, default=dict), "limit": 500, "after": 0}
        while params["after"] is not None:
            page = await client.json("GET", "/sandboxes", params=params)
            found += (cls(client, body) for body in page["items"])
            params["after"] = page["next"]
        return found

    async def fork(
        self: S,
        count: int = 1,
        labels: Mapping[str, str] | None = None,
        ttl: Duration | None = None,
        *,
        volumes: Mapping[str, str | BaseVolume] | None = None,
        mounts: HostPaths | None = None,
        idempotency_key: str | None = None,
    ) -> builtins.list[S]:
        """Make running copies of it, processes included. They have this sandbox's labels and `labels`.

        They get its volumes and mounts read-only, or else those in `volumes` and `mounts`.
        """
        body = {"count": count, "labels": labels or {}, "ttl": seconds(ttl), "volumes": names_in(volumes)}
        body |= {} if mounts is None else {"mounts": absolute(mounts)}
        forks = await self._client.json("POST", f"{self._path}/fork", body, key=idempotency_key)
        return [type(self)(self._client, each, created=True) for each in forks]

    async def promote(self, *, idempotency_key: str | None = None) -> Self:
        """Give this fork's state to its source, which is returned. The fork ends."""
        source = await self._client.json("POST", f"{self._path}/promote", key=idempotency_key)
        return type(self)(self._client, source)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self.created:
            await self.terminate()
