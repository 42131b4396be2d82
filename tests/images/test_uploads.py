"""An upload's digest is chosen by its caller, so it must reach no step of the cache."""

from torpor.images.cache import Blob, StepCache, key_of


def test_an_upload_neither_reads_nor_replaces_a_step(tmp_path):
    cache, key = StepCache(tmp_path / "cache"), key_of("cache mount", None)
    for name in ("step", "upload"):
        (tmp_path / name).write_text(name)
    (workspace := tmp_path / "work").mkdir()
    cache.put(key, Blob(tmp_path / "step", "0" * 64))
    assert cache.get_upload(key, workspace) is None
    cache.put_upload(Blob(tmp_path / "upload", key))
    assert cache.get(key, workspace).path.read_text() == "step"
    assert cache.get_upload(key, workspace).path.read_text() == "upload"
