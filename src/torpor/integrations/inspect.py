"""Inspect's `sandbox="torpor"`. A Dockerfile or a Compose file is started once, and each sample is a fork."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import errno
import os
import posixpath
import re
import secrets
import shlex
from collections.abc import Iterator
from logging import getLogger
from pathlib import Path
from typing import Any, Literal, overload
from urllib.parse import urlsplit

import yaml
from inspect_ai.util import (
    ComposeConfig,
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    is_dockerfile,
    sandboxenv,
)

from torpor import AsyncGroup, AsyncSandbox, InvalidError, NotFoundError, Result, TorporError
from torpor.integrations import containers
from torpor.integrations.containers import Container, Prepared

Config = SandboxEnvironmentConfigType | None

LABELS = {"framework": "inspect"}
MAX_PREPARED = 16  # a data set may give each of its samples another image

_GONE = ("sandbox_failed", "sandbox_stopped", "sandbox_paused", "sandbox_terminated", "process_lost")
# The SDK's file calls act as root, and Inspect wants the user's own rights. So these run as commands.
_FILE_ENV = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "LC_ALL": "C"}
_ONLY_FILES = """
if [ -d "$1" ]; then echo "Is a directory" >&2; exit 1; fi
if [ -e "$1" ] && [ ! -f "$1" ]; then echo "not a regular file: Invalid argument" >&2; exit 1; fi
"""
_READ = _ONLY_FILES + 'exec head -c "$2" -- "$1"'
_WRITE = _ONLY_FILES + '{ [ -d "$2" ] || mkdir -p -- "$2"; } && exec cat > "$1"'
_FILE_ERRORS = (errno.ENOENT, errno.EACCES, errno.EPERM, errno.EISDIR, errno.ENOTDIR, errno.EINVAL)
_FILE_SECONDS = 600

logger = getLogger(__name__)


@dataclasses.dataclass
class _Source:
    """What the samples with one configuration and the same variables are forked from."""

    lock: asyncio.Lock = dataclasses.field(default_factory=asyncio.Lock)
    prepared: Prepared | None = None
    default: str = "default"  # the service that `sandbox()` gives
    users: int = 0


class _Run:
    """The groups of one call of `eval`. All carry its label, so that its end finds every one."""

    def __init__(self) -> None:
        self.labels = LABELS | {"inspect.run": secrets.token_hex(8)}
        self._sources: dict[object, _Source] = {}  # the most recently used is last

    async def fork(
        self, task: str, config: Config, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        variables = _variables(config, metadata)
        key = config, frozenset(variables.items())
        source = self._sources[key] = self._sources.pop(key, _Source())
        source.users += 1
        try:
            await self._trim()
            async with source.lock:
                if source.prepared is None:
                    source.prepared, source.default = await self._prepare(config, variables)
            sample = str(metadata.get("__sample_id__", ""))
            labels = {"inspect.role": "sample", "inspect.task": task[:200], "inspect.sample": sample[:200]}
            group, members = await source.prepared.fork(labels)
        finally:
            source.users -= 1
        return {
            alias: TorporSandboxEnvironment(group, members[alias]) for alias in (source.default, *members)
        }

    async def _trim(self) -> None:
        unused = [key for key, source in self._sources.items() if not source.users]
        for source in list(map(self._sources.pop, unused[: max(0, len(self._sources) - MAX_PREPARED)])):
            if source.prepared:
                await source.prepared.group.terminate()

    async def _prepare(self, config: Config, variables: dict[str, str]) -> tuple[Prepared, str]:
        folder, file = _project(config)
        labels = self.labels | {"inspect.role": "prepared"}
        group = await containers.cancelled_once(
            AsyncGroup.from_compose(folder, files=[file], env=variables, labels=labels, on_log=logger.debug)
        )
        try:
            _refuse_shared_writes(group)
            default = _default(file, group)
            return await Prepared.of(group), default
        except Exception:  # after a cancellation, `task_cleanup` finds it
            await group.terminate()
            raise

    async def end(self, cleanup: bool) -> None:
        await containers.terminate(self.labels | ({} if cleanup else {"inspect.role": "prepared"}))
        for group in () if cleanup else await AsyncGroup.list(self.labels):
            members = ", ".join(f"{alias} is {each.id}" for alias, each in group.last_info.sandboxes.items())
            print(f"Torpor kept sample {group.labels['inspect.sample']} as group {group.id}: {members}")


_run: _Run | None = None


def _variables(config: Config, metadata: dict[str, str]) -> dict[str, str]:
    """The sample's metadata that its Compose file names."""
    if not isinstance(config, str) or is_dockerfile(config) or not os.path.isfile(config):
        return {}
    named = set(re.findall(r"SAMPLE_METADATA_\w+", Path(config).read_text(errors="replace")))
    given = {f"SAMPLE_METADATA_{key.replace(' ', '_').upper()}": value for key, value in metadata.items()}
    return {name: str(value) for name, value in given.items() if name in named}


def _project(config: Config) -> tuple[Path, Path | dict[str, Any]]:
    """A folder and its Compose file. Without one, there is no network, as with Inspect's own Docker."""
    if isinstance(config, ComposeConfig):
        return Path.cwd(), config.model_dump(mode="json", by_alias=True, exclude_none=True)
    if config is None:
        return Path.cwd(), {"services": {"default": {"image": "base", "network_mode": "none"}}}
    if not isinstance(config, str):
        raise InvalidError(f"give a Dockerfile, a Compose file or a ComposeConfig, not {config!r:.80}")
    path = Path(config).absolute()
    if not is_dockerfile(path.name):
        return path.parent, path
    build = {"dockerfile": containers.literal(path.name)}
    service = {"build": build, "command": "tail -f /dev/null", "network_mode": "none"}
    return path.parent, {"services": {"default": service}}


def _default(file: Path | dict[str, Any], group: AsyncGroup) -> str:
    services = (yaml.safe_load(file.read_bytes()) if isinstance(file, Path) else file)["services"]
    marked = [str(name) for name, service in services.items() if service.get("x-default")]
    for name in (*marked, "default"):
        if name in group.last_info.sandboxes:
            return name
    raise InvalidError("name a service `default`, or give one `x-default: true`", code="compose_invalid")


def _refuse_shared_writes(group: AsyncGroup) -> None:
    for alias, member in group.last_info.sandboxes.items():
        writable = [path for path, share in member.mounts.items() if share.endswith(":rw")]
        writable += [path for path, share in member.volumes.items() if not share.endswith(":ro")]
        if writable:
            problem = f"samples cannot write to the shared {writable[0]}; add `:ro`, or use a named volume"
            raise InvalidError(f"services.{alias}.volumes: {problem}", code="compose_unsupported")


@contextlib.contextmanager
def _as_inspect_errors() -> Iterator[None]:
    try:
        yield
    except TorporError as error:
        if error.code == "user_not_found":
            raise SandboxUserUnsupportedError(error.message) from error
        if error.code == "command_not_executable":
            raise PermissionError(errno.EACCES, error.message) from error
        if error.code == "agent_silent":
            raise SandboxTimeoutError(str(error), reason="no_response") from error
        if error.code in _GONE:
            raise SandboxUnavailableError(str(error)) from error
        raise


@sandboxenv(name="torpor")
class TorporSandboxEnvironment(SandboxEnvironment):
    """One service of one sample. `sandbox().as_type(TorporSandboxEnvironment)` gives it to a solver."""

    def __init__(self, group: AsyncGroup, container: Container) -> None:
        super().__init__()
        self._container = container
        self.group = group
        """All of the sample's services."""
        self.sandbox: AsyncSandbox = container.sandbox
        """This service's own sandbox."""

    @classmethod
    def config_files(cls) -> list[str]:
        return ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile"]

    @classmethod
    async def sample_init(
        cls, task_name: str, config: Config, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        global _run
        _run = _run or _Run()
        return await _run.fork(task_name, config, metadata)

    @classmethod
    async def sample_cleanup(
        cls, task_name: str, config: Config, environments: dict[str, SandboxEnvironment], interrupted: bool
    ) -> None:
        for group in {each.as_type(cls).group for each in environments.values()}:
            await containers.to_the_end(group.terminate())

    @classmethod
    async def task_cleanup(cls, task_name: str, config: Config, cleanup: bool) -> None:
        """End what is left of the run. Inspect calls this only once all of its tasks have ended."""
        global _run
        run, _run = _run, None
        if run:
            await run.end(cleanup)

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        """End the group with this id, or else every group that Inspect has made in the project."""
        groups = [each for each in await AsyncGroup.list(LABELS) if id in (None, each.id)]
        if id and not groups:
            raise NotFoundError(
                f"Inspect has no group {id!r:.80}; see `torpor group ls`", code="group_not_found"
            )
        for group in groups:
            await group.terminate()
            print(f"terminated {group.id}")

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        keep = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        result = await self._exec(cmd, keep=keep, stdin=input, cwd=cwd, env=env, user=user, timeout=timeout)
        return ExecResult(result.exit_code == 0, result.exit_code, result.stdout, result.stderr)

    async def _exec(self, argv: list[str], **options: Any) -> Result:
        try:
            with _as_inspect_errors():
                result = await self._container.run(argv, **options)
        except TorporError as error:
            return containers.failed_start(error)
        if result.timed_out:
            message = f"Command timed out after {options['timeout']} seconds"
            raise SandboxTimeoutError(message, result.stdout + result.stderr or None, reason="command")
        return result

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        folder = posixpath.dirname(self._container.path(file))
        await self._on_file(_WRITE, file, folder, user, stdin=contents)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        data = await self._on_file(_READ, file, str(limit + 1), user, keep=limit + 1)
        if len(data) > limit:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return data.decode() if text else data

    async def _on_file(
        self, script: str, file: str, argument: str, user: str | None, keep: int = 0, stdin: str | bytes = b""
    ) -> bytes:
        if user == "":
            raise SandboxUserUnsupportedError("the user's name is empty")
        argv = ["/bin/sh", "-c", script, "sh", self._container.path(file), argument]
        options = {"cwd": "/", "env": _FILE_ENV, "user": user, "timeout": _FILE_SECONDS}
        result = await self._exec(argv, keep=max(keep, 8192), stdin=stdin, **options)
        if result.exit_code == 0:
            return result.stdout_bytes
        said = result.stderr.strip()
        if result.exit_code == 127:
            raise SandboxUnavailableError(f"the image needs sh, head, cat and mkdir for files: {said}")
        if code := next((each for each in _FILE_ERRORS if said.endswith(os.strerror(each))), None):
            raise OSError(code, os.strerror(code), file)  # which becomes FileNotFoundError and the like
        raise OSError(f"{file}: {said or f'exit code {result.exit_code}'}")

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        try:
            listeners = await self.sandbox.listeners()
        except TorporError as error:
            raise ConnectionError(str(error)) from error
        ports = [
            {
                "container_port": each.port,
                "protocol": "tcp",
                "mappings": [{"host_ip": urlsplit(each.url).hostname, "host_port": urlsplit(each.url).port}],
            }
            for each in listeners
            if each.tcp
        ]
        command = shlex.join(["torpor", "shell", self.sandbox.id, *(["--user", user] if user else [])])
        return SandboxConnection.model_validate(
            {"type": "torpor", "command": command, "ports": ports or None}
        )

    def default_polling_interval(self) -> float:
        return 0.2
