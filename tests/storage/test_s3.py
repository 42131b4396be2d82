"""The archive on a real SeaweedFS, and when the way to it fails."""

import asyncio
import itertools
import threading
from dataclasses import replace

import pytest
from support import buckets
from support.chunk_stores import Depot, pages

from torpor.checkpoints.archive import fetch, jobs
from torpor.checkpoints.archive.store import Archive
from torpor.errors import InvalidError, UnavailableError

pytestmark = pytest.mark.slow


@pytest.fixture
def depot(tmp_path, bucket_url, small_packs):
    return Depot(tmp_path, bucket_url, key="11" * 32, patience=20)


def test_save_fetch_collect_and_verify(depot):
    depot.save("a", pages(1, 300))
    assert depot.save("b", pages(2, 1) + pages(1, 100)) < 200_000
    depot.move_to_another_host()
    depot.assert_whole()
    depot.forget("a")
    assert depot.collect().freed_bytes > len(pages(1, 150))
    depot.assert_whole()


@pytest.mark.parametrize("length", [0, 5000])
def test_a_pack_that_is_cut_short_is_damage_not_an_outage(depot, length):
    depot.save("a", pages(1, 10))
    with depot.chunk_store() as chunk_store:
        (key,) = (chunk_store.key("packs", name) for name in chunk_store.names("packs"))
        chunk_store.bucket.put(key, chunk_store.bucket.get(key)[:length])
    assert [(each.object, each.checkpoints) for each in depot.verify()] == [(key, ["a"])]


@pytest.mark.parametrize("fault", ["503", "drop", "cut", "slow"])
def test_passing_faults_are_ridden_out(depot, proxy, fault):
    count = itertools.count()
    proxy.behave = lambda method, path: fault if next(count) % 3 == 0 else None
    depot.save("a", pages(1, 100))
    assert depot.fetch("a") == pages(1, 100)


def test_a_request_that_hangs_is_sent_again(depot, proxy):
    depot.location = replace(depot.location, timeout=2)
    faults = iter(["hang"])
    proxy.behave = lambda method, path: next(faults, None) if method == "PUT" else None
    depot.save("a", pages(1, 10))
    assert next(faults, None) is None
    depot.assert_whole()


def test_packs_travel_in_parallel(depot, proxy):
    together = threading.Barrier(2, timeout=20)
    count = itertools.count()

    def behave(method, path):
        if "/packs/" in path and next(count) < 2:
            together.wait()

    proxy.behave = behave
    depot.save("a", pages(1, 200))
    assert not together.broken


@pytest.mark.parametrize("fault", ["503", "drop"])
def test_transfers_carry_on_after_an_outage(depot, proxy, fault):
    depot.location = replace(depot.location, patience=0.3)
    content, target = pages(1, 600), depot.scratch()

    def get():
        with depot.chunk_store() as chunk_store:
            fetch.fetch(chunk_store, fetch.find(chunk_store, "a"), {"checkpoint": target})

    for transfer in (lambda: depot.save("a", content, read_back=False), get):
        proxy.passed.clear()
        proxy.behave = lambda *_: fault if sum(size for *_, size in proxy.passed) > len(content) / 2 else None
        with pytest.raises(UnavailableError, match="cannot reach the archive s3://") as caught:
            transfer()
        assert (caught.value.code, caught.value.retryable) == ("archive_unavailable", True)
        proxy.passed.clear()
        proxy.behave = lambda *_: None
        transfer()
        assert sum(size for *_, size in proxy.passed) < 0.7 * len(content)
    assert (target / "pages.img").read_bytes() == content


def test_a_bucket_that_is_down_says_so(depot, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{buckets.free_ports(1)[0]}")
    with pytest.raises(UnavailableError, match="Connection refused"):
        Archive(replace(depot.location, patience=0.2)).check(writing=False)


async def test_a_job_on_a_silent_bucket_can_be_cancelled(depot, proxy):
    asked = threading.Event()
    proxy.behave = lambda *_: asked.set() or "hang"
    job = asyncio.create_task(jobs.run(depot.location, "check"))
    assert await asyncio.to_thread(asked.wait, 30)
    job.cancel()
    await asyncio.wait([job], timeout=30)
    assert job.cancelled()


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"AWS_ACCESS_KEY_ID": "nobody"}, "AWS_ACCESS_KEY_ID"),
        ({"AWS_ACCESS_KEY_ID": buckets.ACCESS_KEY + "\r"}, "AWS_ACCESS_KEY_ID"),
        ({"AWS_SECRET_ACCESS_KEY": "wrong-secret"}, "AWS_SECRET_ACCESS_KEY"),
        ({"AWS_SECRET_ACCESS_KEY": ""}, "AWS_SECRET_ACCESS_KEY"),
        ({"AWS_ENDPOINT_URL": "127.0.0.1:1"}, "AWS_ENDPOINT_URL"),
    ],
)
async def test_wrong_credentials_are_named(depot, monkeypatch, changes, named):
    await jobs.run(depot.location, "check")
    for name, value in changes.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InvalidError, match=named) as caught:
        await jobs.run(depot.location, "check")
    assert "wrong-secret" not in str(caught.value)


def test_a_store_without_bulk_deletes(depot, proxy):
    proxy.behave = lambda method, path: "501" if method == "POST" else None
    bucket = Archive(replace(depot.location, patience=0.2)).bucket
    bucket.put("key", b"data")
    for _ in range(2):
        bucket.delete("key")
    assert bucket.get("key") is None


async def test_a_bucket_that_does_not_exist_is_named(depot):
    with pytest.raises(InvalidError, match="TORPOR_ARCHIVE_URL"):
        await jobs.run(replace(depot.location, url="s3://misspelt/x"), "check")
