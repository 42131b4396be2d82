"""The fuzzer's targets with no fuzzer: their seeds, fixed changes of those, and what it has found."""

import json
import random

import pytest
from fuzz import mutations, targets
from fuzz.targets import stored

from torpor.checkpoints.chunks.recipes import PIECE
from torpor.guest.trees import tar

TARGETS = targets.load()
DEEP = b"[" * 5000


def changed(name, old, new):
    (seed,) = TARGETS[name].seeds
    assert old in seed
    return name, seed.replace(old, new)


def tree(*lengths):
    rows = [["", "folder", 0, ""], ["a", "file", 2, ""], ["b", "file", 2, ""]]
    return json.dumps(rows).encode() + b"\n" + b"".join(PIECE.pack(b"n" * 32, each) for each in lengths)


FOUND = {
    "a negative size": changed("checkpoint_manifest", b'"used":5', b'"used":-1'),
    "a size that no column holds": changed("checkpoint_manifest", b'"size":5', b'"size":%d' % (1 << 64)),
    "a file with no name": changed("checkpoint_manifest", b'"pages"', b'""'),
    "a file outside its folder": changed("checkpoint_manifest", b'"pages"', b'"a/../.."'),
    "a number too large for a float": ("channel_messages", b'{"":1e999}'),
    "a manifest nested too deeply": ("archive_manifest", DEEP),
    "packs that are no list": changed("archive_manifest", b'["%s"]' % stored.NAME.encode(), b"0"),
    "settings that are no object": changed("archive_manifest", b'"about": {}', b'"about": 0'),
    "a tree nested too deeply": ("archive_tree", DEEP),
    "a piece in two files": ("archive_tree", tree(3, 1)),
    "a sparse file of an unknown kind": (
        "transfer_tar",
        tar.encode(tar.Member((b"a",), b"z", sparse_size=1)),
    ),
    "half of a surrogate pair": changed("export_header", b"x86_64", b"\\ud800"),
    "an infinite setting": changed("export_header", b'"extra": {}', b'"extra": {"a": 1e999}'),
}


@pytest.mark.parametrize("name", TARGETS)
def test_seeds_are_accepted(name):
    assert [seed for seed in TARGETS[name].seeds if not TARGETS[name].accepts(seed)] == []


@pytest.mark.parametrize("name", [n for n in TARGETS if n != "transfer_tar"])
def test_changed_seeds_are_accepted_or_properly_refused(name):
    """`transfer_tar` writes files, and so gets changed input only from a fuzzer with no privilege."""
    chance = random.Random(name)
    for seed in chance.choices(TARGETS[name].seeds, k=100):
        data = (chance.random() < 0.5 and mutations.with_value(seed, chance)) or mutations.with_word(
            seed, chance
        )
        TARGETS[name].accepts(data)  # a target holds its own assertions, and any other error escapes


@pytest.mark.parametrize("finding", FOUND)
def test_findings_are_refused(finding):
    name, data = FOUND[finding]
    assert not TARGETS[name].accepts(data)


def test_pieces_that_end_with_their_files_are_a_tree():
    assert TARGETS["archive_tree"].accepts(tree(1, 1, 2))
