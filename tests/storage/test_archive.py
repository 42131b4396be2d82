"""Saving and fetching, on a folder."""

import json
import shutil
from dataclasses import replace

import pytest
from support.chunk_stores import Depot, pages
from support.damage import flip

from torpor import durable
from torpor.checkpoints.archive import fetch, jobs, manifests, save
from torpor.checkpoints.archive.store import MARKER, Archive
from torpor.checkpoints.chunks import codec, packs
from torpor.checkpoints.chunks.chunker import PAGE
from torpor.errors import DamagedError, InvalidError, UnavailableError

KEY = "11" * 32


@pytest.mark.parametrize("key", [None, KEY])
@pytest.mark.parametrize(
    "content",
    [b"", b"x", bytes(3 * PAGE), bytes(PAGE) + pages(1, 300) + bytes(9 * PAGE) + pages(1, 300) + b"tail"],
    ids=["empty", "one byte", "zeros", "mixed"],
)
def test_what_is_saved_comes_back_on_another_host(tmp_path, small_packs, key, content):
    depot = Depot(tmp_path, key=key)
    depot.save("a", content)
    depot.move_to_another_host()
    depot.assert_whole()


def test_zeros_and_text_take_little_room(depot):
    assert depot.save("zeros", bytes(32 << 20)) < 2000
    text = b"".join(b"line %d of a long log\n" % number for number in range(200_000))
    assert depot.save("text", text) < len(text) / 5


def test_checkpoints_share_chunks_within_a_project_only(depot):
    memory = pages(1, 4096)
    first = depot.save("a", memory)
    assert (
        depot.save("b", pages(2, 3) + memory[: 100 * PAGE] + pages(3, 16) + memory[116 * PAGE :])
        < first * 0.04
    )
    depot.assert_whole()
    assert depot.save("a", memory, project="other") > len(memory)


def test_a_shared_folder_keeps_its_digest_and_is_stored_once(depot):
    top = depot.scratch()
    (top / "bin/empty").mkdir(parents=True)
    (top / "bin/pythön \udcff").write_bytes(pages(1, 50))
    (top / "bin/pythön \udcff").chmod(0o755)
    (top / "link").symlink_to("bin")
    digest, target = durable.digest(top), depot.scratch()
    for name in ("a", "b"):
        with depot.chunk_store() as chunk_store:
            save.save(chunk_store, name, [save.Source(digest, str(top), shared=True)], {"name": name})
        # The second save must not need to read it.
        shutil.rmtree(top, ignore_errors=True)
    with depot.chunk_store() as chunk_store:
        manifest = fetch.find(chunk_store, "b")
        fetch.fetch(chunk_store, manifest, {digest: target})
    assert (manifest.about, durable.digest(target)) == ({"name": "b"}, digest)
    assert (target / "bin/pythön \udcff").stat().st_mode & 0o100
    assert len(depot.files("packs")) == 1


def test_a_damaged_local_copy_never_replaces_a_good_one(depot):
    depot.save("a", pages(1, 50))
    source = depot.source("a", pages(1, 50))
    flip(depot.folder / source.path / "pages.img")
    with (
        depot.chunk_store() as chunk_store,
        pytest.raises(DamagedError, match=r"pages\.img is not what was written"),
    ):
        save.save(chunk_store, "a", [source], {})
    assert depot.fetch("a") == pages(1, 50)


@pytest.mark.parametrize("key", [None, KEY])
@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize("harm", ["chunk", "table", "version", "cut", "empty", "gone"])
def test_damage_to_a_pack_is_named_with_whom_it_affects(tmp_path, key, cached, harm):
    depot = Depot(tmp_path, key=key)
    depot.save("a", pages(1, 200))
    (pack,) = depot.files("packs")
    depot.save("fork", pages(1, 200) + pages(2, 20))
    depot.save("apart", pages(3, 20))
    if harm in ("cut", "empty"):
        pack.write_bytes(pack.read_bytes()[: 300_000 if harm == "cut" else 0])
    elif harm == "gone":
        pack.unlink()
    else:
        flip(pack, {"chunk": 400_000, "table": 100, "version": 16}[harm])
    if not cached:
        depot.move_to_another_host()

    (damage,) = depot.verify()
    assert (damage.object, damage.checkpoints) == (f"projects/main/packs/{pack.name}", ["a", "fork"])
    if cached and harm in ("table", "version"):
        # This host still knows the table, so a collection can copy the chunks out.
        depot.collect()
        depot.assert_whole()
    else:
        with pytest.raises(DamagedError) as caught:
            depot.fetch("fork")
        assert caught.value.code == "archive_damaged"
        assert depot.fetch("apart") == pages(3, 20)


@pytest.mark.parametrize("key", [None, KEY])
def test_any_flipped_byte_in_a_manifest_is_found(tmp_path, key):
    depot = Depot(tmp_path, key=key)
    depot.save("a", pages(1, 10))
    (manifest,) = depot.files("manifests")
    for offset in range(0, manifest.stat().st_size, 4):
        flip(manifest, offset)
        with pytest.raises(DamagedError, match="manifests/a is damaged"):
            depot.fetch("a")
        assert [(each.object, each.checkpoints) for each in depot.verify()] == [
            ("projects/main/manifests/a", ["a"])
        ]
        flip(manifest, offset)
    depot.assert_whole()


def test_one_manifest_cannot_stand_in_for_another(depot):
    depot.save("a", pages(1, 10))
    depot.save("b", pages(2, 10))
    shutil.copy(*depot.files("manifests"))
    with pytest.raises(DamagedError, match="another checkpoint"):
        depot.fetch("b")


def test_a_save_does_not_rely_on_a_rotten_chunk_and_heals_those_that_did(depot):
    depot.save("old", pages(1, 200))
    flip(depot.files("packs")[0])
    depot.save("new", pages(1, 200))
    assert depot.fetch("new") == depot.fetch("old") == pages(1, 200)
    assert [each.checkpoints for each in depot.verify()] == [[]]
    depot.collect()
    depot.assert_whole()


def test_encryption_hides_content_names_and_descriptions(tmp_path):
    depot = Depot(tmp_path, key=KEY)
    content = pages(1, 1)
    with depot.chunk_store() as chunk_store:
        save.save(chunk_store, "a", [depot.source("a", content)], {"name": "payroll"})
    stored = b"".join(path.read_bytes() for path in depot.root.rglob("*") if path.is_file())
    for telltale in (content[:32], codec.Codec(None, "main").name(content), b"payroll", b"pages.img"):
        assert telltale not in stored
    assert KEY not in repr(depot.location)


@pytest.mark.parametrize(
    ("first", "second", "setting"),
    [(KEY, "22" * 32, "OPERATOR_KEY"), (KEY, None, "ARCHIVE_ENCRYPT"), (None, KEY, "ARCHIVE_ENCRYPT")],
)
def test_other_encryption_settings_are_refused_by_name(depot, first, second, setting):
    Archive(replace(depot.location, key=first)).check(writing=True)
    with pytest.raises(InvalidError, match=f"TORPOR_{setting}"):
        Archive(replace(depot.location, key=second)).check(writing=False)


@pytest.mark.parametrize(("module", "kind"), [(packs, "pack"), (manifests, "manifest")])
def test_a_newer_object_is_refused_by_name_and_never_collected(depot, monkeypatch, module, kind):
    with monkeypatch.context() as patch:
        patch.setattr(module, "VERSION", 7)
        depot.save("a", pages(1, 10))
    depot.move_to_another_host()
    for attempt in (lambda: depot.fetch("a"), depot.collect):
        with pytest.raises(DamagedError, match=f"{kind} format version 7") as caught:
            attempt()
        assert caught.value.code == "format_too_new"
    assert depot.files("packs")


def test_a_newer_archive_is_refused_by_name(depot):
    (depot.root / MARKER).write_text(json.dumps({"version": 2}))
    with pytest.raises(DamagedError, match="archive format version 2"):
        Archive(depot.location).check(writing=False)


def test_a_folder_that_is_gone_is_not_taken_for_an_empty_archive(depot):
    depot.save("a", pages(1, 10))
    depot.root.rename(depot.scratch())
    for attempt in (lambda: depot.fetch("a"), lambda: depot.save("b", b"b"), depot.collect, depot.verify):
        with pytest.raises(UnavailableError, match="TORPOR_ARCHIVE_URL"):
            attempt()
    assert not depot.root.exists()


def test_a_fetch_downloads_only_what_its_seed_lacks_or_has_damaged(depot, monkeypatch):
    depot.save("old", pages(1, 2000))
    depot.save("new", content := pages(2, 50) + pages(1, 2000) + pages(3, 2) * 500)
    seed, target, sizes = depot.scratch(), depot.scratch(), []
    with depot.chunk_store() as chunk_store:
        fetch.fetch(chunk_store, fetch.find(chunk_store, "old"), {"checkpoint": seed})
        flip(seed / "pages.img")
        get = chunk_store.bucket.get
        monkeypatch.setattr(
            chunk_store.bucket, "get", lambda *asked: sizes.append(len(data := get(*asked))) or data
        )
        seeds = [("old", "checkpoint", str(seed))]
        fetch.fetch(chunk_store, fetch.find(chunk_store, "new"), {"checkpoint": target}, seeds=seeds)
    assert (target / "pages.img").read_bytes() == content
    assert 50 * PAGE < sum(sizes) < 300 * PAGE


async def test_a_ruined_index_is_built_again(depot):
    depot.save("a", pages(1, 10))
    (depot.folder / "index/main.v1.sqlite").write_bytes(pages(2, 10))
    target = depot.scratch()
    await jobs.run(depot.location, "fetch", project="main", name="a", targets={"checkpoint": str(target)})
    assert (target / "pages.img").read_bytes() == pages(1, 10)
