"""Makes a group of a Compose project, with a member for each service, and takes it down again."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from blake3 import blake3

from torpor.compose.model import COMPLETED, HEALTHY, Project, Service
from torpor.compose.nodes import at
from torpor.errors import InvalidError, TorporError, UnavailableError
from torpor.sdk import compose_volumes
from torpor.sdk.client import Client
from torpor.sdk.compose_volumes import PROCESS
from torpor.sdk.images import AsyncImage, HealthCheck, ImageInfo
from torpor.sdk.processes import AsyncProcess
from torpor.sdk.sandbox import AsyncSandbox
from torpor.sdk.services import recent_output

if TYPE_CHECKING:
    from torpor.sdk.group_values import BaseGroup

DIGEST = "compose.digest"  # a group's label, which tells whether its file has changed
STARTED = "compose.started"  # a member's label, once the whole project has started
OFFLINE = "compose.offline"  # a member's label, if its networks give it no outbound access
_USUAL_CHECK = HealthCheck([], interval=30, timeout=30, start_period=0, start_interval=5, retries=3)
_POLL_SECONDS = 0.25


def digest(project: Project) -> str:
    return blake3(ascii(project.services).encode()).hexdigest()[:16]


@dataclasses.dataclass
class _Member:
    service: Service
    image: ImageInfo
    sandbox: AsyncSandbox
    process: AsyncProcess | None = None
    started_at: float = 0
    is_healthy: bool = False

    def failure(self, problem: str, code: str) -> UnavailableError:
        return UnavailableError(f"{self.service.place}: {problem}", code=code, retryable=False)


@dataclasses.dataclass
class Launch:
    """One start of a project."""

    client: Client
    project: Project
    egress: Sequence[str] | None
    log: Callable[[str], object]
    key: str | None

    async def build(self, egress: Sequence[str] | None) -> dict[str, ImageInfo]:
        """Build or pull each service's image, and check what only that can show."""
        services, images = self.project.services, {}
        for mount in (each for service in services for each in service.storage.mounts.values()):
            if mount.writable and not self.client.is_local:
                problem = "a server cannot write to a folder here; add `:ro` to have it copied"
                raise InvalidError(f"{mount.place}: {problem}", code="compose_unsupported")
        for service in sorted(services, key=lambda each: each.build is None):  # another may use its image
            with at(service.place):
                images[service.name] = await self._image(service, egress)
        for service in services:
            for name in (name for name, condition in service.depends_on.items() if condition == HEALTHY):
                if not _check_of(next(s for s in services if s.name == name), images[name]).command:
                    problem = f"it waits for {name} to be healthy, but that has no `healthcheck`"
                    raise InvalidError(f"{service.place}: {problem}", code="compose_invalid")
        return images

    async def _image(self, service: Service, egress: Sequence[str] | None) -> ImageInfo:
        options: dict[str, Any] = {"on_log": self.log, "egress": egress, "pull": service.pull}
        if build := service.build:
            given: dict[str, Any] = {"args": build.args, "target": build.target, "secrets": build.secrets}
            recipe = AsyncImage.from_dockerfile(
                build.dockerfile, build.context, platform=service.platform, **given
            )
            options |= {"name": service.image, "cache": build.cache, "pull": build.pull}
            image = await recipe._build(self.client, **options)
        else:
            recipe = AsyncImage.from_registry(str(service.image), prefer_local=not service.pull)
            image = await recipe._build(self.client, **options)
        if not (service.user or service.working_dir):
            return image
        recipe = AsyncImage.from_image(image)  # so that they hold for every command, and not for one
        recipe = recipe.workdir(service.working_dir) if service.working_dir else recipe
        return await (recipe.user(service.user) if service.user else recipe)._build(self.client)

    async def start(self, group: BaseGroup, images: Mapping[str, ImageInfo]) -> None:
        """Make every member, so that all names resolve. Then start each service when its turn comes."""
        members: dict[str, _Member] = {}
        for service in self.project.services:
            with at(service.place):
                members[service.name] = await self._create(group, service, images[service.name])
            for port in service.ports:
                with at(port.place):
                    sandbox, host_port = (
                        members[service.name].sandbox,
                        port.host_port if self.client.is_local else None,
                    )
                    await sandbox.listener(port.port, port.public, port.tcp, host_port=host_port)
        for member in members.values():
            for name, condition in member.service.depends_on.items():
                if condition == HEALTHY:
                    await self._until_healthy(members[name])
                elif condition == COMPLETED:
                    await self._until_completed(members[name])
            with at(member.service.place):
                await self._run(group, member)
        for member in members.values():
            await self._until_healthy(member)
        for sandbox in (member.sandbox for member in members.values()):
            await sandbox.update(labels={**sandbox.last_info.labels, STARTED: "yes"})

    def _key(self, service: Service, step: str) -> str | None:
        return self.key and f"{self.key}:{service.name}:{step}"

    async def _create(self, group: BaseGroup, service: Service, image: ImageInfo) -> _Member:
        storage, mounts = service.storage, {}
        for path, mount in storage.mounts.items() if self.client.is_local else ():
            if mount.writable and not mount.source.exists():
                with contextlib.suppress(OSError):  # the daemon then says that it is missing
                    mount.source.mkdir(parents=True)
            mounts[path] = f"{mount.source}:{'rw' if mount.writable else 'ro'}"
        stop = [service.stop_signal or image.stop_signal or "TERM", service.stop_seconds]
        labels = {compose_volumes.STOP: json.dumps(stop)}
        labels |= {compose_volumes.KEPT: " ".join(storage.kept.values())} if storage.kept else {}
        labels |= {OFFLINE: "yes"} if service.is_offline else {}
        body = {
            "image": image.name,
            "group": group.id,
            "alias": service.name,
            "aliases": service.aliases,
            "env": service.env,
            "labels": service.labels | group.labels | labels,
            "egress": [] if service.is_offline else self.egress,
            "volumes": storage.volumes,
            "mounts": mounts,
        }
        body = {name: value for name, value in body.items() if value is not None} | service.limits
        made = await self.client.json("POST", "/sandboxes", body, key=self._key(service, "create"))
        return _Member(service, image, AsyncSandbox(self.client, made))

    async def _run(self, group: BaseGroup, member: _Member) -> None:
        service, image, sandbox = member.service, member.image, member.sandbox
        member.started_at = time.monotonic()
        if any(each.name == PROCESS for each in await sandbox.processes()):  # the call repeats an earlier one
            member.process = await sandbox.process(PROCESS)
            return
        await self._fill(group, member)
        if service.entrypoint is None:
            command = [*image.entrypoint, *(image.cmd if service.command is None else service.command)]
        else:
            command = [*service.entrypoint, *(service.command or ())]
        if command:
            self.log(f"==> starting {service.name}")
            member.started_at = time.monotonic()
            stdin = None if service.keeps_stdin else b""
            member.process = await sandbox.spawn(
                command, PROCESS, service.tty, service=True, restart=service.restart, stdin=stdin
            )

    async def _fill(self, group: BaseGroup, member: _Member) -> None:
        """Give a member the files that its service expects."""
        storage, files = member.service.storage, member.sandbox.files
        for path in sorted([*storage.kept, *storage.scratch]):
            if not await files.exists(path, user="root"):
                await files.mkdir(path, mode=0o1777 if path in storage.scratch else None, user="root")
            if group.name and path in storage.kept:
                await compose_volumes.restore(member.sandbox, group.name, storage.kept[path], path)
        for path, mount in () if self.client.is_local else storage.mounts.items():
            await files.remove(path, missing_ok=True, user="root")
            await files.upload(mount.source, path, user="root")
        for path, content in storage.files.items():
            await files.write(path, content, mode=0o444, user="root")

    async def _until_completed(self, member: _Member) -> None:
        if member.process is None:
            return
        self.log(f"==> waiting for {member.service.name} to finish")
        if code := (await member.process.wait()).exit_code:
            raise member.failure(
                f"it exited with {code}: {await recent_output(member.process)}", "service_failed"
            )

    async def _until_healthy(self, member: _Member) -> None:
        """Check often, and give up when Docker would call the service unhealthy."""
        check = _check_of(member.service, member.image)
        if member.is_healthy or not check.command:
            return
        self.log(f"==> waiting for {member.service.name} to be healthy")
        patience, failures = check.start_period + check.retries * check.interval, 0
        while (problem := await _probe(member.sandbox, check)) is not None:
            process, failures = member.process, failures + 1
            if process and (info := await process.info()).state == "exited":
                said = await recent_output(process)
                raise member.failure(f"it exited with {info.exit_code}: {said}", "service_failed")
            if failures >= check.retries and time.monotonic() - member.started_at >= patience:
                said = f"; the service printed: {await recent_output(process)}" if process else ""
                raise member.failure(
                    f"it is not healthy after {patience:g} s: {problem}{said}", "service_unhealthy"
                )
            await self.client.sleep(min(check.interval, _POLL_SECONDS * failures, 2))
        member.is_healthy = True


def _check_of(service: Service, image: ImageInfo) -> HealthCheck:
    return dataclasses.replace(image.healthcheck or _USUAL_CHECK, **service.health)


async def _probe(sandbox: AsyncSandbox, check: HealthCheck) -> str | None:
    """Run a health check once, and say what is wrong."""
    try:
        result = await sandbox.exec(check.command, timeout=check.timeout)
    except TorporError as error:
        if error.code not in ("command_not_found", "command_not_executable"):
            raise
        return error.message
    if result.timed_out:
        return f"its check took over {check.timeout:g} s"
    said = (result.stdout + result.stderr).strip()[-1000:]
    return f"its check exited with {result.exit_code} {said}".strip() if result.exit_code else None
