"""From a decision to the agent's next line, against a plain resume."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

from torpor import Approval, Sandbox, TorporError
from torpor.bench.measure import Bench, Row, timed

_AGENT = "while read -r _; do torpor ask 'Go on?' --guard /etc/passwd; echo next; done"
_ALLOWANCE_MS = 50


def _pending(sandbox: Sandbox) -> Approval:
    for _ in range(3000):
        if found := Approval.list(sandbox=sandbox):
            return found[0]
        time.sleep(0.02)
    raise TorporError("the agent did not ask within a minute", sandbox_id=sandbox.id)


def _until_line(step: Callable[[], object], lines: Iterator[Any]) -> float:
    return timed(lambda: (step(), next(lines)))


def run(bench: Bench) -> Iterator[Row]:
    for tier in ("memory", "disk"):
        with Sandbox.create() as sandbox:
            agent, resumes, decisions = sandbox.spawn(_AGENT), [], []
            lines = agent.output()
            agent.write("\n")
            _pending(sandbox).approve()
            next(lines)  # from here on the output is being followed, and reading it wakes nothing
            for _ in range(bench.rounds):
                sandbox.sleep(tier=tier)
                bench.wait_for_pool()
                resumes.append(timed(sandbox.resume))
                agent.write("\n")
                approval = _pending(sandbox)
                sandbox.sleep(tier=tier)
                bench.wait_for_pool()
                decisions.append(_until_line(approval.approve, lines))
            lines.close()
        plain = statistics.median(resumes)
        yield Row(
            f"decision to the agent's next line, {tier} tier",
            decisions,
            baseline=plain,
            target=f"a plain resume + {_ALLOWANCE_MS} ms",
            limit=plain + _ALLOWANCE_MS,
        )
