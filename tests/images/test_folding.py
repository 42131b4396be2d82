"""A guest writes the tar that the daemon folds into a layer, so none may cost more than its size."""

import tracemalloc

import pytest

from torpor import config, toolchain
from torpor.guest.streams import CallError
from torpor.guest.trees import layer, tar
from torpor.images import erofs
from torpor.images.saved import changes
from torpor.images.saved.folding import Folding
from torpor.images.tree import folder


@pytest.fixture
def fold(tmp_path):
    def run(members, disk_mb=1024):
        (path := tmp_path / "tar").write_bytes(b"".join([layer.header(), *members, tar.END]))
        with path.open("rb") as file, erofs.opened(toolchain.ensure_base(config.cache()).path) as image:
            if (found := changes.read(file)) is None:
                return None
            folded = Folding(folder(), image, file, found, disk_mb)
            return folded.fits and b"".join(folded.rest())

    return run


def folders(count):
    return [tar.encode(tar.Member((b"%d" % number,), tar.FOLDER)) for number in range(count)]


def test_a_deep_path_takes_memory_by_its_length(fold):
    tracemalloc.start()
    try:
        assert b"a/" * 7999 in fold([tar.encode(tar.Member((b"a",) * 8000))])
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_folders_count_against_the_layers_share_of_the_disk(fold):
    assert fold(folders(1000), disk_mb=16)
    assert fold(folders(3000), disk_mb=16) is False


def test_too_many_members_are_left_unread(fold, monkeypatch):
    monkeypatch.setattr(changes, "MAX_MEMORY", 1 << 20)
    assert fold(folders(1000)) and fold(folders(2000)) is None


def test_a_repeated_member_is_refused(fold):
    with pytest.raises(CallError, match="twice"):
        fold([layer.opaque((b"usr",))] * 2)
