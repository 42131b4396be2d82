"""Pausing, resuming and killing a sandbox, its timeout and its network."""

from __future__ import annotations

from typing import Any

from fastapi import Response

from torpor.core import principal
from torpor.core.lifecycle import calls, ending, resting, stopping
from torpor.core.slots import not_found
from torpor.e2b import network, tokens, views
from torpor.e2b.bodies import Body, Timeout, make_router
from torpor.e2b.state import SharedState
from torpor.errors import ConflictError, InvalidError, NotFoundError
from torpor.features.egress.feature import Egress
from torpor.features.timers import run_timeout
from torpor.records.sandboxes import SandboxRecord, State
from torpor.routes.access import Call, Run

router = make_router()


class Connect(Body):
    timeout: Timeout = 300
    memory: bool = True


class Pause(Body):
    memory: bool = True
    require_healthy_guest: bool = False


class NewTimeout(Body):
    timeout: Timeout


class NewNetwork(network.EgressOptions):
    allow_internet_access: bool | None = None


async def _after_migration(call: Call, reference: str) -> SandboxRecord:
    """Find a sandbox, and finish any migration first, during which it would look paused."""
    record = await views.existing(call, reference)
    return await resting.wake(call.host, record.id, "move") if record.migrating else record


async def _resume(call: Call, record: SandboxRecord, options: Connect) -> SandboxRecord:
    host, timer = call.host, run_timeout.timeout_of(record)
    # The SDKs always send a timeout, and an agent may not shorten an admin's.
    keeps_longer = principal.agent() and record.agent_id is None
    if (
        timer is not None
        and timer.seconds != options.timeout
        and not (keeps_longer and timer.seconds > options.timeout)
    ):
        await run_timeout.renew(host, record.id, options.timeout, extend_only=True)
    if not options.memory:
        record = await stopping.stop(host, record.id)
    return await (stopping.start if record.state is State.STOPPED else resting.resume)(host, record.id)


@router.post("/sandboxes/{sandbox}/connect")
@router.post("/v2/sandboxes/{sandbox}/connect")
async def connect(
    call: Run, e2b_state: SharedState, response: Response, sandbox: str, body: Connect | None = None
) -> dict[str, Any]:
    """Resume a sandbox if needed, extend its timeout and give its tokens.

    One with no timeout is given none.
    """
    record, options = await _after_migration(call, sandbox), body or Connect()
    await tokens.ensure_holder(call.host, e2b_state, record, call.who)
    if (end := run_timeout.end_of(record)) and end < call.host.clock.now() + options.timeout:
        record = await run_timeout.renew(call.host, record.id, options.timeout, extend_only=True)
    if record.state is not State.RUNNING:  # as it may have just become
        record, response.status_code = await _resume(call, record, options), 201
    return views.with_tokens(call.host, record, call.who)


@router.post("/sandboxes/{sandbox}/pause", status_code=204)
async def pause(call: Run, sandbox: str, body: Pause | None = None) -> None:
    record, options = await _after_migration(call, sandbox), body or Pause()
    sleeps = views.resumes_itself(record)

    async def work(_: object) -> SandboxRecord:
        if record.state is not State.RUNNING and (sleeps or record.state is not State.SLEEPING):
            raise ConflictError("it is already paused", code="sandbox_paused", sandbox_id=record.id)
        try:
            if options.require_healthy_guest:
                await (await calls.channel(call.host, record.id)).call("ping")
            if not options.memory:
                return await stopping.stop(call.host, record.id)
            return await (
                resting.sleep(call.host, record.id) if sleeps else resting.pause(call.host, record.id)
            )
        except ConflictError as error:
            if error.code.startswith("sandbox_"):
                raise
            # The SDKs read any conflict as "already paused".
            raise InvalidError(error.message, code=error.code, sandbox_id=record.id) from error

    await call.once(SandboxRecord, work)


@router.delete("/sandboxes/{sandbox}", status_code=204)
async def kill(call: Run, sandbox: str) -> None:
    async def work(_: object) -> SandboxRecord:
        if (record := await call.sandbox(sandbox)).state is State.TERMINATED:
            raise not_found(sandbox)
        return await ending.terminate(call.host, record.id)

    await call.once(SandboxRecord, work)


@router.post("/sandboxes/{sandbox}/timeout", status_code=204)
async def set_timeout(call: Run, sandbox: str, body: NewTimeout) -> None:
    record = await _after_migration(call, sandbox)
    if record.state is not State.RUNNING:
        message = "it is paused, and has no timeout; connect to it with the timeout that it should have"
        raise NotFoundError(message, code="sandbox_paused", sandbox_id=record.id)
    await call.once(SandboxRecord, lambda _: run_timeout.renew(call.host, record.id, body.timeout))


@router.put("/sandboxes/{sandbox}/network", status_code=204)
async def set_network(call: Run, sandbox: str, body: NewNetwork) -> None:
    record = await views.existing(call, sandbox)
    plan = await network.plan(call, body, body.allow_internet_access)
    egress = call.host.use(Egress)
    await call.once(
        SandboxRecord, lambda r: egress.set_rules(record.id, plan.egress, receipt=r, amend=plan.applied_to)
    )
