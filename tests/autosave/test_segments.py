"""The chain of segments by itself: long histories, and input that no honest agent sends."""

import base64
import hashlib
import io
import json
import random
import stat
import tarfile

import pytest
from support.waiting import refused

from torpor import durable
from torpor.checkpoints.manifest import File
from torpor.checkpoints.segments import chain, writer
from torpor.checkpoints.segments.writer import Writer

ROOT = {"path": "", "inode": 1, "mode": stat.S_IFDIR | 0o755, "patch": True}


def begin(folder, former=None):
    folder.mkdir()
    paths = former.iterdir() if former else ()
    return Writer(folder, 16, {p: File(size=p.stat().st_size, digest=durable.digest(p)) for p in paths})


def add(to, **record):
    to.add_record(json.dumps(record).encode())


def add_file(to, number, data):
    digest = hashlib.blake2b(data, digest_size=16).digest()
    to.add_block(digest, data)
    add(
        to,
        path=f"{number}",
        inode=number + 2,
        size=len(data),
        blocks=[[0, base64.b64encode(digest).decode()]],
    )


def files_in(folder):
    with tarfile.open(fileobj=io.BytesIO(b"".join(chain.as_layer(folder)))) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar if member.isfile()}


@pytest.mark.parametrize("used", [1 << 20, 20_000], ids=["records are compacted", "data is compacted too"])
def test_a_long_history_stays_short_and_right(tmp_path, monkeypatch, used):
    monkeypatch.setattr(writer, "_GARBAGE", 10_000)
    rng, model, former = random.Random(1), {}, None
    for step in range(150):
        new = begin(tmp_path / f"{step}", former)
        add(new, **ROOT)
        for number in rng.sample(range(20), 2):
            if rng.random() < 0.2:
                add(new, path=f"{number}")
                model.pop(f"{number}", None)
            else:
                model[f"{number}"] = rng.randbytes(1000)
                add_file(new, number, model[f"{number}"])
        new.finish(used)
        former = new.folder
        assert files_in(former) == model and len(chain.segments(former)) <= 24
        sizes = {
            suffix: sum(p.stat().st_size for p in former.glob(f"*{suffix}")) for suffix in chain.SUFFIXES
        }
        assert sizes[".data"] <= 2 * used + 10_000 and sizes[".records"] < 40_000


@pytest.mark.parametrize(
    "record",
    [
        {"path": "../outside", "inode": 2},
        {"path": "/outside", "inode": 2},
        {"path": "nul\0", "inode": 2},
        {"path": "wide\u0100", "inode": 2},
        {"path": "socket", "inode": 2, "mode": stat.S_IFSOCK},
        {"path": "unsent", "inode": 2, "size": 1, "blocks": [[0, base64.b64encode(b"x" * 16).decode()]]},
        {"path": "garbled", "inode": 2, "size": 1, "blocks": [[0, "?"]]},
    ],
)
def test_a_record_that_could_not_be_restored_is_refused(tmp_path, record):
    new = begin(tmp_path / "new")
    with pytest.raises(ValueError):
        add(new, **record)
    new.close()


def test_an_agent_cannot_send_more_than_a_few_times_its_disk(tmp_path):
    new, rng = begin(tmp_path / "new"), random.Random(1)
    with refused("save_failed"):
        for _ in range(2000):
            new.add_block(rng.randbytes(16), rng.randbytes(65536))
    new.close()
    assert sum(path.stat().st_size for path in new.folder.iterdir()) <= 80 << 20


def test_a_newer_format_and_a_cut_off_segment_are_refused(tmp_path):
    new = begin(tmp_path / "new")
    add(new, **ROOT)
    add_file(new, 0, b"data")
    new.finish(0)
    next(new.folder.glob("*.data")).write_bytes(b"")
    with refused("checkpoint_damaged"):
        files_in(new.folder)
    (new.folder / chain.VERSION_FILE).write_text("2\n")
    with refused("format_too_new"):
        files_in(new.folder)
