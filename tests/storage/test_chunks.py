"""Chunked files on this host's disk, with no guest."""

import contextlib
import itertools
import os
import random
import shutil
import subprocess
import sys
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.damage import flip, largest

from torpor import durable
from torpor.checkpoints.chunks import flat, recipes
from torpor.checkpoints.chunks.reading import ChunkedFile, FileDamagedError
from torpor.checkpoints.sealing import Sealer

PAGE, MIB = 4096, 1 << 20


def noise(seed, size):
    return random.Random(seed).randbytes(size)


class Line:
    """Versions of one file, each in a folder of its own."""

    def __init__(self, root):
        self.root, self.numbers, self.last = root, itertools.count(), []

    def begin(self):
        (folder := self.root / str(next(self.numbers))).mkdir()
        return folder, contextlib.closing(Sealer(folder, True, self.last))

    def end(self, folder, sealer):
        made = sealer.finish(runtime="gvisor", memory=True, artifacts={})
        (folder / "pages").unlink()
        self.last, self.added = [folder], made.added_bytes
        return ChunkedFile(folder / "pages", made.manifest.files["pages"].digest)

    def save(self, data):
        folder, sealing = self.begin()
        with sealing as sealer:
            (folder / "pages").write_bytes(data)
            sealer.expect(["pages"], appended=False)
            return self.end(folder, sealer)


@pytest.fixture
def line(tmp_path):
    return Line(tmp_path)


def content(file):
    return b"".join(ChunkedFile(file.path, durable.digest(recipes.path_of(file.path))).blocks(MIB))


PARTS = st.lists(st.tuples(st.integers(0, 5), st.integers(0, 400), st.booleans()), max_size=5)


@settings(max_examples=25)
@given(versions=st.lists(PARTS, min_size=2, max_size=3))
def test_each_version_reads_back_and_its_copy_is_mended_into_the_next(tmp_path_factory, versions):
    line, former = Line(folder := tmp_path_factory.mktemp("line")), None
    (copy := folder / "copy").touch()
    for number, parts in enumerate(versions):
        sizes = ((seed, pages * PAGE + 7 * odd) for seed, pages, odd in parts)
        data = b"".join(noise(seed, size) if seed else bytes(size) for seed, size in sizes)
        file = line.save(data)
        file.check()
        flat.mend(copy, file, holds=former if number % 2 else None)
        assert content(file) == copy.read_bytes() == data
        former = file


def test_a_later_version_costs_what_changed_although_its_pages_have_shifted(line):
    data = noise(1, 24 * MIB)
    first, whole = line.save(data), line.added
    changed = noise(2, 3 * PAGE) + data[: 9 * MIB] + noise(3, MIB // 4) + data[10 * MIB :]
    second = line.save(changed)
    assert MIB // 4 < line.added < whole // 40
    shutil.rmtree(first.path.parent)
    assert content(second) == changed


def test_a_long_line_of_versions_stays_few_packs_and_holds_little_waste(line):
    data = bytearray(noise(1, 4 * MIB))
    for number in range(120):
        at = random.Random(number).randrange(1000) * PAGE
        data[at : at + PAGE] = noise(number + 2, PAGE)
        file = line.save(data)
        stored = recipes.packs_of(file.path)
        assert len(stored) <= 36 and sum(path.stat().st_size for path in stored) < 2 * len(data)
    assert content(file) == data


def test_a_file_is_cut_alike_while_it_grows(line, tmp_path):
    data = noise(1, 3 * MIB) + bytes(2 * MIB) + noise(2, 3 * MIB + 5)
    folder, sealing = line.begin()
    with sealing as sealer, (folder / "pages").open("wb", buffering=0) as file:
        sealer.expect(["pages"], appended=True)
        for start in range(0, len(data), 300_001):
            file.write(data[start : start + 300_001])
            threading.Event().wait(0.01)
        grown = line.end(folder, sealer)
    (other := tmp_path / "other").mkdir()
    assert content(grown) == data and grown.pieces == Line(other).save(data).pieces


@pytest.mark.parametrize(
    "harm", [flip, lambda path: flip(path, 60), os.unlink, lambda path: os.truncate(path, 9999)]
)
def test_a_damaged_pack_is_reported_and_never_relied_on(line, harm):
    first = line.save(data := noise(1, 2 * MIB))
    harm(largest(recipes.packs_of(first.path)))
    for read in (first.check, lambda: content(first)):
        with pytest.raises(FileDamagedError):
            read()
    assert content(line.save(data)) == data


def test_damage_to_a_chunk_harms_only_the_versions_that_use_it(line):
    first = line.save(data := noise(1, 4 * MIB))
    second = line.save(data[MIB:])
    flip(largest(recipes.packs_of(first.path)), MIB // 2)
    second.check()
    with pytest.raises(FileDamagedError):
        first.check()


def test_every_wrong_byte_of_a_copy_is_found_and_mended(line, tmp_path):
    (image := tmp_path / "image").write_bytes(below := noise(1, MIB))
    file = line.save(bytes(2 * MIB) + noise(2, MIB) + bytes(MIB))
    (copy := tmp_path / "copy").touch()
    for at in (None, 5, MIB + 5, 2 * MIB + 5, 4 * MIB - 1):
        if at is not None:
            flip(copy, at)
        flat.mend(copy, file, image)
        assert copy.read_bytes() == below + bytes(MIB) + noise(2, MIB) + bytes(MIB)


_REFLINKED = """
import os, pathlib, shutil, sys
from torpor.checkpoints.chunks import flat
from torpor.checkpoints.chunks.reading import ChunkedFile
disk, stored, digest = pathlib.Path(sys.argv[1]), pathlib.Path(sys.argv[2]), sys.argv[3]
(image := disk / "image").write_bytes(os.urandom(64 << 20))
os.sync()
before = shutil.disk_usage(disk).used
(copy := disk / "copy").touch()
flat.mend(copy, ChunkedFile(stored, digest), image)
os.sync()
assert copy.read_bytes()[: 64 << 20] == image.read_bytes()
print(shutil.disk_usage(disk).used - before)
"""


def test_on_xfs_a_layers_copy_shares_the_blocks_of_its_image(root, line, tmp_path):
    file = line.save(bytes(64 * MIB) + noise(1, MIB))
    with (disk := tmp_path / "xfs").open("wb") as empty:
        empty.truncate(400 * MIB)
    subprocess.run(["mkfs.xfs", "-q", "-m", "reflink=1", disk], check=True)
    (mounted := tmp_path / "mounted").mkdir()
    inside = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount -o loop "$1" "$2" && shift 2 && exec "$@"',
        "sh",
        disk,
        mounted,
    ]
    argv = [
        *inside,
        sys.executable,
        "-c",
        _REFLINKED,
        mounted,
        file.path,
        durable.digest(recipes.path_of(file.path)),
    ]
    assert MIB <= int(subprocess.run(argv, check=True, stdout=subprocess.PIPE).stdout) < 8 * MIB
