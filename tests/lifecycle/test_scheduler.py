"""The scheduler's promises, on a clock that moves only when the test says so."""

import asyncio
from types import SimpleNamespace

import pytest

from torpor.core.clock import Clock
from torpor.core.scheduler import Scheduler, due_items
from torpor.core.tasks import Tasks
from torpor.errors import LimitError, UnavailableError


class Rig(Clock):
    """A scheduler with two places, and its clock. An item's work succeeds unless `outcomes` has it."""

    def __init__(self):
        self.moment, self.due, self.outcomes, self.attempts = 1000, {}, {}, []
        self.tasks = Tasks(self)
        host = SimpleNamespace(clock=self, tasks=self.tasks)
        self.scheduler = Scheduler(host, "the work for", due_items(self.due.items), self.work, places=2)

    def now(self):
        return self.moment

    async def wait(self, event, until):
        while not event.is_set() and self.moment < until:
            await asyncio.sleep(0)

    async def work(self, host, item):
        self.attempts.append(item)
        if isinstance(outcome := self.outcomes.get(item), Exception):
            raise outcome
        if outcome is not None:
            await outcome.wait()
        del self.due[item]

    def add(self, item, after=0, outcome=None):
        self.due[item], self.outcomes[item] = self.moment + after, outcome
        self.scheduler.changed(item, self.due[item])

    async def begun(self, seconds=0):
        """Let the time pass, and return the attempts that have begun since the last call."""
        self.moment += seconds
        for _ in range(200):
            await asyncio.sleep(0)
        attempts, self.attempts = self.attempts, []
        return attempts


@pytest.fixture
async def rig():
    rig = Rig()
    rig.scheduler.start()
    yield rig
    await rig.tasks.close()


async def test_an_item_runs_once_when_it_is_due(rig):
    rig.add("late", after=9)
    assert await rig.begun() == []
    rig.add("early", after=5)
    assert [await rig.begun(seconds) for seconds in (4, 1, 4, 100)] == [[], ["early"], ["late"], []]


async def test_a_place_is_given_up_at_the_end_of_the_work_or_of_its_turn(rig):
    for item in "abcde":
        rig.add(item, outcome=asyncio.Event())
    assert await rig.begun() == ["a", "b"]
    rig.outcomes["a"].set()
    assert await rig.begun(10) == ["c"]
    assert [await rig.begun(seconds) for seconds in (19, 1, 10, 100)] == [[], ["d"], ["e"], []]


@pytest.mark.parametrize(
    ("error", "delays"),
    [
        (OSError("broken"), [10, 20, 40, 80, 160, 300, 300]),
        (LimitError("full", code="quota_exceeded"), [10, 10, 10]),
    ],
)
async def test_a_failure_is_retried_later_and_at_once_after_a_change(rig, error, delays):
    rig.add("a", outcome=error)
    assert await rig.begun() == ["a"]
    for delay in delays:
        assert (await rig.begun(delay - 1), await rig.begun(1)) == ([], ["a"])
    rig.add("a")
    assert (await rig.begun(), await rig.begun(1000)) == (["a"], [])


async def test_retries_that_hang_take_no_place_from_new_work(rig):
    for item in "abcde":
        rig.add(item, outcome=UnavailableError("down"))
    assert await rig.begun() == list("abcde")
    rig.outcomes = dict.fromkeys("abcde", asyncio.Event())
    assert len(await rig.begun(10)) == 4
    rig.add("new")
    assert await rig.begun() == ["new"]
    assert len(await rig.begun(30)) == 1


async def test_run_now_joins_an_attempt_and_waits_for_no_place_or_retry(rig):
    rig.add("failing", outcome=UnavailableError("down"))
    for item in "ab":
        rig.add(item, outcome=asyncio.Event())
    assert await rig.begun() == ["failing", "a", "b"]
    rig.outcomes["failing"] = None
    joined, fresh = rig.scheduler.run_now("a"), rig.scheduler.run_now("failing")
    assert await rig.begun() == ["failing"]
    assert (joined.done(), fresh.done()) == (False, True)
    assert await rig.begun(1000) == []
