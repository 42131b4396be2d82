"""Making one call while something is killed."""

import contextlib
import json
import os
import select
import time

from support.homes import kill

from soak import expect, require
from soak.model import PATIENCE
from torpor import TorporError

_STARTING = ["guest-restored", "guest-kept", "guest-recorded"]
_SAVING = ["checkpoint-written", "chunks-written", "checkpoint-sealed"]
_ARCHIVING = ["archive-begun", "archive-saved", "archive-recorded", "archive-folder-dropped"]
_RESTING = ["guest-frozen", *_SAVING, "rest-recorded", *_ARCHIVING]
_WAKING = [*_STARTING, "wake-recorded", "fetch-arrived", "fetch-recorded", "fetch-published"]
# The gaps that a call may pass. Most are too short for a kill at a random moment to find.
POINTS = {
    "create": _STARTING,
    "pause": _RESTING,
    "sleep": _RESTING,
    "resume": _WAKING,
    "write": ["call-journalled", "completion-journalled", *_WAKING],
    "upload": ["call-journalled", "completion-journalled"],
    "stop": [*_SAVING, "layer-written", "copy-recycled", "copy-begun"],
    "start": _STARTING,
    "checkpoint": _SAVING,
    "fork": [*_SAVING, "fork-checkpointed", *_STARTING],
    "rollback": [*_SAVING, "copy-begun", *_STARTING],
    "promote": _SAVING + _STARTING,
    "terminate": ["terminate-recorded"],
    "ask": ["approval-asked", *_SAVING],
    "decide": ["approval-decided", "approval-delivered"],
    "gc": ["gc-forgotten", "gc-collected"],
}


def gist(answer):
    """The part of an answer that a repeated call must give again."""
    if isinstance(answer, list):
        return [gist(each) for each in answer]
    return [getattr(answer, name, None) for name in ("id", "state", "stdout")]


class Client:
    """A process of its own that makes one call."""

    def __init__(self, call):
        self._pipe, writer = os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                os.write(writer, json.dumps(_attempt(call)).encode())
            finally:
                os._exit(0)
        os.close(writer)

    def is_done(self, within=0):
        return bool(select.select([self._pipe], [], [], within)[0])

    def outcome(self):
        """`answer` or `error`, or neither if it was killed first."""
        done = self.is_done(PATIENCE)
        said = os.read(self._pipe, 1 << 16) if done else b""
        kill(self.pid)
        os.waitpid(self.pid, 0)
        os.close(self._pipe)
        require(done, f"a call was not answered within {PATIENCE} s")
        return json.loads(said or "{}")


def _attempt(call):
    try:
        return {"answer": gist(call())}
    except TorporError as error:
        return {"error": f"{error.code}: {error}", "code": error.code}
    except Exception as error:
        return {"error": repr(error), "code": None}


def during(call, delay, strike):
    """Start the call, and strike after `delay`. Returns its outcome, and whether it was still under way."""
    client = Client(call)
    under_way = not client.is_done(delay)
    strike(client)
    return client.outcome(), under_way


def at_point(call, home, point):
    """Make the call with the daemon set to die at the point. Returns its outcome, and whether it died."""
    pid = home.pid
    home.crash_at(point)
    outcome = Client(call).outcome()
    with contextlib.suppress(FileNotFoundError):
        (home.faults / point).unlink()
        return outcome, False
    deadline = time.monotonic() + PATIENCE
    while home.pid == pid and time.monotonic() < deadline:
        time.sleep(0.01)
    return outcome, True


def repeat(call, outcome):
    """The answer to a call whose first client had this outcome. The call carries its idempotency key."""
    require("error" not in outcome, f"a call failed: {outcome.get('error')}")
    answer = call()
    if "answer" in outcome:
        expect("the answer to a repeated key", gist(answer), outcome["answer"])
    return answer
