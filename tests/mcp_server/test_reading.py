"""Ranges of lines, and searches. The many cases run the sandbox's program in this process."""

import os
import re
import tracemalloc

import pytest
from support.mcp_client import in_process

from torpor import Sandbox
from torpor.mcp import _scan
from torpor.mcp.toolbox import PAGE


async def test_a_model_searches_and_then_reads_around_the_match(home):
    sandbox = Sandbox.create(memory_mb=128)
    sandbox.files.write("app/it's $a.py", "\ufeffimport os\r\n\r\ndef caf\u00e9():\r\n    pass\r\n", mode=0)
    sandbox.files.write("slow.txt", "a" * 60 + "!")
    script = (
        "seq 200000 > huge; truncate -s 160M huge; printf '\\nlast\\n' >> huge; ln -s huge link; mkfifo fifo"
    )
    sandbox.exec(script, check=True)
    async with in_process(sandbox=sandbox.id) as model:
        found = await model("search_files", pattern=r"^DEF \w+\(\):$", ignore_case=True, glob="*.py")
        assert found == "app/it's $a.py:3:def caf\u00e9():\n"
        said = await model("read_file", path="app/it's $a.py", end_line=3)
        assert said == "1\timport os\n2\t\n3\tdef caf\u00e9():\n"
        assert await model("search_files", path="~/app") == "~/app/it's $a.py\n"

        said = await model("read_file", path="link", start_line=200002)  # larger than the sandbox's memory
        assert said == "200002\tlast\n[the file has 200002 lines]\n"
        said = await model("read_file", path="huge", start_line=150000)
        assert len(said) < PAGE + 100 and re.search(r"\n(\d+)\t\1\n.* next start_line=\d+ ", said)

        assert "stopped after" in await model("search_files", pattern="(a+)+$", path="slow.txt", timeout=0.5)
        assert "set literal" in await model.error("search_files", pattern="caf(")
        assert "file_not_found" in await model.error("search_files", pattern="x", path="none")
        assert "regular file" in await model.error("search_files", pattern="x", path="fifo")
        assert "is_a_folder" in await model.error("read_file", path="app", start_line=1)
        assert "before" in await model.error("read_file", path="huge", start_line=2, end_line=1)
        assert "not both" in await model.error("read_file", path="huge", start_line=2, offset=1)


@pytest.mark.parametrize("content", [b"", b"\n", b"a", b"a\n\nbb\r\nccc", b"\xef\xbb\xbfa\n\nbb\nccc\n"])
@pytest.mark.parametrize("block", [1, 3, 100])
def test_every_range_has_its_lines(tmp_path, monkeypatch, content, block):
    monkeypatch.setattr(_scan, "_BLOCK", block)
    (path := tmp_path / "file").write_bytes(content)
    whole = [f"{number}\t{line}" for number, line in enumerate(content.decode("utf-8-sig").splitlines(), 1)]
    end = f"[the file has {len(whole)} line{'' if len(whole) == 1 else 's'}]"
    for first in range(1, 7):
        assert list(_scan.lines(path, PAGE, first, None)) == [*whole[first - 1 :], end]
        for last in range(first, 7):
            assert list(_scan.lines(path, PAGE, first, last)) == whole[first - 1 : last] + [end] * (
                last > len(whole)
            )


def test_a_line_longer_than_a_page_goes_on_at_an_offset(tmp_path):
    (path := tmp_path / "file").write_text("a\n" + "\N{SNOWMAN}" * 10 + "\nz\n")
    assert list(_scan.lines(path, 10, 1, 3)) == ["1\ta", "[... more follows; next start_line=2 ...]"]
    assert list(_scan.lines(path, 10, 2, 3)) == [
        "2\t" + "\N{SNOWMAN}" * 3,
        "[... this line goes on at offset=11; next start_line=3 ...]",
    ]


def search(path, pattern=None, room=PAGE, shown=".", **options):
    defaults = {"glob": None, "literal": False, "ignore_case": False, "limit": 100}
    return list(_scan.search(str(path), room, shown, pattern, **defaults | options))


@pytest.fixture
def tree(tmp_path):
    for name in ("a.py", "b.js", "src/c.ts", "src/deep/d.py", "src/[e].js", "node_modules/f.js"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("one\ntwo(2)\n")
    os.symlink(".", tmp_path / "loop")
    return tmp_path


@pytest.mark.parametrize(
    ("glob", "names"),
    [
        ("*.py", "a.py src/deep/d.py"),
        ("**/*.py", "a.py src/deep/d.py"),
        ("./*.py", "a.py"),
        ("src/*", "src/[e].js src/c.ts"),
        ("src/**/*.{py,ts}", "src/c.ts src/deep/d.py"),
        ("[!a-c].??", "src/deep/d.py"),
        ("[[]e].js", "src/[e].js"),
    ],
)
def test_globs(tree, glob, names):
    assert search(tree, glob=glob) == [*names.split(), "[not searched unless given as path: node_modules]"]


def test_a_search_says_what_it_has_left_out(tree):
    assert search(tree / "node_modules", "two(2", literal=True, shown="node_modules") == [
        "node_modules/f.js:2:two(2)"
    ]
    assert search(tree / "a.py", "^one", shown="a.py") == ["a.py:1:one"]
    assert search(tree / "src", "three") == ["No matches."]
    assert len(search(tree / "src", "one", limit=3)) == 3
    assert "more than these 2 match" in search(tree / "src", "one", limit=2)[-1]
    assert "more than these 1 match" in search(tree / "src", "one", room=20)[-1]
    (tree / "src/deep/d.py").write_bytes(b"one\0")
    assert search(tree / "src/deep", "one") == ["No matches.", "[binary: d.py]"]


def test_a_huge_line_is_neither_held_nor_shown_whole(tmp_path):
    (tmp_path / "file").write_bytes(b"x" * 5000 + b"needle" + b"x" * (40 << 20) + b"\nneedle\n")
    tracemalloc.start()
    try:
        found = search(tmp_path, "needle")
        assert tracemalloc.get_traced_memory()[1] < 24 << 20
    finally:
        tracemalloc.stop()
    assert found == [
        f"file:1:...{'x' * 100}needle{'x' * 194}...",
        "file:2:needle",
        "[searched only in the first 4 MiB of a line: file]",
    ]
