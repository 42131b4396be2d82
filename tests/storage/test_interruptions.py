"""Jobs that are killed between their steps."""

import math
from dataclasses import asdict
from pathlib import Path

import pytest
from support.chunk_stores import pages

from torpor.checkpoints.archive import jobs
from torpor.errors import DamagedError, UnavailableError


@pytest.fixture
def killed_at(tmp_path, monkeypatch, depot):
    (tmp_path / "faults").mkdir()
    monkeypatch.setenv("TORPOR_FAULTS", str(tmp_path / "faults"))

    async def run(point, job, **arguments):
        (tmp_path / "faults" / point).touch()
        with pytest.raises(UnavailableError, match="exit status -9"):
            await jobs.run(depot.location, job, project="main", **arguments)

    return run


@pytest.mark.parametrize(
    "point", ["archive.pack_written", "archive.chunks_stored", "archive.manifest_written"]
)
async def test_a_killed_save_carries_on(depot, killed_at, point):
    depot.save("earlier", pages(1, 50))
    content = pages(1, 50) + pages(2, 5000)
    arguments = {"name": "a", "sources": [asdict(depot.source("a", content))], "about": {}, "read_back": True}
    await killed_at(point, "save", **arguments)
    assert depot.fetch("earlier") == pages(1, 50)
    result = await jobs.run(depot.location, "save", project="main", **arguments)
    assert result["new_bytes"] < len(content) / 4
    depot.assert_whole()


async def test_a_worker_takes_the_next_job_unless_its_last_has_failed(depot):
    def children():
        listed = "".join(path.read_text() for path in Path("/proc/self/task").glob("*/children"))
        return set(listed.split())

    workers, others = jobs.Workers(), children()
    await workers.run(depot.location, "check")
    (first,) = children() - others
    await workers.run(depot.location, "check")
    assert children() - others == {first}
    with pytest.raises(DamagedError):
        await workers.run(depot.location, "describe", project="main", name="absent")
    assert not children() - others
    await workers.run(depot.location, "check")
    await workers.close()
    assert not children() - others


async def test_a_killed_fetch_carries_on_and_checks_what_it_kept(depot, killed_at):
    depot.save("a", pages(1, 5000))
    target = depot.scratch()
    arguments = {"name": "a", "targets": {"checkpoint": str(target)}}
    await killed_at("fetch.chunks_written", "fetch", **arguments)
    with (target / "pages.img").open("r+b") as file:
        assert file.read(100) == pages(1, 1)[:100]
        file.write(b"torn")
    await jobs.run(depot.location, "fetch", project="main", **arguments)
    assert (target / "pages.img").read_bytes() == pages(1, 5000)


async def test_a_killed_deletion_of_manifests_can_be_repeated(depot, killed_at):
    for seed, name in enumerate(("first", "second", "kept")):
        depot.save(name, pages(9, 20) + pages(seed, 200))
    del depot.contents["first"]
    before = depot.stored()
    await killed_at("gc.manifest_deleted", "forget", names=["first", "second"])
    assert len(depot.files("manifests")) == 2
    depot.assert_whole()
    del depot.contents["second"]
    await jobs.run(depot.location, "forget", project="main", names=["first", "second"])
    depot.collect()
    depot.assert_whole()
    assert len(depot.files("manifests")) == 1 and depot.stored() < before


@pytest.mark.parametrize("point", ["gc.condemned", "gc.copied", "gc.pack_deleted"])
async def test_a_killed_collection_loses_nothing_and_the_next_one_finishes(
    depot, small_packs, killed_at, point
):
    depot.save("dead", b"".join(pages(seed, 20) for seed in range(10)))
    depot.save("kept", b"".join(pages(seed, 20) for seed in range(0, 10, 2)))
    depot.forget("dead")
    before = depot.stored()
    await killed_at(point, "collect", spare_since=math.inf)
    depot.assert_whole()
    depot.save("later", pages(1, 20))
    depot.collect()
    depot.assert_whole()
    assert depot.stored() < before
    assert depot.files("condemned") == []
