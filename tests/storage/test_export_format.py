import json

import pytest
from support.chunk_stores import pages

from torpor import durable
from torpor.checkpoints.archive import export
from torpor.checkpoints.chunks import codec
from torpor.errors import DamagedError, InvalidError, TorporError


@pytest.fixture
def source(tmp_path):
    top = tmp_path / "source"
    (top / "empty").mkdir(parents=True)
    (top / "small").write_bytes(b"small" * 50)
    (top / "nothing").touch()
    (top / "link").symlink_to("small")
    return top


async def read(data, target, step=100_000):
    async def stream():
        for start in range(0, len(data), step):
            yield data[start : start + step]

    reader = export.Reader(stream())
    about = await reader.read_header()
    await reader.unpack({"tree": target})
    return about


async def test_a_tree_comes_back_and_others_are_passed_over(source, tmp_path):
    (source / "large").write_bytes(pages(1, 600) + bytes(5 << 20) + b"end")
    trees = {"other": export.Source.at(source / "large"), "tree": export.Source.at(source)}
    data = b"".join(export.write({"a": 1}, trees))
    assert await read(data, tmp_path / "copy") == {"a": 1}
    assert durable.digest(tmp_path / "copy") == durable.digest(source)


async def test_every_cut_and_every_flipped_byte_is_refused(source, tmp_path):
    data = b"".join(export.write({}, {"tree": export.Source.at(source)}))
    for place in range(len(data)):
        with pytest.raises(TorporError) as caught:
            await read(data[:place], tmp_path / "copy")
        assert caught.value.code == ("export_cut_off" if place >= len("torpor-export") else "not_an_export")
        with pytest.raises(TorporError) as caught:
            await read(data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :], tmp_path / "copy")
        assert caught.value.code in ("export_damaged", "export_cut_off", "not_an_export")
    with pytest.raises(DamagedError, match="more after its end"):
        await read(data + b"\n", tmp_path / "copy")


@pytest.mark.parametrize("data", [b"", b"PK\x03\x04" + bytes(100), b"hello\r\n" * 100])
async def test_a_foreign_file_is_refused(data, tmp_path):
    with pytest.raises(InvalidError, match="not written by `torpor export`"):
        await read(data, tmp_path / "copy")


async def test_a_newer_export_is_refused_by_name(tmp_path):
    with pytest.raises(DamagedError, match="export format version 2"):
        await read(codec.frame("export", 2, b"anything"), tmp_path / "copy")


TOP = ["", "folder", 0, ""]


@pytest.mark.parametrize(
    "rows",
    [
        [],
        [["", "link", 0, "elsewhere"]],
        [TOP, ["../outside", "file", 0, ""]],
        [TOP, ["..", "folder", 0, ""]],
        [TOP, ["/absolute", "file", 0, ""]],
        [TOP, ["a", "link", 0, ".."], ["a/through", "file", 0, ""]],
        [TOP, ["a", "link", 0, "../outside"], ["a", "file", 0, ""]],
        [TOP, ["a", "device", 0, ""]],
        [TOP, ["a", "file", -1, ""]],
        [TOP, ["a", "file", "1", ""]],
        [TOP, ["a\0", "file", 0, ""]],
        [TOP, ["\ud800", "file", 0, ""]],
        [TOP, ["a" * 300, "file", 0, ""]],
    ],
)
async def test_a_malformed_list_of_files_is_refused_before_anything_is_written(rows, tmp_path):
    header = json.dumps({"about": {}, "trees": {"tree": rows}}).encode()
    with pytest.raises(DamagedError, match="header is malformed"):
        await read(codec.frame("export", 1, header), tmp_path / "copy")
    assert list(tmp_path.iterdir()) == []
