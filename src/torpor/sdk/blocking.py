"""The blocking classes. `scripts/generate` writes this file from their `Async` twins: do not edit it.

Each call runs its twin's coroutine, through a private subclass of the twin that uses a blocking client.
"""

from __future__ import annotations

import builtins
import os
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, Self, Unpack

import httpx

from torpor.sdk.approvals import ApprovalStatus, AsyncApproval, BaseApproval
from torpor.sdk.base import Handle, SandboxHandle
from torpor.sdk.checkpoints import AsyncCheckpoint, BaseCheckpoint
from torpor.sdk.code import AsyncContext, BaseContext, CodeError, CodeResult, Execution
from torpor.sdk.events import BlockingEventCalls, Moment
from torpor.sdk.exports import ExportProgress, File
from torpor.sdk.file_values import Difference, FileInfo
from torpor.sdk.files import AsyncFiles, Data
from torpor.sdk.group_values import BaseGroup, GroupCheckpoint, GroupInfo
from torpor.sdk.groups import AsyncGroup, G
from torpor.sdk.images import AsyncImage, BaseImage, Command, ImageInfo
from torpor.sdk.listeners import AsyncListener, BaseListener
from torpor.sdk.processes import Argv, AsyncProcess, BaseProcess, Chunk, ProcessInfo, Result
from torpor.sdk.sandbox import AsyncSandbox, CreateOptions, S
from torpor.sdk.secrets import AsyncSecret, BaseSecret, BlockingSecret
from torpor.sdk.transfers import Progress
from torpor.sdk.transport import finish, iterate
from torpor.sdk.usage import Interval, Usage, UsageReport
from torpor.sdk.values import (
    UNSET,
    Duration,
    IfExists,
    Path,
    Restart,
    SandboxInfo,
    State,
    Tier,
    Unlisted,
    Unset,
)
from torpor.sdk.volumes import AsyncVolume, BaseVolume, HostPaths
from torpor.sdk.watches import Watch


class _Approval(AsyncApproval):
    _blocking = True


class Approval(BaseApproval):
    """A question that a sandbox sleeps on. Its fields are as of this handle's last call."""

    _blocking = True

    def approve(
        self, comment: str | None = None, *, always: bool = False, idempotency_key: str | None = None
    ) -> Self:
        """Wake the sandbox with a yes. If a guarded file has changed, the status becomes `stale` instead.

        With `always`, a held connection's destination joins the sandbox's egress rules.
        """
        return self._adopt(
            finish(
                _Approval.approve(
                    self._as(_Approval), comment, always=always, idempotency_key=idempotency_key
                )
            )
        )

    def deny(self, comment: str | None = None, *, idempotency_key: str | None = None) -> Self:
        """Wake the sandbox with a no."""
        return self._adopt(
            finish(_Approval.deny(self._as(_Approval), comment, idempotency_key=idempotency_key))
        )

    @classmethod
    def get(cls, approval_id: str) -> Self:
        """Find an approval by its id."""
        return finish(_Approval.get(approval_id))._as(cls)

    @classmethod
    def list(
        cls,
        status: ApprovalStatus | Sequence[ApprovalStatus] | None = "pending",
        sandbox: str | SandboxHandle | None = None,
    ) -> builtins.list[Approval]:
        """List approvals, oldest first. `status=None` gives all; `sandbox` is a handle, an id or a name."""
        return [each._as(cls) for each in finish(_Approval.list(status, sandbox))]

    def read(self, path: str, *, whole: bool = False) -> bytes:
        """Read a guarded file as it was when the question was asked.

        Of one that is `truncated` this gives the start, unless `whole` has it read from the checkpoint.
        """
        return finish(_Approval.read(self._as(_Approval), path, whole=whole))

    def refresh(self) -> Self:
        """Bring its fields up to date, and return it."""
        return self._adopt(finish(_Approval.refresh(self._as(_Approval))))

    def wait(self, timeout: Duration | None = None) -> Self:
        """Wait until it is no longer pending, and return it. Only the status `approved` means yes."""
        return self._adopt(finish(_Approval.wait(self._as(_Approval), timeout)))


class _Checkpoint(AsyncCheckpoint):
    _blocking = True


class Checkpoint(BaseCheckpoint):
    """One saved moment of a sandbox, which never changes."""

    _blocking = True

    def delete(self, *, idempotency_key: str | None = None) -> None:
        """Delete this checkpoint."""
        return finish(_Checkpoint.delete(self._as(_Checkpoint), idempotency_key=idempotency_key))


class _Context(AsyncContext):
    _blocking = True


class Context(BaseContext):
    """An interpreter with variables of its own."""

    _blocking = True

    def delete(self, *, idempotency_key: str | None = None) -> None:
        """End the interpreter and remove the context."""
        return finish(_Context.delete(self._as(_Context), idempotency_key=idempotency_key))

    def interrupt(self, *, idempotency_key: str | None = None) -> None:
        """Stop the cell that is running, as Ctrl-C would."""
        return finish(_Context.interrupt(self._as(_Context), idempotency_key=idempotency_key))

    def restart(self, *, idempotency_key: str | None = None) -> None:
        """Forget the variables, and end the processes that its cells have started."""
        return finish(_Context.restart(self._as(_Context), idempotency_key=idempotency_key))


class _Files(AsyncFiles):
    _blocking = True


class Files(Handle):
    """The files of a sandbox, as `sb.files`.

    Relative paths start in the working folder of `user`, who also owns what is made."""

    _blocking = True

    def download(
        self, remote: Path, local: Path, *, progress: Progress | None = None, user: str | None = None
    ) -> FileInfo:
        """Copy a file or a folder out of the sandbox, with the same rules for names as `upload`.

        Nothing is written outside `local`, and nothing at all if the transfer fails.
        """
        return finish(_Files.download(self._as(_Files), remote, local, progress=progress, user=user))

    def exists(self, path: Path, *, user: str | None = None) -> bool:
        """Say whether anything is at a path."""
        return finish(_Files.exists(self._as(_Files), path, user=user))

    def list(self, path: Path = ".", *, depth: int = 1, user: str | None = None) -> builtins.list[FileInfo]:
        """List what a folder holds, down to `depth` levels, sorted by path."""
        return finish(_Files.list(self._as(_Files), path, depth=depth, user=user))

    def mkdir(
        self,
        path: Path,
        *,
        mode: int | None = None,
        exist_ok: bool = True,
        user: str | None = None,
        idempotency_key: str | None = None,
    ) -> FileInfo:
        """Make a folder, and any missing folders above it."""
        return finish(
            _Files.mkdir(
                self._as(_Files),
                path,
                mode=mode,
                exist_ok=exist_ok,
                user=user,
                idempotency_key=idempotency_key,
            )
        )

    def move(
        self, source: Path, target: Path, *, user: str | None = None, idempotency_key: str | None = None
    ) -> FileInfo:
        """Move or rename a file or a folder. `target` is the new name; a file that has it is replaced."""
        return finish(
            _Files.move(self._as(_Files), source, target, user=user, idempotency_key=idempotency_key)
        )

    def read(
        self, path: Path, *, offset: int = 0, length: int | None = None, user: str | None = None
    ) -> bytes:
        """Read a file's bytes, or `length` of them from `offset`."""
        return finish(_Files.read(self._as(_Files), path, offset=offset, length=length, user=user))

    def read_text(self, path: Path, *, encoding: str = "utf-8", user: str | None = None) -> str:
        """Read a whole file as text."""
        return finish(_Files.read_text(self._as(_Files), path, encoding=encoding, user=user))

    def remove(
        self,
        path: Path,
        *,
        recursive: bool = True,
        missing_ok: bool = False,
        user: str | None = None,
        idempotency_key: str | None = None,
    ) -> None:
        """Remove a file, a link, or a folder with all that it holds."""
        return finish(
            _Files.remove(
                self._as(_Files),
                path,
                recursive=recursive,
                missing_ok=missing_ok,
                user=user,
                idempotency_key=idempotency_key,
            )
        )

    def stat(self, path: Path, *, user: str | None = None) -> FileInfo:
        """Describe a path. A symbolic link is described, not followed."""
        return finish(_Files.stat(self._as(_Files), path, user=user))

    def stream(self, path: Path, *, user: str | None = None) -> Generator[bytes, None, None]:
        """Iterate over a file's bytes in pieces, without holding it all in memory."""
        return iterate(_Files.stream(self._as(_Files), path, user=user))

    def upload(
        self,
        local: Path,
        remote: Path,
        *,
        progress: Progress | None = None,
        user: str | None = None,
        idempotency_key: str | None = None,
    ) -> FileInfo:
        """Copy a local file or folder into the sandbox.

        A file becomes `remote`, or goes into it if it ends in a slash. A folder is merged into it.
        """
        return finish(
            _Files.upload(
                self._as(_Files), local, remote, progress=progress, user=user, idempotency_key=idempotency_key
            )
        )

    def watch(
        self,
        path: Path = ".",
        *,
        recursive: bool = False,
        timeout: Duration | None = None,
        user: str | None = None,
    ) -> Watch:
        """Watch for changes in a folder, until `timeout`, `close()` or the folder's removal."""
        return Watch(_Files.watch(self._as(_Files), path, recursive=recursive, timeout=timeout, user=user))

    def write(
        self,
        path: Path,
        data: Data,
        *,
        mode: int | None = None,
        user: str | None = None,
        idempotency_key: str | None = None,
    ) -> FileInfo:
        """Create or replace a file, atomically. `data` may also be an open file, or yield pieces."""
        return finish(
            _Files.write(self._as(_Files), path, data, mode=mode, user=user, idempotency_key=idempotency_key)
        )


class _Group(AsyncGroup):
    _blocking = True


class Group(BaseGroup):
    """Sandboxes that reach one another by name. Add one with `Sandbox.create(group=…, alias=…)`.

    `group["db"]` is the member with that alias. The end of its `with` block terminates a group
    that was created, and not one that was found."""

    _blocking = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.created:
            self.terminate()

    def __getitem__(self, alias: str) -> Sandbox:
        """Fetch the member with this alias, in any letter case."""
        return finish(_Group.__getitem__(self._as(_Group), alias))._as(Sandbox)

    def checkpoint(self, name: str | None = None, *, idempotency_key: str | None = None) -> GroupCheckpoint:
        """Save all members at one moment."""
        return finish(_Group.checkpoint(self._as(_Group), name, idempotency_key=idempotency_key))

    def checkpoints(self) -> builtins.list[GroupCheckpoint]:
        """List its checkpoints, oldest first."""
        return finish(_Group.checkpoints(self._as(_Group)))

    @classmethod
    def create(
        cls,
        name: str | None = None,
        *,
        labels: Mapping[str, str] | None = None,
        idempotency_key: str | None = None,
    ) -> Self:
        """Create an empty group."""
        return finish(_Group.create(name, labels=labels, idempotency_key=idempotency_key))._as(cls)

    def delete_checkpoint(
        self, checkpoint: str | GroupCheckpoint, *, idempotency_key: str | None = None
    ) -> GroupCheckpoint:
        """Delete one of its checkpoints, by id or name."""
        return finish(_Group.delete_checkpoint(self._as(_Group), checkpoint, idempotency_key=idempotency_key))

    def fork(
        self: G,
        count: int = 1,
        labels: Mapping[str, str] | None = None,
        ttl: Duration | None = None,
        *,
        idempotency_key: str | None = None,
    ) -> builtins.list[G]:
        """Make running copies of the whole group. They and their members also get `labels`."""
        return [
            self._adopt(each)
            for each in finish(
                _Group.fork(self._as(_Group), count, labels, ttl, idempotency_key=idempotency_key)
            )
        ]

    @classmethod
    def from_compose(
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
        return finish(
            _Group.from_compose(
                path,
                name,
                files=files,
                env=env,
                profiles=profiles,
                egress=egress,
                build_egress=build_egress,
                labels=labels,
                on_log=on_log,
                idempotency_key=idempotency_key,
            )
        )._as(cls)

    @classmethod
    def get(cls, id_or_name: str) -> Self:
        """Find a group by id or name. This wakes no member."""
        return finish(_Group.get(id_or_name))._as(cls)

    def info(self) -> GroupInfo:
        """Fetch its present state and members. This wakes none."""
        return finish(_Group.info(self._as(_Group)))

    @classmethod
    def list(cls, labels: Mapping[str, str] | None = None) -> builtins.list[Group]:
        """List the groups that have all the labels and have not been terminated, oldest first."""
        return [each._as(cls) for each in finish(_Group.list(labels))]

    def pause(self, tier: Tier = "memory", *, idempotency_key: str | None = None) -> GroupInfo:
        """Freeze and save all members, until `resume()`."""
        return finish(_Group.pause(self._as(_Group), tier, idempotency_key=idempotency_key))

    def resume(self, *, idempotency_key: str | None = None) -> GroupInfo:
        """Let all members go on, with their connections to one another."""
        return finish(_Group.resume(self._as(_Group), idempotency_key=idempotency_key))

    def rollback(self, checkpoint: str | GroupCheckpoint, *, idempotency_key: str | None = None) -> GroupInfo:
        """Run all members on from a checkpoint. The present moment becomes one of the kind `undo`."""
        return finish(_Group.rollback(self._as(_Group), checkpoint, idempotency_key=idempotency_key))

    def sandboxes(self) -> dict[str, Sandbox]:
        """Fetch its members, by alias."""
        return {key: each._as(Sandbox) for key, each in finish(_Group.sandboxes(self._as(_Group))).items()}

    def terminate(self, *, idempotency_key: str | None = None) -> GroupInfo:
        """End the group and all of its members for good."""
        return finish(_Group.terminate(self._as(_Group), idempotency_key=idempotency_key))


class _Image(AsyncImage):
    _blocking = True


class Image(BaseImage):
    """A recipe for an image. Each step returns a new recipe, and nothing happens before `build`."""

    _blocking = True

    def apt(self, *packages: Command) -> Self:
        """Add a step that installs Debian packages."""
        return self._adopt(_Image.apt(self._as(_Image), *packages))

    @classmethod
    def base(cls) -> Self:
        """Begin a recipe from the built-in `base` image."""
        return _Image.base()._as(cls)

    def build(
        self,
        name: str | None = None,
        *,
        on_log: Callable[[str], object] | None = None,
        start: Command | None = None,
        ready: Command | None = None,
        cache: bool = True,
        pull: bool = False,
        egress: Sequence[str] | None = None,
        idempotency_key: str | None = None,
    ) -> ImageInfo:
        """Build the image. One that already has the name is replaced once the build has succeeded."""
        return finish(
            _Image.build(
                self._as(_Image),
                name,
                on_log=on_log,
                start=start,
                ready=ready,
                cache=cache,
                pull=pull,
                egress=egress,
                idempotency_key=idempotency_key,
            )
        )

    def copy(self, local: Path, remote: Path, *, owner: str | None = None, mode: int | None = None) -> Self:
        """Add a step that copies a local file, or a folder's contents, into the image."""
        return self._adopt(_Image.copy(self._as(_Image), local, remote, owner=owner, mode=mode))

    def env(self, variables: Mapping[str, str] | str | None = None, value: str = "", /, **named: str) -> Self:
        """Set environment variables for later steps and for sandboxes: a mapping, a pair, or keywords."""
        return self._adopt(_Image.env(self._as(_Image), variables, value, **named))

    @classmethod
    def from_archive(cls, path: Path, *, tag: str | None = None) -> Self:
        """Begin a recipe from an OCI layout, the output of `docker save`, or a tar of a root file system."""
        return _Image.from_archive(path, tag=tag)._as(cls)

    @classmethod
    def from_dockerfile(
        cls,
        path: Path,
        context: Path | None = None,
        *,
        args: Mapping[str, str] | None = None,
        target: str | None = None,
        secrets: Mapping[str, str | bytes | Path] | None = None,
        platform: str | None = None,
        username: str | None = None,
        password: str | None = None,
        registry: str | None = None,
    ) -> Self:
        """Begin a recipe from a Dockerfile or its folder, which is the context unless another is given.

        `target` is the stage to build. `secrets` gives each id of `RUN --mount=type=secret` its value, or a
        `pathlib.Path` to read it from. `registry` is the host that gets the login, if the file names several.
        """
        return _Image.from_dockerfile(
            path,
            context,
            args=args,
            target=target,
            secrets=secrets,
            platform=platform,
            username=username,
            password=password,
            registry=registry,
        )._as(cls)

    @classmethod
    def from_image(cls, image: str | ImageInfo) -> Self:
        """Begin a recipe from an image in the catalogue."""
        return _Image.from_image(image)._as(cls)

    @classmethod
    def from_registry(
        cls,
        reference: str,
        *,
        username: str | None = None,
        password: str | None = None,
        prefer_local: bool = False,
    ) -> Self:
        """Begin a recipe from an image in a container registry, such as `python:3.12-slim`.

        With `prefer_local`, an image of the catalogue that has this name is used instead, as by `FROM`.
        """
        return _Image.from_registry(
            reference, username=username, password=password, prefer_local=prefer_local
        )._as(cls)

    @classmethod
    def get(cls, name: str) -> ImageInfo:
        """Describe an image in the catalogue."""
        return finish(_Image.get(name))

    @classmethod
    def list(cls) -> builtins.list[ImageInfo]:
        """List the images in the catalogue."""
        return finish(_Image.list())

    def npm(self, *packages: Command) -> Self:
        """Add a step that installs npm packages."""
        return self._adopt(_Image.npm(self._as(_Image), *packages))

    def pip(self, *packages: Command) -> Self:
        """Add a step that installs Python packages."""
        return self._adopt(_Image.pip(self._as(_Image), *packages))

    def ready(self, command: Command, timeout: Duration = 120) -> Self:
        """Set the command whose success shows that the `start` command is ready."""
        return self._adopt(_Image.ready(self._as(_Image), command, timeout))

    @classmethod
    def remove(cls, image: str | ImageInfo, *, idempotency_key: str | None = None) -> None:
        """Remove an image from the catalogue. Its sandboxes and checkpoints are not affected."""
        return finish(_Image.remove(image, idempotency_key=idempotency_key))

    def run(self, command: Command, *, user: str | None = None, env: Mapping[str, str] | None = None) -> Self:
        """Add a step that runs text in the image's shell, or a list as it is. `env` is for this step only."""
        return self._adopt(_Image.run(self._as(_Image), command, user=user, env=env))

    def start(
        self, command: Command | None = None, ready: Command | None = None, timeout: Duration = 120
    ) -> Self:
        """Have new sandboxes begin with `command` running, from the moment when `ready` first succeeded.

        They default to the image's `ENTRYPOINT` and `CMD`, and to its `HEALTHCHECK`.
        """
        return self._adopt(_Image.start(self._as(_Image), command, ready, timeout))

    def user(self, name: str | int) -> Self:
        """Set the user for later steps and for sandboxes, by name or uid."""
        return self._adopt(_Image.user(self._as(_Image), name))

    def workdir(self, path: Path) -> Self:
        """Set the working folder for later steps and for sandboxes."""
        return self._adopt(_Image.workdir(self._as(_Image), path))


class _Listener(AsyncListener):
    _blocking = True


class Listener(BaseListener):
    """A port of a sandbox that clients can reach at `url`."""

    _blocking = True

    def close(self, *, idempotency_key: str | None = None) -> None:
        """Close the port and end its connections. Its token and its links never work again."""
        return finish(_Listener.close(self._as(_Listener), idempotency_key=idempotency_key))

    def link(self, expires_in: Duration = 3600, *, idempotency_key: str | None = None) -> str:
        """Make a URL that needs no token until it expires. In a browser it signs in for the whole site."""
        return finish(_Listener.link(self._as(_Listener), expires_in, idempotency_key=idempotency_key))


class _Process(AsyncProcess):
    _blocking = True


class Process(BaseProcess):
    """A process in a sandbox. It belongs to the sandbox, and goes on without this handle."""

    _blocking = True

    def info(self) -> ProcessInfo:
        """Fetch its present description."""
        return finish(_Process.info(self._as(_Process)))

    def kill(self, signal: int | str = 9, *, idempotency_key: str | None = None) -> None:
        """Send it a signal, by number or name. SIGKILL reaches all its descendants."""
        return finish(_Process.kill(self._as(_Process), signal, idempotency_key=idempotency_key))

    def output(self, offset: int = 0, follow: bool = True) -> Generator[Chunk, None, None]:
        """Iterate over its output from `offset` until it exits, or with `follow=False` until now."""
        return iterate(_Process.output(self._as(_Process), offset, follow))

    def resize(self, rows: int, cols: int, *, idempotency_key: str | None = None) -> None:
        """Set the size of its terminal."""
        return finish(_Process.resize(self._as(_Process), rows, cols, idempotency_key=idempotency_key))

    def wait(self, timeout: Duration | None = None) -> Result:
        """Wait for it to exit. After `timeout` this raises `WaitTimeoutError`, and the process goes on.

        The sandbox does not fall asleep by itself meanwhile.
        """
        return finish(_Process.wait(self._as(_Process), timeout))

    def write(self, data: str | bytes, *, close: bool = False, idempotency_key: str | None = None) -> None:
        """Send input. With `close`, the input ends after it."""
        return finish(_Process.write(self._as(_Process), data, close=close, idempotency_key=idempotency_key))


class _Sandbox(AsyncSandbox):
    _blocking = True


class Sandbox(BlockingEventCalls):
    """An isolated Linux computer. Make one with `Sandbox.create()`.

    The end of its `with` block terminates a sandbox that was created, and not one that was found."""

    _blocking = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.created:
            self.terminate()

    def ask(
        self,
        question: str,
        action: Any = None,
        guard: Sequence[str | os.PathLike[str]] | str | None = None,
        expires_in: Duration | None = None,
        *,
        idempotency_key: str | None = None,
    ) -> Approval:
        """Take a checkpoint and sleep until a person decides. This returns as soon as it sleeps."""
        return finish(
            _Sandbox.ask(
                self._as(_Sandbox), question, action, guard, expires_in, idempotency_key=idempotency_key
            )
        )._as(Approval)

    def checkpoint(
        self, name: str | None = None, memory: bool = True, *, idempotency_key: str | None = None
    ) -> Checkpoint:
        """Save this moment. A named checkpoint outlives the sandbox; `memory=False` keeps files alone."""
        return finish(
            _Sandbox.checkpoint(self._as(_Sandbox), name, memory, idempotency_key=idempotency_key)
        )._as(Checkpoint)

    def checkpoints(self) -> builtins.list[Checkpoint]:
        """List its own checkpoints and those that it descends from, oldest first."""
        return [each._as(Checkpoint) for each in finish(_Sandbox.checkpoints(self._as(_Sandbox)))]

    def commit(self, name: str, *, idempotency_key: str | None = None) -> ImageInfo:
        """Make an image of its present files, in place of any of that name. The sandbox goes on."""
        return finish(_Sandbox.commit(self._as(_Sandbox), name, idempotency_key=idempotency_key))

    def contexts(self) -> builtins.list[Context]:
        """List its interpreters."""
        return [each._as(Context) for each in finish(_Sandbox.contexts(self._as(_Sandbox)))]

    @classmethod
    def create(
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
        return finish(
            _Sandbox.create(
                image,
                name,
                runtime=runtime,
                cpus=cpus,
                memory_mb=memory_mb,
                disk_mb=disk_mb,
                env=env,
                labels=labels,
                egress=egress,
                unlisted=unlisted,
                secrets=secrets,
                volumes=volumes,
                mounts=mounts,
                idle_timeout=idle_timeout,
                freeze_waiting=freeze_waiting,
                ttl=ttl,
                recover=recover,
                if_exists=if_exists,
                checkpoint=checkpoint,
                group=group,
                alias=alias,
                aliases=aliases,
                ports=ports,
                idempotency_key=idempotency_key,
            )
        )._as(cls)

    def create_context(
        self,
        name: str | None = None,
        cwd: str | None = None,
        *,
        language: str | None = None,
        idempotency_key: str | None = None,
    ) -> Context:
        """Start another interpreter, by default of Python. One that already has the name is returned."""
        return finish(
            _Sandbox.create_context(
                self._as(_Sandbox), name, cwd, language=language, idempotency_key=idempotency_key
            )
        )._as(Context)

    @classmethod
    def create_service(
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
        return finish(
            _Sandbox.create_service(
                command,
                ports,
                public=public,
                tcp=tcp,
                host_header=host_header,
                cwd=cwd,
                user=user,
                ready_timeout=ready_timeout,
                **options,
            )
        )._as(cls)

    def delete_checkpoint(
        self, checkpoint: str | BaseCheckpoint, *, idempotency_key: str | None = None
    ) -> Checkpoint:
        """Delete one of its own checkpoints, by id or name. One that it only descends from is not found."""
        return finish(
            _Sandbox.delete_checkpoint(self._as(_Sandbox), checkpoint, idempotency_key=idempotency_key)
        )._as(Checkpoint)

    def diff(
        self, checkpoint: str | BaseCheckpoint, to: str | BaseCheckpoint | None = None, *, under: Path = "/"
    ) -> builtins.list[Difference]:
        """List the paths that changed since a checkpoint, up to now or to a second one. It wakes nothing."""
        return finish(_Sandbox.diff(self._as(_Sandbox), checkpoint, to, under=under))

    def exec(
        self,
        command: Argv,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        stdin: str | bytes | None = None,
        timeout: Duration | None = None,
        check: bool = False,
        *,
        idempotency_key: str | None = None,
    ) -> Result:
        """Run a command to its end: text in a shell, or a list as it is. `check` raises if it fails."""
        return finish(
            _Sandbox.exec(
                self._as(_Sandbox),
                command,
                cwd,
                env,
                user,
                stdin,
                timeout,
                check,
                idempotency_key=idempotency_key,
            )
        )

    def exec_stream(
        self,
        command: Argv,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        timeout: Duration | None = None,
        *,
        keep_stdin: bool = False,
        idempotency_key: str | None = None,
    ) -> Generator[ProcessInfo | Chunk, None, None]:
        """Run a command with no limit on output. Yields a `ProcessInfo`, `Chunk`s, then a `ProcessInfo`."""
        return iterate(
            _Sandbox.exec_stream(
                self._as(_Sandbox),
                command,
                cwd,
                env,
                user,
                timeout,
                keep_stdin=keep_stdin,
                idempotency_key=idempotency_key,
            )
        )

    def export(self, file: File, *, progress: ExportProgress | None = None) -> int:
        """Write its present state, and all that it runs on, to one file. Returns the file's size."""
        return finish(_Sandbox.export(self._as(_Sandbox), file, progress=progress))

    @property
    def files(self) -> Files:
        """The calls that read, write and copy its files."""
        return self._as(_Sandbox).files._as(Files)

    def fork(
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
        return [
            self._adopt(each)
            for each in finish(
                _Sandbox.fork(
                    self._as(_Sandbox),
                    count,
                    labels,
                    ttl,
                    volumes=volumes,
                    mounts=mounts,
                    idempotency_key=idempotency_key,
                )
            )
        ]

    @classmethod
    def get(cls, id_or_name: str) -> Self:
        """Find a sandbox in any state, by id or name. This never wakes it."""
        return finish(_Sandbox.get(id_or_name))._as(cls)

    @classmethod
    def import_(
        cls,
        file: File,
        name: str | None = None,
        *,
        trust_runtime: bool = False,
        progress: ExportProgress | None = None,
        idempotency_key: str | None = None,
    ) -> Self:
        """Create a running sandbox from an export. It keeps the name that it had, if that is free."""
        return finish(
            _Sandbox.import_(
                file, name, trust_runtime=trust_runtime, progress=progress, idempotency_key=idempotency_key
            )
        )._as(cls)

    def info(self) -> SandboxInfo:
        """Fetch its present state and settings. This never wakes it."""
        return finish(_Sandbox.info(self._as(_Sandbox)))

    @classmethod
    def list(
        cls, state: State | Sequence[State] | None = None, labels: Mapping[str, str] | None = None
    ) -> builtins.list[Sandbox]:
        """List sandboxes with the state and all the labels, oldest first. Terminated ones only by `state`."""
        return [each._as(cls) for each in finish(_Sandbox.list(state, labels))]

    def listener(
        self,
        port: int,
        public: bool = False,
        tcp: bool = False,
        host_header: str | None = None,
        *,
        host_port: int | None = None,
        idempotency_key: str | None = None,
    ) -> Listener:
        """Open a port for HTTP and WebSocket, or with `tcp` for raw TCP. Traffic wakes a sleeping sandbox.

        For a port that is open already, this sets the options and keeps the URL and the token. The
        host's owner can choose a raw port's `host_port`.
        """
        return finish(
            _Sandbox.listener(
                self._as(_Sandbox),
                port,
                public,
                tcp,
                host_header,
                host_port=host_port,
                idempotency_key=idempotency_key,
            )
        )._as(Listener)

    def listeners(self) -> builtins.list[Listener]:
        """List its open ports."""
        return [each._as(Listener) for each in finish(_Sandbox.listeners(self._as(_Sandbox)))]

    def pause(
        self, tier: Tier = "memory", wait: bool = True, *, idempotency_key: str | None = None
    ) -> SandboxInfo:
        """Freeze and save it, until `resume()`. With `wait=False` the save goes on in the background."""
        return finish(_Sandbox.pause(self._as(_Sandbox), tier, wait, idempotency_key=idempotency_key))

    def process(self, id_or_name: str) -> Process:
        """Find one of its processes by id or name."""
        return finish(_Sandbox.process(self._as(_Sandbox), id_or_name))._as(Process)

    def processes(self) -> builtins.list[Process]:
        """List the processes that were started through Torpor."""
        return [each._as(Process) for each in finish(_Sandbox.processes(self._as(_Sandbox)))]

    @classmethod
    def project_usage(
        cls,
        by: str | Sequence[str] = "sandbox",
        labels: Mapping[str, str] | None = None,
        since: Moment = None,
        until: Moment = None,
        *,
        sandbox: str | None = None,
    ) -> UsageReport:
        """Report usage by any of `sandbox`, `label:KEY` and one of `hour`, `day`, `week` and `month`."""
        return finish(_Sandbox.project_usage(by, labels, since, until, sandbox=sandbox))

    def promote(self, *, idempotency_key: str | None = None) -> Self:
        """Give this fork's state to its source, which is returned. The fork ends."""
        return self._adopt(finish(_Sandbox.promote(self._as(_Sandbox), idempotency_key=idempotency_key)))

    def request(
        self,
        method: str,
        url: str,
        *,
        params: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        json: Any = None,
        data: Mapping[str, Any] | bytes | str | None = None,
        content: bytes | str | None = None,
        blocking: bool = True,
        timeout: Duration = 3600,
        idempotency_key: str | None = None,
    ) -> httpx.Response:
        """Send an HTTP request under the sandbox's rules and with its secrets. Redirects are not followed.

        If `blocking`, the sandbox sleeps until the reply has come.
        """
        return finish(
            _Sandbox.request(
                self._as(_Sandbox),
                method,
                url,
                params=params,
                headers=headers,
                json=json,
                data=data,
                content=content,
                blocking=blocking,
                timeout=timeout,
                idempotency_key=idempotency_key,
            )
        )

    def resume(self, *, idempotency_key: str | None = None) -> SandboxInfo:
        """Let a paused or sleeping sandbox go on, with the same processes."""
        return finish(_Sandbox.resume(self._as(_Sandbox), idempotency_key=idempotency_key))

    def rollback(
        self, checkpoint: str | BaseCheckpoint, *, idempotency_key: str | None = None
    ) -> SandboxInfo:
        """Run on from a checkpoint. What it had until now becomes a checkpoint of the kind `undo`."""
        return finish(_Sandbox.rollback(self._as(_Sandbox), checkpoint, idempotency_key=idempotency_key))

    def run_code(
        self,
        code: str,
        context: BaseContext | str | None = None,
        timeout: Duration | None = None,
        *,
        env: Mapping[str, str] | None = None,
        language: str | None = None,
        on_stdout: Callable[[str], object] | None = None,
        on_stderr: Callable[[str], object] | None = None,
        on_result: Callable[[CodeResult], object] | None = None,
        on_error: Callable[[CodeError], object] | None = None,
        idempotency_key: str | None = None,
    ) -> Execution:
        """Run code whose variables last. An error in the code, or a timeout, is returned in `.error`.

        `language` is "python", "javascript" or "bash". By default it is the context's, or else Python.
        A `context` given by name is made on first use. The `on_` functions get the output as it comes.
        """
        return finish(
            _Sandbox.run_code(
                self._as(_Sandbox),
                code,
                context,
                timeout,
                env=env,
                language=language,
                on_stdout=on_stdout,
                on_stderr=on_stderr,
                on_result=on_result,
                on_error=on_error,
                idempotency_key=idempotency_key,
            )
        )

    def set_egress(
        self, egress: Sequence[str] | None, unlisted: Unlisted = "deny", *, idempotency_key: str | None = None
    ) -> SandboxInfo:
        """Replace the egress rules, and end the connections that they forbid. `[]` allows nothing, None all.

        With `unlisted="ask"`, a connection to any other host waits for a person's decision.
        """
        return finish(
            _Sandbox.set_egress(self._as(_Sandbox), egress, unlisted, idempotency_key=idempotency_key)
        )

    def set_recovery(
        self,
        intercept: Sequence[str] = (),
        idempotent: Sequence[str] = (),
        *,
        idempotency_key: str | None = None,
    ) -> None:
        """Name the hosts, beside its secrets', to which any program's requests are sent at most once.

        The `idempotent` ones honour `Idempotency-Key`, so a request whose outcome is unknown is sent again.
        """
        return finish(
            _Sandbox.set_recovery(self._as(_Sandbox), intercept, idempotent, idempotency_key=idempotency_key)
        )

    def sleep(
        self,
        tier: Tier = "memory",
        wake_after: Duration | None = None,
        *,
        wait: bool = True,
        idempotency_key: str | None = None,
    ) -> SandboxInfo:
        """Freeze and save it like `pause()`, until any call or traffic that needs the guest wakes it."""
        return finish(
            _Sandbox.sleep(self._as(_Sandbox), tier, wake_after, wait=wait, idempotency_key=idempotency_key)
        )

    def spawn(
        self,
        command: Argv | None = None,
        name: str | None = None,
        pty: bool = False,
        service: bool = False,
        *,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        stdin: str | bytes | None = None,
        timeout: Duration | None = None,
        rows: int | None = None,
        cols: int | None = None,
        restart: Restart | None = None,
        idempotency_key: str | None = None,
    ) -> Process:
        """Start a command and return at once. Without `stdin`, its input stays open for `write()`.

        A `service` starts again when the sandbox boots, and when it exits unless `restart` says otherwise.
        """
        return finish(
            _Sandbox.spawn(
                self._as(_Sandbox),
                command,
                name,
                pty,
                service,
                cwd=cwd,
                env=env,
                user=user,
                stdin=stdin,
                timeout=timeout,
                rows=rows,
                cols=cols,
                restart=restart,
                idempotency_key=idempotency_key,
            )
        )._as(Process)

    def start(self, *, idempotency_key: str | None = None) -> SandboxInfo:
        """Boot a stopped or failed sandbox afresh, with its files and its services.

        A failed one gets the newest files that were saved, and `warning` says how far back they go.
        """
        return finish(_Sandbox.start(self._as(_Sandbox), idempotency_key=idempotency_key))

    def stop(self, *, idempotency_key: str | None = None) -> SandboxInfo:
        """End its processes and keep its files."""
        return finish(_Sandbox.stop(self._as(_Sandbox), idempotency_key=idempotency_key))

    def terminate(self, *, idempotency_key: str | None = None) -> SandboxInfo:
        """End it for good. Its named checkpoints and its events stay."""
        return finish(_Sandbox.terminate(self._as(_Sandbox), idempotency_key=idempotency_key))

    def timeline(self, since: Moment = None, until: Moment = None) -> builtins.list[Interval]:
        """List the last 1,000 intervals that it spent in one state, oldest first."""
        return finish(_Sandbox.timeline(self._as(_Sandbox), since, until))

    def update(
        self,
        *,
        name: str | Unset | None = UNSET,
        labels: Mapping[str, str] | Unset = UNSET,
        idle_timeout: Duration | Unset | None = UNSET,
        freeze_waiting: bool | Unset | None = UNSET,
        ttl: Duration | Unset | None = UNSET,
        memory_mb: int | Unset = UNSET,
        cpus: float | Unset = UNSET,
        disk_mb: int | Unset = UNSET,
        env: Mapping[str, str] | Unset = UNSET,
        secrets: Sequence[str | BaseSecret] | Unset = UNSET,
        volumes: Mapping[str, str | BaseVolume] | Unset = UNSET,
        mounts: HostPaths | Unset = UNSET,
        recover: bool | Unset = UNSET,
        idempotency_key: str | None = None,
    ) -> SandboxInfo:
        """Change the settings that are given. None clears a name or a time; a list or map is replaced.

        The answer has those that are in effect in `applied`, and those that wait for a start in `pending`.
        """
        return finish(
            _Sandbox.update(
                self._as(_Sandbox),
                name=name,
                labels=labels,
                idle_timeout=idle_timeout,
                freeze_waiting=freeze_waiting,
                ttl=ttl,
                memory_mb=memory_mb,
                cpus=cpus,
                disk_mb=disk_mb,
                env=env,
                secrets=secrets,
                volumes=volumes,
                mounts=mounts,
                recover=recover,
                idempotency_key=idempotency_key,
            )
        )

    def usage(self, since: Moment = None, until: Moment = None) -> Usage:
        """Return its metered time, storage and cost, between two moments if they are given."""
        return finish(_Sandbox.usage(self._as(_Sandbox), since, until))


class _Secret(AsyncSecret):
    _blocking = True


class Secret(BlockingSecret):
    """A credential that the daemon adds to a sandbox's requests."""

    _blocking = True

    @classmethod
    def get(cls, name: str) -> Self:
        """Describe a secret. Nothing gives its value back."""
        return finish(_Secret.get(name))._as(cls)

    @classmethod
    def list(cls) -> builtins.list[Secret]:
        """List the secrets, without their values."""
        return [each._as(cls) for each in finish(_Secret.list())]

    @classmethod
    def set(
        cls,
        name: str,
        value: str | bytes,
        hosts: Sequence[str] | None = None,
        header: str = "Authorization",
        basic_user: str | None = None,
        env: str | None = None,
        *,
        idempotency_key: str | None = None,
    ) -> Self:
        """Store a value that the daemon puts into `header` of each request to `hosts`.

        Sandboxes that name the secret find a placeholder in the variable `env`. With `basic_user` the
        value is the password of Basic auth. Without `hosts`, an existing secret gets a new value.
        """
        return finish(
            _Secret.set(name, value, hosts, header, basic_user, env, idempotency_key=idempotency_key)
        )._as(cls)


class _Volume(AsyncVolume):
    _blocking = True


class Volume(BaseVolume):
    """A named folder that outlives sandboxes.

    Mount one with `create(volumes={"/data": "name"})`, or read-only with `"name:ro"`."""

    _blocking = True

    @classmethod
    def create(
        cls,
        name: str,
        *,
        size_mb: int | Unset = UNSET,
        if_exists: IfExists = "error",
        idempotency_key: str | None = None,
    ) -> Self:
        """Create an empty volume, by default of 10,240 MiB.

        With `if_exists="get"`, one that already has the name is returned as it is.
        """
        return finish(
            _Volume.create(name, size_mb=size_mb, if_exists=if_exists, idempotency_key=idempotency_key)
        )._as(cls)

    def delete(self, *, idempotency_key: str | None = None) -> None:
        """Remove it and its files for good. No sandbox but a terminated one may have it."""
        return finish(_Volume.delete(self._as(_Volume), idempotency_key=idempotency_key))

    @classmethod
    def get(cls, name: str) -> Self:
        """Find a volume by name."""
        return finish(_Volume.get(name))._as(cls)

    @classmethod
    def list(cls) -> builtins.list[Volume]:
        """List the volumes."""
        return [each._as(cls) for each in finish(_Volume.list())]

    def update(self, *, size_mb: int, idempotency_key: str | None = None) -> None:
        """Change its size, also while it is mounted."""
        return finish(_Volume.update(self._as(_Volume), size_mb=size_mb, idempotency_key=idempotency_key))

    def used_bytes(self) -> int:
        """Fetch how many bytes of its size are taken now."""
        return finish(_Volume.used_bytes(self._as(_Volume)))
