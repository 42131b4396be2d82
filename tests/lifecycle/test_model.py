"""Random moves on real sandboxes, beside a model that is written from the manual's table of states."""

import dataclasses

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support.waiting import refused

from torpor import Sandbox
from torpor.core import moves

ALIVE = {"running", "sleeping", "paused"}
# Each move, the states that allow it, and the state that it leads to.
MOVES = {
    "pause": (ALIVE, "paused"),
    "sleep": ({"running", "sleeping"}, "sleeping"),
    "resume": (ALIVE, "running"),
    "stop": (ALIVE | {"stopped"}, "stopped"),
    "start": ({"running", "stopped", "failed"}, "running"),
    "terminate": (ALIVE | {"stopped", "failed", "terminated"}, "terminated"),
}


def test_the_table_is_the_manuals():
    assert {name: moves.ALLOWED[moves.Move(name)] for name in MOVES} == {
        name: each[0] for name, each in MOVES.items()
    }


@dataclasses.dataclass(frozen=True)
class Contents:
    file: int = 0
    memory: int = 0  # kept in /dev/shm, which a stop loses


class Lifecycle(RuleBasedStateMachine):
    home = None

    def __init__(self):
        super().__init__()
        self.sandbox, self.state, self.contents = Sandbox.create(), "running", Contents()
        self.checkpoints, self.writes = [], 0

    def teardown(self):
        self.sandbox.terminate()

    def attempt(self, allowed, call):
        if self.state in allowed:
            return call() or True
        with refused(f"sandbox_{self.state}"):
            call()
        return False

    def read(self, sandbox):
        said = sandbox.exec("cat file || echo 0; cat /dev/shm/memory || echo 0").stdout
        return Contents(*map(int, said.split()))

    @rule(
        name=st.sampled_from(["pause", "sleep"]), tier=st.sampled_from(["memory", "disk"]), wait=st.booleans()
    )
    def rest(self, name, tier, wait):
        if self.attempt(MOVES[name][0], lambda: getattr(self.sandbox, name)(tier=tier, wait=wait)):
            self.state = MOVES[name][1]

    @rule(name=st.sampled_from(["resume", "start", "resume", "start", "stop"]))
    def move(self, name):
        if self.attempt(MOVES[name][0], getattr(self.sandbox, name)):
            self.state = MOVES[name][1]
            self.contents = Contents(self.contents.file) if name == "stop" else self.contents

    @precondition(lambda self: self.writes >= 3)
    @rule()
    def terminate(self):
        self.state = self.sandbox.terminate().state

    @rule()
    def check_and_write(self):
        if found := self.attempt({"running", "sleeping"}, lambda: self.read(self.sandbox)):
            assert found == self.contents
            self.writes += 1
            self.sandbox.exec(f"echo {self.writes} | tee file > /dev/shm/memory", check=True)
            self.state, self.contents = "running", Contents(self.writes, self.writes)

    @rule(memory=st.booleans())
    def checkpoint(self, memory):
        if made := self.attempt(ALIVE | {"stopped"}, lambda: self.sandbox.checkpoint(memory=memory)):
            self.checkpoints.append((made, self.contents if memory else Contents(self.contents.file)))

    @precondition(lambda self: self.checkpoints)
    @rule(which=st.integers(0, 9))
    def rollback(self, which):
        checkpoint, contents = self.checkpoints[which % len(self.checkpoints)]
        if self.attempt(ALIVE | {"stopped", "failed"}, lambda: self.sandbox.rollback(checkpoint)):
            self.state, self.contents = "running", contents
            assert self.read(self.sandbox) == contents

    @rule(promote=st.booleans())
    def fork(self, promote):
        if forks := self.attempt(ALIVE, self.sandbox.fork):
            with forks[0] as fork:
                assert self.read(fork) == self.contents
                fork.exec("echo 99 > file", check=True)
                if promote:
                    fork.promote()
                    self.state, self.contents = "running", Contents(99, self.contents.memory)

    @invariant()
    def the_record_tells_the_truth(self):
        info = self.sandbox.info()
        assert info.state == self.state
        assert (info.instance_id is not None) == (info.state == "running" or info.tier == "memory")
        assert info.state != "running" or info.instance_id in self.home.keepers()


@pytest.mark.slow
@pytest.mark.long
def test_random_moves(home, monkeypatch):
    monkeypatch.setattr(Lifecycle, "home", home)
    limits = settings(
        max_examples=6,
        stateful_step_count=16,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(Lifecycle, settings=limits)
