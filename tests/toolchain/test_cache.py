import json
import signal
import subprocess
import sys
import threading

import pytest
from support.threads import Threads

from torpor import durable
from torpor.errors import SetupError
from torpor.toolchain import cache, forget


class Builder:
    def __init__(self, folder):
        self.folder, self.builds = folder, 0

    def build(self, work):
        assert list(work.iterdir()) == []
        self.builds += 1
        (work / "thing").write_text("whole")
        return work / "thing"

    def ensure(self, progress=cache.silent):
        return cache.ensure(self.folder, "thing-1", self.build, progress)


@pytest.fixture
def builder(tmp_path):
    return Builder(tmp_path / "a cache")


def test_a_cached_artifact_is_neither_built_nor_hashed_again(builder, monkeypatch):
    first = builder.ensure()
    assert first.digest == durable.digest(first.path)
    monkeypatch.delattr(durable, "digest")
    assert (builder.ensure(), builder.builds) == (first, 1)


def test_racing_callers_wait_for_one_build_and_say_so(builder):
    waiting, build = threading.Semaphore(0), builder.build

    def build_once_all_wait(work):
        assert all(waiting.acquire(timeout=30) for _ in range(7))
        return build(work)

    builder.build = build_once_all_wait
    with Threads(8) as pool:
        results = set(pool.map(lambda _: builder.ensure(lambda _message: waiting.release()), range(8)))
    assert (len(results), builder.builds) == (1, 1)


@pytest.mark.parametrize("step", ["digest", "publish", "write"])
def test_a_killed_build_is_never_trusted(builder, step):
    program = f"""
import os, pathlib, sys
from torpor import durable
from torpor.toolchain import cache
durable.{step} = lambda *_, **__: os.kill(os.getpid(), 9)
def build(work):
    (work / "thing").write_text("other")
    return work / "thing"
cache.ensure(pathlib.Path(sys.argv[1]), "thing-1", build, print)
"""
    assert subprocess.run([sys.executable, "-c", program, builder.folder]).returncode == -signal.SIGKILL
    artifact = builder.ensure()
    assert artifact.path.read_text() == "whole"
    assert [*builder.folder.glob("artifacts/*"), *builder.folder.glob("staging/*")] == [artifact.path]


@pytest.mark.parametrize(
    "damage",
    [
        lambda artifact, record: artifact.path.unlink(),
        lambda artifact, record: artifact.path.write_text("cut"),
        lambda artifact, record: record.write_text("{"),
        lambda artifact, record: record.write_text("[]"),
        lambda artifact, record: forget(record.parent.parent, artifact),
    ],
)
def test_a_lost_or_forgotten_artifact_is_made_again(builder, damage):
    damage(builder.ensure(), builder.folder / "records/thing-1.json")
    assert (builder.ensure().path.read_text(), builder.builds) == ("whole", 2)


def test_verified_replaces_an_altered_artifact(builder):
    builder.ensure().path.write_text("WHOLE")
    artifact = cache.verified(lambda _cache, progress: builder.ensure(progress), builder.folder, cache.silent)
    assert artifact.path.read_text() == "whole"


def test_a_newer_record_is_refused(builder):
    builder.ensure()
    (builder.folder / "records/thing-1.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(SetupError, match="format 2") as caught:
        builder.ensure()
    assert caught.value.code == "cache_too_new"


def test_a_cache_that_is_a_file_is_refused(builder):
    builder.folder.write_text("mine")
    with pytest.raises(SetupError, match="TORPOR_CACHE") as caught:
        builder.ensure()
    assert (caught.value.code, builder.folder.read_text()) == ("cache_unusable", "mine")


def test_a_full_disk_is_named(builder):
    def overflow(_work):
        with open("/dev/full", "w") as full:
            full.write("x")

    builder.build = overflow
    with pytest.raises(SetupError) as caught:
        builder.ensure()
    assert (caught.value.code, list(builder.folder.glob("staging/*"))) == ("host_disk_full", [])
