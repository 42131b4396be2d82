import math
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.chunk_stores import Depot, pages
from support.damage import flip
from support.threads import Threads

from torpor import durable
from torpor.checkpoints.archive import fetch, gc, save
from torpor.checkpoints.archive.bucket import FolderBucket
from torpor.checkpoints.archive.store import Archive

seeded = partial(
    settings,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
contents = st.lists(st.integers(0, 5), max_size=4).map(
    lambda seeds: b"".join(pages(seed, 24) for seed in seeds)
)


@pytest.fixture
def no_flushing(monkeypatch):
    """These tests are about the order of steps, and take thousands of them."""
    monkeypatch.setattr(durable.os, "fsync", lambda descriptor: None)


def test_only_what_nothing_needs_is_freed_and_a_dry_run_changes_nothing(depot):
    depot.save("a", pages(1, 300) + pages(2, 300))
    depot.save("b", pages(2, 300))
    assert depot.collect().freed_bytes == 0
    forecast = depot.collect(dry_run=True, without=["a"])
    depot.forget("a")
    before = sorted(depot.root.rglob("*"))
    assert depot.collect(dry_run=True) == forecast
    assert sorted(depot.root.rglob("*")) == before

    result = depot.collect()
    assert result.freed_bytes == pytest.approx(forecast.freed_bytes, rel=0.01)
    assert result.kept_bytes == depot.stored() < 1.1 * len(pages(2, 300))
    depot.assert_whole()


def test_recent_packs_are_spared(depot):
    started = time.time() - 1
    depot.save("a", pages(1, 10))
    depot.forget("a")
    assert depot.collect(spare_since=started).removed_packs == 0
    assert depot.collect().removed_packs == 1


def test_nothing_is_collected_while_a_manifest_is_damaged(depot):
    depot.save("a", pages(1, 10))
    flip(depot.files("manifests")[0])
    assert "manifests/a is damaged" in depot.collect().problems[0]
    flip(depot.files("manifests")[0])
    depot.assert_whole()


def test_a_damaged_pack_that_is_needed_is_kept_for_repair(depot):
    depot.save("a", pages(1, 200))
    (pack,) = depot.files("packs")
    flip(pack)
    depot.verify()
    assert pack.name in depot.collect().problems[0]
    flip(pack)
    depot.collect()
    depot.assert_whole()


@pytest.mark.parametrize("rotten", [0, 1])
def test_of_two_copies_the_good_one_survives(depot, rotten):
    depot.save("a", pages(1, 200))
    (first,) = depot.files("packs")
    hidden = first.rename(depot.scratch())
    depot.save("a", pages(1, 200))
    hidden.rename(first)
    flip(depot.files("packs")[rotten])
    depot.collect()
    assert depot.fetch("a") == pages(1, 200)


steps = st.one_of(st.tuples(st.just("save"), contents), st.tuples(st.just("forget"), st.integers(0, 9)))


@seeded(max_examples=25)
@given(st.lists(st.lists(steps, min_size=1, max_size=4), min_size=1, max_size=3))
def test_after_any_history_the_living_are_whole_and_the_dead_are_gone(small_packs, no_flushing, rounds):
    with tempfile.TemporaryDirectory() as folder:
        depot = Depot(Path(folder))
        for number, actions in enumerate(rounds):
            for index, (action, value) in enumerate(actions):
                if action == "save":
                    depot.save(f"c{number}x{index}", value)
                elif depot.contents:
                    depot.forget(sorted(depot.contents)[value % len(depot.contents)])
            depot.collect()
            depot.assert_whole()
            fresh = Depot(depot.scratch())
            assert depot.stored() <= 1.3 * sum(fresh.save(*item) for item in depot.contents.items())
        for name in list(depot.contents):
            depot.forget(name)
        depot.collect()
        assert depot.files("packs") == depot.files("condemned") == []


class Turns:
    """Lets one party at a time use the bucket, for as many requests as a seeded source says."""

    def __init__(self, parties, random):
        self.alive, self.random = list(range(parties)), random
        self.changed = threading.Condition()
        self.pass_on()

    def pass_on(self):
        self.holder = self.random.choice(self.alive) if self.alive else None
        self.left = self.random.choice([1, 1, 2, 3, 5, 8, 40])

    def take(self, party):
        with self.changed:
            if self.holder == party and self.left <= 0:
                self.pass_on()
                self.changed.notify_all()
            assert self.changed.wait_for(lambda: self.holder == party, 60)
            self.left -= 1

    def leave(self, party):
        self.take(party)
        with self.changed:
            self.alive.remove(party)
            self.pass_on()
            self.changed.notify_all()


class TakingTurns:
    def __init__(self, root, wait):
        self.folder, self.wait = FolderBucket(root), wait

    def __getattr__(self, name):
        self.wait()
        return getattr(self.folder, name)


@seeded(max_examples=60)
@given(st.randoms(use_true_random=True), st.booleans())
def test_two_collections_a_save_and_a_fetch_may_interleave_in_any_way(no_flushing, random, read_back):
    with tempfile.TemporaryDirectory() as folder:
        depot = Depot(Path(folder), transfers=1)
        depot.save("dead", pages(1, 40) + pages(2, 40))
        depot.save("kept", pages(2, 40))
        depot.forget("dead")
        source, target = depot.source("new", pages(1, 40) + pages(3, 10)), depot.scratch()
        parties = [
            lambda chunk_store: save.save(chunk_store, "new", [source], {}, read_back=read_back),
            lambda chunk_store: fetch.fetch(
                chunk_store, fetch.find(chunk_store, "kept"), {"checkpoint": target}
            ),
            *[lambda chunk_store: gc.collect(chunk_store, spare_since=math.inf)] * 2,
        ]
        turns = Turns(len(parties), random)

        def play(party):
            bucket = TakingTurns(depot.root, partial(turns.take, party))
            try:
                with Archive(depot.location, bucket).chunk_store("main") as chunk_store:
                    parties[party](chunk_store)
            finally:
                turns.leave(party)

        with Threads(len(parties)) as pool:
            list(pool.map(play, range(len(parties))))
        assert (target / "pages.img").read_bytes() == pages(2, 40)
        depot.assert_whole()
