"""The steps of `create_service` that follow the create."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torpor.errors import ConflictError, InvalidError, TorporError, UnavailableError
from torpor.sdk.lifecycle import Lifecycle
from torpor.sdk.listeners import Listener, Listening
from torpor.sdk.processes import Commands, Process

_NAME = "service"
_FAILED_STARTS = 3


def check_ports(ports: Sequence[int]) -> None:
    if not isinstance(ports, list | tuple | range) or not all(
        type(port) is int and 0 < port < 65536 for port in ports
    ):
        message = f"ports is {ports!r:.80}; give a list of numbers from 1 to 65535"
        raise InvalidError(message, code="invalid_port")


async def start_service(
    sandbox: Any,
    command: str | Sequence[str],
    ports: Sequence[int],
    options: Mapping[str, Any],
    *,
    cwd: str | None,
    user: str | None,
    patience: float,
    keyed: bool,
) -> None:
    """Make the sandbox serve. A failure undoes what this call made, and leaves all that it found."""
    # With the caller's own key, this may repeat a call that succeeded long ago.
    repeated = keyed and any(each.name == _NAME for each in await Commands.processes(sandbox))
    undo: list[Callable[[], Awaitable[object]]] = []
    try:
        try:
            process = await Commands.spawn(sandbox, command, _NAME, service=True, cwd=cwd, user=user)
            undo.append(partial(Process.kill, process))
        except ConflictError as error:
            if error.code != "process_name_taken":
                raise
            process = await Commands.process(sandbox, _NAME)
        await _wait_for_ports(sandbox, process, ports, patience, is_new=bool(undo))
        open_before = {each.port for each in await Listening.listeners(sandbox)}
        # Those that were open come last, since a change of their options is not undone.
        for port in sorted(ports, key=open_before.__contains__):
            listener = await Listening.listener(sandbox, port, **options)
            if port not in open_before:
                undo.append(partial(Listener.close, listener))
    except TorporError:
        if sandbox.created and not repeated:
            undo = [partial(Lifecycle.terminate, sandbox)]
        for step in reversed(undo):
            with contextlib.suppress(TorporError):
                await step()
        raise


async def _wait_for_ports(
    sandbox: Any, process: Process[Any], ports: Sequence[int], patience: float, *, is_new: bool
) -> None:
    deadline = time.monotonic() + patience
    for port in ports:
        while not (await sandbox._client.json("GET", f"{sandbox._path}/ports/{port}"))["listening"]:
            info = await Process.info(process)
            gave_up = info.state == "exited" or (is_new and info.restarts >= _FAILED_STARTS)
            if gave_up or time.monotonic() > deadline:
                how = "keeps ending" if info.restarts or gave_up else f"has run for {patience:g} s"
                raise UnavailableError(
                    f"the service {how} and does not listen on port {port}: {await _last_words(process)}",
                    code="service_not_ready",
                    retryable=False,
                    sandbox_id=sandbox.id,
                )
            await sandbox._client.sleep(0.05)


async def _last_words(process: Process[Any]) -> str:
    chunks = [chunk.data async for chunk in Process.output(process, -2000, follow=False)]
    return b"".join(chunks).decode(errors="replace").strip() or "it printed nothing"
