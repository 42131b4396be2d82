"""The table of what each state allows."""

from __future__ import annotations

import enum

from torpor.errors import ConflictError
from torpor.records.sandboxes import SandboxRecord, State


class Move(enum.StrEnum):
    USE = "use"  # any call that needs the guest
    PAUSE = "pause"
    SLEEP = "sleep"
    RESUME = "resume"
    STOP = "stop"
    START = "start"
    CHECKPOINT = "checkpoint"
    FORK = "fork"
    PROMOTE = "promote"
    ROLLBACK = "roll back"
    UPDATE = "update"
    CHANGE = "change"  # an update that its guest's programs can notice
    TERMINATE = "terminate"


_ALIVE = {State.RUNNING, State.SLEEPING, State.PAUSED}
_EXISTING = _ALIVE | {State.STOPPED, State.FAILED}

# A move to the state that a sandbox is already in is allowed, and changes nothing.
ALLOWED: dict[Move, set[State]] = {
    Move.USE: {State.RUNNING, State.SLEEPING},
    Move.PAUSE: _ALIVE,
    Move.SLEEP: {State.RUNNING, State.SLEEPING},
    Move.RESUME: _ALIVE,
    Move.STOP: _ALIVE | {State.STOPPED},
    Move.START: {State.RUNNING, State.STOPPED, State.FAILED},
    Move.CHECKPOINT: _ALIVE | {State.STOPPED},
    Move.FORK: _ALIVE,
    Move.PROMOTE: _ALIVE,
    Move.ROLLBACK: _EXISTING,
    Move.UPDATE: _EXISTING,
    Move.CHANGE: _EXISTING,
    Move.TERMINATE: set(State),
}

_ADVICE = {
    State.RUNNING: "stop it first",
    State.SLEEPING: "resume it instead",
    State.PAUSED: "resume it first",
    State.STOPPED: "start it first",
    State.FAILED: "roll it back to a checkpoint, or start it",
    State.TERMINATED: "create a new one",
}


def refusal(record: SandboxRecord, move: Move) -> ConflictError:
    why = f" ({record.reason})" if record.reason else ""
    return ConflictError(
        f"cannot {move} sandbox {record.id}: its state is {record.state}{why}; {_ADVICE[record.state]}",
        code=f"sandbox_{record.state}",
        sandbox_id=record.id,
    )


def require(record: SandboxRecord, move: Move) -> None:
    if record.state not in ALLOWED[move]:
        raise refusal(record, move)
