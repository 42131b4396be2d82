"""A sandbox client for the OpenAI Agents SDK, and Torpor's approvals for its tool calls.

The SDK's runner shuts its session down and deletes it whenever it returns, also when it has only stopped for
an approval. So neither step ends the sandbox: it sleeps, and a `ttl` ends it if no run comes back.
"""

from __future__ import annotations

import asyncio
import codecs
import contextlib
import hashlib
import io
import json
import shlex
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, Unpack, cast
from urllib.parse import urlsplit

from agents import RunState, ToolApprovalItem
from agents.sandbox import ExecResult, ExposedPortEndpoint, Manifest, User, errors, resolve_snapshot
from agents.sandbox.session import (
    BaseSandboxClient,
    BaseSandboxSession,
    Dependencies,
    Instrumentation,
    SandboxSession,
    SandboxSessionState,
    pty_types,
)
from agents.sandbox.session.tar_workspace import workspace_tar_exclude_args
from agents.sandbox.snapshot import SnapshotBase, SnapshotSpec
from pydantic import BaseModel

from torpor import (
    AsyncApproval,
    AsyncSandbox,
    Chunk,
    ConflictError,
    InvalidError,
    NotFoundError,
    TorporError,
)
from torpor.sdk.sandbox import CreateOptions
from torpor.sdk.values import Duration, seconds

_KEPT_OUTPUT = 1 << 20  # bytes, of one look at a running command
_NEEDS_ROOT = ("chgrp", "groupadd", "useradd", "usermod")  # what the SDK runs to apply a manifest
_USER_EXISTS = 9  # useradd's exit code
# The errors that a model's own command can cause. It gets each as an exit code, and the run goes on.
_BAD_COMMANDS = {
    "command_not_found": 127,
    "command_not_executable": 126,
    "command_too_large": 126,
    "invalid_argument": 126,
}
_UNSHOWABLE = ("action_too_large", "body_too_large", "invalid_action")
_TAKEN = "openai-agents.taken"  # a label: when the newest yes that a run has been given was decided


class TorporSandboxSessionState(SandboxSessionState):
    """What a saved run holds of its sandbox."""

    type: Literal["torpor"] = "torpor"
    sandbox_id: str
    """The sandbox's id."""
    commands: dict[int, tuple[str, int]] = {}
    """For each session id that the model holds, its process's id and how much of the output it has read."""


class TorporSandboxSession(BaseSandboxSession):
    """The SDK's view of one sandbox. `TorporSandboxClient` makes it."""

    state: TorporSandboxSessionState

    def __init__(
        self, state: TorporSandboxSessionState, sandbox: AsyncSandbox, keep_for: float | None
    ) -> None:
        self.state, self._sandbox, self._keep_for = state, sandbox, keep_for
        self._env: dict[str, str] = {}
        self._started = False
        self._set_start_state_preserved(not sandbox.created)

    async def running(self) -> bool:
        """Say whether it needs no `start()`. A sleeping sandbox wakes, and a pause is its owner's to end."""
        return self._started and (await self._sandbox.info()).state in ("running", "sleeping", "paused")

    async def _ensure_backend_started(self) -> None:
        self._env = await self.state.manifest.environment.resolve()
        info = await self._sandbox.update(ttl=None)
        await (self._sandbox.start() if info.state in ("stopped", "failed") else self._sandbox.resume())
        await self._sandbox.files.mkdir(root := self.state.manifest.root)
        if Path(".") not in self._mount_relpaths_within_workspace():  # a mount below it makes it root's
            await self._sandbox.exec('[ -w . ] || sudo chown "$(id -u):$(id -g)" .', cwd=root, check=True)

    async def _after_start(self) -> None:
        self._started = True
        self._set_start_state_preserved(True)

    async def _can_skip_snapshot_restore_on_resume(self, *, is_running: bool) -> bool:
        """Never put a snapshot over a sandbox that is still there, whose processes may have written since."""
        return True

    def _should_compute_snapshot_fingerprint_on_persist(self) -> bool:
        return False

    async def _before_stop(self) -> None:
        """Leave the model's commands running, which the base class would end."""

    _before_shutdown = _before_stop

    async def _shutdown_backend(self) -> None:
        self._started = False
        if (state := (await self._sandbox.info()).state) == "terminated":
            return
        if self._keep_for == 0 or (self._sandbox.created and not self.state.workspace_root_ready):
            await self._sandbox.terminate()
            return
        if not await AsyncApproval.list(sandbox=self._sandbox):
            await self._sandbox.update(ttl=self._keep_for)
        if state == "running":
            await self._sandbox.sleep()

    def _launch(self, command: list[str]) -> dict[str, Any]:
        """Give Torpor's arguments for a command, to which the SDK has added a `sudo` if it has a user."""
        user = "root" if command[0] in _NEEDS_ROOT else None
        if command[:2] == ["sudo", "-u"] and command[3:4] == ["--"]:
            user, command = command[2], command[4:]
        return {"command": command, "user": user, "cwd": self.state.manifest.root, "env": self._env}

    async def _exec_internal(self, *command: str | Path, timeout: float | None = None) -> ExecResult:
        try:
            result = await self._sandbox.exec(**self._launch(list(map(str, command))), timeout=timeout)
        except TorporError as error:
            if error.code not in _BAD_COMMANDS:
                raise
            return ExecResult(stdout=b"", stderr=error.message.encode(), exit_code=_BAD_COMMANDS[error.code])
        if result.timed_out:
            raise errors.ExecTimeoutError(command=command, timeout_s=timeout)
        exit_code = 0 if (command[0], result.exit_code) == ("useradd", _USER_EXISTS) else result.exit_code
        return ExecResult(stdout=result.stdout_bytes, stderr=result.stderr_bytes, exit_code=exit_code)

    def supports_pty(self) -> bool:
        return True

    async def pty_exec_start(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: str | User | None = None,
        tty: bool = False,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> pty_types.PtyExecUpdate:
        """Start a command, and give what it writes until it ends or `yield_time_s` has passed."""
        launch = self._launch(self._prepare_exec_command(*command, shell=shell, user=user))
        try:
            process = await self._sandbox.spawn(
                **launch, pty=tty, stdin=None if tty else b"", timeout=timeout
            )
        except TorporError as error:
            if error.code not in _BAD_COMMANDS:
                raise
            return pty_types.PtyExecUpdate(None, error.message.encode(), _BAD_COMMANDS[error.code], None)
        session_id = pty_types.allocate_pty_process_id(set(self.state.commands))
        self.state.commands[session_id] = process.id, 0
        wait_ms = pty_types.clamp_pty_yield_time_ms(
            int(1000 * (10 if yield_time_s is None else yield_time_s))
        )
        return await self._follow(session_id, "", wait_ms, max_output_tokens)

    async def pty_write_stdin(
        self,
        *,
        session_id: int,
        chars: str,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> pty_types.PtyExecUpdate:
        """Type into a command that this run or an earlier one has started, and give its further output."""
        wait_ms = pty_types.resolve_pty_write_yield_time_ms(
            yield_time_ms=int(1000 * (yield_time_s or 0)), input_empty=not chars
        )
        return await self._follow(session_id, chars, wait_ms, max_output_tokens)

    async def _follow(
        self, session_id: int, typed: str, wait_ms: int, max_tokens: int | None
    ) -> pty_types.PtyExecUpdate:
        process_id, start = self._resolve_pty_session_entry(
            pty_processes=self.state.commands, session_id=session_id
        )
        try:
            process = await self._sandbox.process(process_id)
        except NotFoundError as error:
            del self.state.commands[session_id]
            raise errors.PtySessionNotFoundError(session_id=session_id, cause=error) from error
        if typed and not process.last_info.pty:
            raise RuntimeError("stdin is not available for this process")  # the SDK matches these words
        try:
            if typed:
                await process.write(typed)
        except TorporError as error:
            if error.code != "process_finished":
                raise
        kept, end = bytearray(), start
        with contextlib.suppress(TimeoutError):
            async with (
                asyncio.timeout(wait_ms / 1000) as wait,
                contextlib.aclosing(process.output(start)) as out,
            ):
                async for chunk in out:
                    kept += chunk.data
                    del kept[:-_KEPT_OUTPUT]
                    end = chunk.offset + len(chunk.data)
        exit_code = None if wait.expired() else (await process.info()).exit_code
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        text = decoder.decode(kept, final=exit_code is not None)
        if dropped := end - start - len(kept):
            text = f"[{dropped} bytes of output are left out]\n{text}"
        if exit_code is None:
            self.state.commands[session_id] = process_id, end - len(decoder.getstate()[0])  # half a character
        else:
            self.state.commands.pop(session_id, None)
        text, tokens = pty_types.truncate_text_by_tokens(text, max_tokens)
        return pty_types.PtyExecUpdate(
            session_id if exit_code is None else None, text.encode(), exit_code, tokens
        )

    async def pty_terminate_all(self) -> None:
        """Kill the commands that the model has left running."""
        while self.state.commands:
            _, (process_id, _) = self.state.commands.popitem()
            with contextlib.suppress(NotFoundError, ConflictError):
                await (await self._sandbox.process(process_id)).kill()

    async def _validate_path_access(self, path: Path | str, *, for_write: bool = False) -> Path:
        return await self._validate_remote_path_access(path, for_write=for_write)

    async def read(self, path: Path, *, user: str | User | None = None) -> io.IOBase:
        """Read a file of the workspace, if `user` or else the sandbox's own user may."""
        target = await self._check_read_with_exec(path, user=user)
        try:
            return io.BytesIO(await self._sandbox.files.read(target.as_posix()))
        except TorporError as error:
            raise errors.WorkspaceArchiveReadError(
                path=path, cause=error, retryable=error.retryable
            ) from error

    async def write(self, path: Path, data: io.IOBase, *, user: str | User | None = None) -> None:
        """Write a file of the workspace atomically, if `user` or else the sandbox's own user may."""
        target = await self._check_write_with_exec(path, user=user)
        owner = user.name if isinstance(user, User) else user
        try:
            await self._sandbox.files.write(target.as_posix(), data, user=owner)
        except TorporError as error:
            raise errors.WorkspaceArchiveWriteError(path=path, cause=error, message=str(error)) from error

    def _mount_relpaths_within_workspace(self) -> set[Path]:
        """List the volumes and mounts, so that the SDK neither archives, clears nor overwrites them."""
        root, info = Path(self.state.manifest.root), self._sandbox.last_info
        paths = [Path(each) for each in (*info.volumes, *info.mounts)]
        if any(map(root.is_relative_to, paths)):
            return {Path(".")}
        return {each.relative_to(root) for each in paths if each.is_relative_to(root)}

    def _tar(self, action: str) -> str:
        excluded = " ".join(workspace_tar_exclude_args(self))
        return f"tar {excluded} -C {shlex.quote(self.state.manifest.root)} {action}"

    async def persist_workspace(self) -> io.IOBase:
        """Make a tar archive of the workspace, while its processes go on."""
        await self._sandbox.info()  # its volumes and mounts may have changed
        archive, complaints = tempfile.TemporaryFile(), b""  # noqa: SIM115
        async for item in self._sandbox.exec_stream(self._tar("-cf - ."), user="root"):
            if not isinstance(item, Chunk):
                exit_code = item.exit_code
            elif item.stream == "stdout":
                archive.write(item.data)
            else:
                complaints = (complaints + item.data)[-2000:]
        if exit_code not in (0, 1):  # 1 says that a file changed while it was read
            archive.close()
            context = {"exit_code": exit_code, "stderr": complaints.decode(errors="replace")}
            raise errors.WorkspaceArchiveReadError(path=self._workspace_root_path(), context=context)
        archive.seek(0)
        return cast(io.IOBase, archive)

    async def hydrate_workspace(self, data: io.IOBase) -> None:
        """Unpack a tar archive into the workspace."""
        if Path(".") not in self._mount_relpaths_within_workspace():
            await self._sandbox.exec(self._tar("-xf -"), user="root", stdin=data.read(), check=True)

    async def _resolve_exposed_port(self, port: int) -> ExposedPortEndpoint:
        listener = await self._sandbox.listener(port)
        url = urlsplit(listener.url)
        tls, token = url.scheme == "https", f"torpor_token={listener.token}"
        return ExposedPortEndpoint(str(url.hostname), url.port or (443 if tls else 80), tls, token)


class TorporSandboxClient(BaseSandboxClient[None]):
    """Gives the SDK's runs Torpor sandboxes, and puts the calls that need approval to a person.

    `options` are those of `Sandbox.create`. After a run its sandbox sleeps, and is terminated `keep_for`
    later unless an approval waits or the run is resumed. None keeps it for good. `expires_in` bounds the
    time for each decision, and `exposed_ports` are those that a session may resolve.
    """

    backend_id = "torpor"
    supports_default_options = True

    def __init__(
        self,
        *,
        keep_for: Duration | None = "1d",
        expires_in: Duration | None = None,
        exposed_ports: tuple[int, ...] = (),
        instrumentation: Instrumentation | None = None,
        dependencies: Dependencies | None = None,
        **options: Unpack[CreateOptions],
    ) -> None:
        if refused := sorted(options.keys() & {"ttl", "if_exists", "idempotency_key"}):
            raise InvalidError(f"leave out {refused[0]}: each run has a new sandbox, which keep_for ends")
        self._keep_for, self._expires_in = seconds(keep_for), seconds(expires_in)
        self._exposed_ports, self._options = exposed_ports, options
        self._instrumentation, self._dependencies = instrumentation, dependencies

    async def create(
        self,
        *,
        snapshot: SnapshotSpec | SnapshotBase | None = None,
        manifest: Manifest | None = None,
        options: None = None,
    ) -> SandboxSession:
        """Create a sandbox, and a session for it."""
        if options is not None:
            raise InvalidError("give the sandbox's options to TorporSandboxClient(), and not to the run")
        manifest = self._validate_manifest_for_create(manifest or Manifest())
        if manifest.mount_targets() or any(each.host_path for each in manifest.extra_path_grants):
            raise InvalidError("a manifest cannot mount; give volumes or mounts to TorporSandboxClient()")
        session_id = uuid.uuid4()
        state = TorporSandboxSessionState(
            sandbox_id="",
            session_id=session_id,
            snapshot=resolve_snapshot(snapshot, str(session_id)),
            manifest=manifest,
            exposed_ports=self._exposed_ports,
        )
        return self._session(state, await AsyncSandbox.create(**self._options))

    async def resume(self, state: SandboxSessionState) -> SandboxSession:
        """Go back to a session's sandbox and its processes, or make it anew from its snapshot."""
        if not isinstance(state, TorporSandboxSessionState):
            raise InvalidError(f"the session is one of {state.type}, and not of Torpor")
        state.assert_path_grants_rebound()
        with contextlib.suppress(NotFoundError):
            if (sandbox := await AsyncSandbox.get(state.sandbox_id)).last_info.state != "terminated":
                return self._session(state, sandbox)
        async with contextlib.aclosing(self._resolve_dependencies() or Dependencies()) as dependencies:
            if not await state.snapshot.restorable(dependencies=dependencies):
                message = "it is gone, and there is no snapshot of its workspace; begin a new run"
                raise NotFoundError(message, code="sandbox_not_found", sandbox_id=state.sandbox_id)
        state = state.model_copy(update={"workspace_root_ready": False, "commands": {}})
        return self._session(state, await AsyncSandbox.create(**self._options))

    def _session(self, state: TorporSandboxSessionState, sandbox: AsyncSandbox) -> SandboxSession:
        state.sandbox_id = sandbox.id
        inner = TorporSandboxSession(state, sandbox, self._keep_for)
        return self._wrap_session(inner, instrumentation=self._instrumentation)

    async def delete(self, session: SandboxSession) -> SandboxSession:
        """Let go of a session's sandbox, which sleeps until `keep_for` has passed."""
        await session._inner.shutdown()
        return session

    def deserialize_session_state(self, payload: dict[str, object]) -> SandboxSessionState:
        """Read what `serialize_session_state` has written."""
        return self._deserialize_session_state_payload(payload, TorporSandboxSessionState)

    async def sandboxes(self, run: RunState[Any, Any]) -> dict[str, AsyncSandbox]:
        """Find a run's sandboxes, by the names of their agents. This wakes none."""
        return {name: await AsyncSandbox.get(found) for name, found in _sandbox_ids(run)}

    async def ask(
        self, run: RunState[Any, Any], *, session: SandboxSession | None = None
    ) -> list[AsyncApproval]:
        """Give the approval of each call that a run has stopped for, and open those that are missing.

        Pass `session` if the run was given one, since its state then names no sandbox.
        """
        return [approval for _, approval in await self._approvals(run, session)]

    async def wait(
        self,
        run: RunState[Any, Any],
        *,
        session: SandboxSession | None = None,
        timeout: Duration | None = None,
    ) -> list[AsyncApproval]:
        """Ask as `ask` does, wait for every decision, and enter them in `run`, which can then go on.

        A yes is given out once. If the same call comes again, it is a new question. After `timeout` this
        raises `WaitTimeoutError`, and the questions stay open.
        """
        asked, clock = await self._approvals(run, session), asyncio.get_running_loop().time
        deadline = None if timeout is None else clock() + seconds(timeout)
        for _, approval in asked:
            await approval.wait(None if deadline is None else max(0, deadline - clock()))
        for call, approval in asked:
            if approval.status != "approved":
                why = approval.comment or approval.reason
                message = f"The call did not run: its approval is {approval.status}."
                run.reject(call, rejection_message=f"{message} {why}" if why else message)
            elif await _take(approval):
                run.approve(call)
            else:
                run.reject(call, rejection_message="The call did not run: its sandbox was terminated.")
        for sandbox in (await self.sandboxes(run)).values():  # the run may never come back to some
            if asked and sandbox.last_info.state != "terminated":
                await sandbox.update(ttl=self._keep_for)
        return [approval for _, approval in asked]

    async def _approvals(
        self, run: RunState[Any, Any], session: SandboxSession | None
    ) -> list[tuple[ToolApprovalItem, AsyncApproval]]:
        if not (calls := run.get_interruptions()):
            return []
        ids = list(_sandbox_ids(run))
        if session is not None and isinstance(session.state, TorporSandboxSessionState):
            ids.insert(0, ("", session.state.sandbox_id))
        if not ids:
            raise InvalidError("the run's state names no Torpor sandbox; if you gave it a session, pass that")
        sandboxes = {found: await AsyncSandbox.get(found) for _, found in ids}
        for sandbox in sandboxes.values():
            if sandbox.last_info.expires_at is not None and sandbox.last_info.state != "terminated":
                await sandbox.update(ttl=None)
        asked = []
        for call in calls:
            sandbox = sandboxes[dict(ids).get(call.agent.name, ids[0][1])]
            try:
                asked.append((call, await _ask(sandbox, call, self._expires_in)))
            except TorporError as error:
                if error.code not in _UNSHOWABLE:
                    raise
                message = "The call did not run: a reviewer can be shown only valid text of up to 64 KiB."
                run.reject(call, rejection_message=message)
        return asked


def _sandbox_ids(run: RunState[Any, Any]) -> Iterator[tuple[str, str]]:
    """Yield the name and the sandbox of each of a run's agents, those that serve as tools included."""
    states = [run.to_json(context_serializer=lambda _: {})]
    for state in states:
        if (saved := state.get("sandbox")) and saved["backend_id"] == TorporSandboxClient.backend_id:
            for each in saved["sessions_by_agent"].values():
                yield each["agent_name"], each["session_state"]["sandbox_id"]
        functions = (state.get("last_processed_response") or {}).get("functions", ())
        states += (each["agent_run_state"] for each in functions if "agent_run_state" in each)


async def _ask(sandbox: AsyncSandbox, call: ToolApprovalItem, expires_in: float | None) -> AsyncApproval:
    """Find the approval that shows exactly this call, or open one if there is none or its yes is used up."""
    raw = call.raw_item
    fields = raw.model_dump(exclude_none=True) if isinstance(raw, BaseModel) else raw
    shown = {k: v for k, v in fields.items() if v is not None and k not in ("id", "status", "provider_data")}
    action = {"agent": call.agent.name, **shown, "call_id": call.call_id}
    found = await AsyncApproval.list(None, sandbox)
    same = [each for each in found if each.kind == "outside" and each.action == action]  # never the guest's
    if same and not (same[-1].status == "approved" and (same[-1].decided_at or 0) <= _taken(sandbox)):
        return same[-1]
    arguments = call.arguments or ""
    fits = 0 < len(arguments) <= 1000 and arguments.isprintable()
    question = f"May {call.agent.name} call {call.qualified_name}{f' with {arguments}' if fits else ''}?"
    if same:
        question += f" It may already have run, under approval {same[-1].id}."
    key = hashlib.sha256(json.dumps([sandbox.id, action, len(same)], sort_keys=True).encode()).hexdigest()
    return await sandbox.ask(question, action, expires_in=expires_in, idempotency_key=key)


def _taken(sandbox: AsyncSandbox) -> float:
    return float(sandbox.last_info.labels.get(_TAKEN, "0").split()[0])


async def _take(approval: AsyncApproval) -> bool:
    """Record that a yes has been given to a run. Returns False if its sandbox has been terminated.

    Processes that race for it send the same key with different values, so Torpor refuses all but one.
    """
    sandbox = await AsyncSandbox.get(approval.sandbox_id)
    if sandbox.last_info.state == "terminated":
        return False
    mark = {_TAKEN: f"{max(_taken(sandbox), approval.decided_at or 0)} {uuid.uuid4().hex[:12]}"}
    try:
        await sandbox.update(labels=sandbox.last_info.labels | mark, idempotency_key=f"take-{approval.id}")
    except TorporError as error:
        if error.code != "idempotency_key_reused":
            raise
        message = f"approval {approval.id} has gone to another copy of this run; let that one go on"
        raise ConflictError(message, code="approval_decided", sandbox_id=sandbox.id) from None
    return True
