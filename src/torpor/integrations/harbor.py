"""Harbor's environment: `harbor run -e torpor.integrations.harbor:TorporEnvironment`. A trial is a group."""

from __future__ import annotations

import codecs
import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harbor.constants import MAIN_SERVICE_NAME
from harbor.environments import definition
from harbor.environments.base import BaseEnvironment, ExecResult, SandboxBuildFailedError
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.environments.docker.compose_env import ComposeInfraEnvVars, legacy_log_mount_env_vars
from harbor.environments.options import EnvironmentOptions
from harbor.models.task.config import NetworkMode, NetworkPolicy
from harbor.models.trial.config import ServiceVolumeConfig

from torpor import AsyncGroup, Chunk, ConflictError, InvalidError, NotFoundError, TorporError
from torpor.integrations import containers
from torpor.integrations.containers import Container, literal

_KEPT_BYTES = 64 << 20
_FAULTS_OF_THE_TASK = ("build_step_failed", "dockerfile_", "compose_")  # how their codes begin


def _egress(policy: NetworkPolicy) -> list[str] | None:
    return None if policy.network_mode == NetworkMode.PUBLIC else list(policy.allowed_hosts)


class TorporEnvironment(BaseEnvironment):
    """A task's `main` service and any others of its `docker-compose.yaml`, each in a sandbox."""

    options_model = EnvironmentOptions

    group: AsyncGroup | None = None
    """The trial's sandboxes, from `start` to `stop`."""
    _members: Mapping[str, Container] = {}
    _mark: Mapping[str, str] = {}  # a label that only this environment's group has

    @staticmethod
    def type() -> str:
        return "torpor"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            docker_compose=True,
            disable_internet=True,
            dynamic_network_policy=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv4_cidrs=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True, fractional_cpus=True)

    def _validate_definition(self) -> None:
        definition.require_agent_environment_definition(
            self.environment_dir,
            docker_image=self.task_env_config.docker_image,
            extra_docker_compose_paths=self.extra_docker_compose_paths,
        )

    async def start(self, force_build: bool) -> None:
        await self.stop(delete=True)
        self._mark = {"harbor.environment": secrets.token_hex(8)}
        try:
            self.group = await containers.cancelled_once(self._start_services(force_build))
            self._members = await Container.all_of(self.group)
            await containers.restrict_sudo(each.sandbox for each in self._members.values())
            await self._upload_environment_dir_after_start()
            made = await self.ensure_dirs([each["target"] for each in self._log_mounts()])
            if made and made.return_code:
                raise RuntimeError(f"cannot make the folders for Harbor's logs: {made.stderr}")
        except BaseException:
            await self.stop(delete=True)
            raise

    async def _start_services(self, force_build: bool) -> AsyncGroup:
        """Merge the task's files between Harbor's defaults and its overrides, as its own Docker does."""
        folder = self.environment_dir.resolve()
        own = [file for file in [folder / definition.COMPOSE_FILE_NAME] if file.exists()]
        # A task's file may mount the log folders from the host. Here each is a volume on the service's disk.
        logs: list[ServiceVolumeConfig] = [
            {"type": "bind", "source": f"harbor-{Path(each['target']).name}", "target": each["target"]}
            for each in self._log_mounts()
        ]
        defaults = {
            "services": {MAIN_SERVICE_NAME: self._main_defaults(force_build)},
            "volumes": {each["source"]: None for each in logs},
        }
        overrides = {"services": {MAIN_SERVICE_NAME: self._main_overrides(folder)}}
        variables = ComposeInfraEnvVars(
            main_image_name=f"hb__{self.environment_id}",
            context_dir=str(folder),
            prebuilt_image_name=self.task_env_config.docker_image,
            cpus=self._effective_cpus,
            memory=f"{self._effective_memory_mb}M" if self._effective_memory_mb else None,
        ).to_env_dict() | legacy_log_mount_env_vars(logs, host_value="source")
        try:
            return await AsyncGroup.from_compose(
                folder,
                files=[defaults, *own, *self.extra_docker_compose_paths, overrides],
                env=self._startup_env() | variables,
                egress=_egress(self.network_policy),
                build_egress=None,  # the policy is for the trial, and a build may install packages
                labels={"framework": "harbor", "harbor.session": self.session_id[:200], **self._mark},
                on_log=self.logger.debug,
            )
        except TorporError as error:
            if error.code.startswith(_FAULTS_OF_THE_TASK):
                raise SandboxBuildFailedError(str(error)) from error
            raise

    def _log_mounts(self) -> list[ServiceVolumeConfig]:
        return [each for each in self._mounts if each not in self._host_mounts]

    def _main_defaults(self, force_build: bool) -> dict[str, Any]:
        folder, image = self.environment_dir, self.task_env_config.docker_image
        main: dict[str, Any] = {"command": ["sh", "-c", "sleep infinity"], "cpus": self._effective_cpus}
        if definition.should_use_prebuilt_docker_image(folder, docker_image=image, force_build=force_build):
            main["image"] = literal(str(image))
        elif (folder / definition.DOCKERFILE_NAME).exists():
            main["build"] = "."
        if memory := self._effective_memory_mb:
            main["mem_limit"] = f"{memory}m"
        if storage := self._effective_storage_mb:
            main["storage_opt"] = {"size": f"{storage}m"}
        return main

    def _main_overrides(self, folder: Path) -> dict[str, Any]:
        volumes = []
        for mount in self._host_mounts:
            source = os.path.relpath(mount["source"], folder) if mount["type"] == "bind" else mount["source"]
            volumes.append({**mount, "source": literal(source), "target": literal(mount["target"])})
        environment = {name: literal(value) for name, value in self._startup_env().items()}
        return {"environment": environment, "volumes": volumes}

    async def stop(self, delete: bool) -> None:
        if self.group and not delete:
            self.logger.info(f"Torpor kept {self.session_id} as group {self.group.id}")
        elif self.group:
            await containers.to_the_end(self.group.terminate())
        elif self._mark:
            await containers.terminate(self._mark)
        self.group, self._members, self._mark = None, {}, {}

    def _member(self, service: str | None) -> Container:
        if not self._members:
            raise ConflictError("the environment has not been started")
        if (member := self._members.get(service or MAIN_SERVICE_NAME)) is None:
            message = f"there is no service {service!r:.80}; the task has {', '.join(self._members)}"
            raise NotFoundError(message, code="member_not_found")
        return member

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        for member in self._members.values():
            if "compose.offline" not in member.sandbox.last_info.labels:
                await member.sandbox.set_egress(_egress(network_policy))

    async def stop_service(self, service: str) -> None:
        await self._member(service).sandbox.stop()

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        cwd, env, user = cwd or self.task_env_config.workdir, self._merge_env(env), self._resolve_user(user)
        return await self._run(None, ["bash", "-c", command], cwd, env, timeout_sec, user)

    async def service_exec(
        self,
        command: str,
        *,
        service: str | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        if self.is_main_service(service):
            return await self.exec(command, cwd, env, timeout_sec, user)
        return await self._run(service, ["sh", "-c", command], cwd, env, timeout_sec, user)

    async def _run(
        self,
        service: str | None,
        argv: list[str],
        cwd: str | None,
        env: dict[str, str] | None,
        timeout: int | None,
        user: str | int | None,
    ) -> ExecResult:
        callback = self._output_callback()
        decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in ("stdout", "stderr")}

        async def on_output(chunk: Chunk) -> None:
            if callback and (text := decoders[chunk.stream].decode(chunk.data)):
                await callback(text, chunk.stream)

        name = None if user is None else str(user)
        try:
            result = await self._member(service).run(
                argv, keep=_KEPT_BYTES, cwd=cwd, env=env, user=name, timeout=timeout, on_output=on_output
            )
        except TorporError as error:
            result = containers.failed_start(error)
        if result.timed_out:
            raise RuntimeError(f"Command timed out after {timeout} seconds")  # as Harbor's own Docker does
        return ExecResult(stdout=result.stdout, stderr=result.stderr, return_code=result.exit_code)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        main = self._member(None)
        try:
            await main.sandbox.files.upload(source_path, main.path(target_path), user="root")
        except InvalidError as error:
            if error.code != "is_a_folder":
                raise
            await main.sandbox.files.upload(source_path, f"{main.path(target_path)}/", user="root")

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        main = self._member(None)
        await main.sandbox.files.upload(source_dir, main.path(target_dir), user="root")

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self.service_download_file(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.service_download_file(source_dir, target_dir)

    async def service_download_file(
        self, source_path: str, target_path: Path | str, *, service: str | None = None
    ) -> None:
        member = self._member(service)
        await member.sandbox.files.download(member.path(source_path), target_path, user="root")

    async def service_download_dir(
        self, source_dir: str, target_dir: Path | str, *, service: str | None = None
    ) -> None:
        await self.service_download_file(source_dir, target_dir, service=service)
