"""The steps of `create_service` that follow the create."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from torpor.errors import ConflictError, InvalidError, TorporError, UnavailableError
from torpor.sdk.lifecycle import LifecycleCalls
from torpor.sdk.listeners import ListenerCalls
from torpor.sdk.processes import AsyncProcess, ProcessCalls

_NAME = "service"
_FAILED_STARTS = 3


class ServiceCalls(LifecycleCalls, ListenerCalls, ProcessCalls):
    """The groups of a sandbox's calls that starting a service needs."""


def check_ports(ports: Sequence[int]) -> None:
    if not isinstance(ports, list | tuple | range) or not all(
        type(port) is int and 0 < port < 65536 for port in ports
    ):
        message = f"ports is {ports!r:.80}; give a list of numbers from 1 to 65535"
        raise InvalidError(message, code="invalid_port")


async def start_service(
    sandbox: ServiceCalls,
    command: str | Sequence[str],
    ports: Sequence[int],
    options: Mapping[str, Any],
    *,
    cwd: str | None,
    user: str | None,
    timeout: float,
    keyed: bool,
) -> None:
    """Start the service and open its ports. A failure undoes what this call made, and nothing else."""
    # With the caller's own key, this may repeat a call that succeeded long ago.
    repeated = keyed and any(each.name == _NAME for each in await sandbox.processes())
    undo: list[Callable[[], Awaitable[object]]] = []
    try:
        try:
            process = await sandbox.spawn(command, _NAME, service=True, cwd=cwd, user=user)
            undo.append(process.kill)
        except ConflictError as error:
            if error.code != "process_name_taken":
                raise
            process = await sandbox.process(_NAME)
        await _wait_for_ports(sandbox, process, ports, timeout, is_new=bool(undo))
        open_before = {each.port for each in await sandbox.listeners()}
        # Those that were open come last, since a change of their options is not undone.
        for port in sorted(ports, key=open_before.__contains__):
            listener = await sandbox.listener(port, **options)
            if port not in open_before:
                undo.append(listener.close)
    except TorporError:
        if sandbox.created and not repeated:
            undo = [sandbox.terminate]
        for step in reversed(undo):
            with contextlib.suppress(TorporError):
                await step()
        raise


async def _wait_for_ports(
    sandbox: ServiceCalls, process: AsyncProcess, ports: Sequence[int], timeout: float, *, is_new: bool
) -> None:
    deadline = time.monotonic() + timeout
    for port in ports:
        while not (await sandbox._client.json("GET", f"{sandbox._path}/ports/{port}"))["listening"]:
            info = await process.info()
            gave_up = info.state == "exited" or (is_new and info.restarts >= _FAILED_STARTS)
            if gave_up or time.monotonic() > deadline:
                how = "keeps ending" if info.restarts or gave_up else f"has run for {timeout:g} s"
                raise UnavailableError(
                    f"the service {how} and does not listen on port {port}: {await recent_output(process)}",
                    code="service_not_ready",
                    retryable=False,
                    sandbox_id=sandbox.id,
                )
            await sandbox._client.sleep(0.05)


async def recent_output(process: AsyncProcess) -> str:
    chunks = [chunk.data async for chunk in process.output(-2000, follow=False)]
    return b"".join(chunks).decode(errors="replace").strip() or "it printed nothing"
