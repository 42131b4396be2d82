"""Stored formats. Checksums are put right here, or hardly any input would get past them."""

import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

import zstandard
from blake3 import blake3
from fuzz.targets import CUT, target

from torpor.checkpoints import manifest
from torpor.checkpoints.archive import export, manifests
from torpor.checkpoints.chunks import codec, packs
from torpor.checkpoints.chunks.recipes import PIECE
from torpor.errors import LimitError
from torpor.features.storage import importing, metadata
from torpor.records.spec import GuestBuild, Spec

PLAIN = codec.Codec(None, "project")
NAME = "0" * 36
BUILD = GuestBuild(
    runtime="gvisor",
    image_config={"name": "base", "digest": "a" * 64},
    cores=1,
    disk_mb=1024,
    **dict.fromkeys(("program", "image", "interpreter", "agent"), "a" * 64),
)
MANIFEST = manifest.Manifest(
    runtime="gvisor",
    memory=True,
    artifacts=BUILD.digests,
    machine="x86_64",
    cpu_features=[],
    files={"pages": manifest.File(size=5, digest="0", used=5)},
).model_dump_json()
ENTRIES = [["", "folder", 0, ""], ["a", "folder", 0, ""], ["a/b", "file", 5, ""], ["c", "link", 0, "a"]]
BLOCK = zstandard.compress(b"hello")


@target(MANIFEST.encode())
def checkpoint_manifest(data):
    found = manifest.parse(data)
    assert found.size >= 0
    assert all(Path("folder", name).parent == Path("folder") and name != ".." for name in found.files)


@target(json.dumps({"name": "cp", "roots": {"a": "00" * 32}, "packs": [NAME], "about": {}}).encode())
def archive_manifest(data):
    framed = codec.frame("manifest", 1, data)
    chunk_store = SimpleNamespace(
        key=lambda *_: "key", codec=PLAIN, bucket=SimpleNamespace(get=lambda _: framed)
    )
    found = manifests.read(chunk_store, "cp")
    assert isinstance(found.about, dict) and isinstance(found.packs, list)
    assert all(isinstance(name, str) for name in found.packs)


@target(
    json.dumps([*ENTRIES, ["d", "file", 3, ""]]).encode()
    + b"\n"
    + b"".join(PIECE.pack(b"n" * 32, n) for n in (2, 3, 3))
)
def archive_tree(data):
    chunk_store = SimpleNamespace(read=lambda names, take: take({names[0]: data}))
    if not isinstance(tree := manifests.read_tree(chunk_store, bytes(32)), manifests.Tree):
        raise codec.damaged("the tree", "it is lost")
    sizes = {entry.path: entry.size for entry in tree.entries}
    assert all(offset + length <= sizes[path] for _, path, offset, length in tree.layout())


def _pack():
    data = packs.build(NAME, {PLAIN.name(chunk): chunk for chunk in (b"one", b"two" * 99)}, PLAIN)
    return data[codec.FRAME_BYTES : packs.table_length(data)] + CUT + data[packs.table_length(data) :]


@target(_pack())
def archive_pack(data):
    table, _, chunks = data.partition(CUT)
    data = codec.frame("pack", 1, table) + chunks if chunks else table
    for name, offset, length in packs.read_table(NAME, data, PLAIN, "the pack").rows:
        if (chunk := PLAIN.decode(name, data[offset : offset + length])) is None:
            raise codec.damaged("the pack", "a chunk is lost")
        assert PLAIN.name(chunk) == name


async def _reader(header, blocks=b""):
    data = codec.frame("export", 1, header) + blocks

    async def stream():
        yield data
        yield blake3(data).digest()

    return export.Reader(stream())


@target(
    json.dumps({"about": {}, "trees": {"t": ENTRIES}}).encode()
    + CUT
    + len(BLOCK).to_bytes(4, "little")
    + BLOCK
)
async def export_file(data):
    header, _, blocks = data.partition(CUT)
    reader = await _reader(header, blocks)
    await reader.read_header()
    if sum(map(reader.size, reader.trees)) > 1 << 30:
        raise LimitError("an import would check for free space here")
    with tempfile.TemporaryDirectory() as folder:
        await reader.unpack({"t": Path(folder, "top")})
        assert {path.name for path in Path(folder).iterdir()} <= {"top"}


def _parcel():
    about = {"sandbox_id": "sb1", "name": None, "labels": {"a": "b"}, "manifest": MANIFEST}
    about |= {"spec": Spec().model_dump(), "build": BUILD.model_dump()}
    files = [["", "folder", 0, ""], ["pages", "file", 5, ""], [manifest.NAME, "file", len(MANIFEST), ""]]
    trees = {metadata.CHECKPOINT: files, "a" * 64: [["", "file", 1, ""]]}
    return json.dumps({"about": about, "trees": trees}).encode()


@target(_parcel())
async def export_header(data):
    reader = await _reader(data)
    about, _ = importing._parse(await reader.read_header(), reader)
    json.dumps(about.model_dump(), allow_nan=False, ensure_ascii=False).encode()  # as a reply would
