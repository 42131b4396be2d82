"""An archive with made-up checkpoints in it, for tests that need no sandbox."""

import math
import random
import secrets
from dataclasses import replace

from torpor import durable
from torpor.checkpoints.archive import fetch, gc, save, verify
from torpor.checkpoints.archive.location import Location
from torpor.checkpoints.archive.store import Archive
from torpor.checkpoints.chunks.chunker import PAGE


def pages(seed, count):
    return random.Random(seed).randbytes(count * PAGE)


class Depot:
    def __init__(self, folder, url=None, **options):
        self.folder, self.root = folder, folder / "archive"
        self.root.mkdir(parents=True, exist_ok=True)
        self.location = Location(url or f"file://{self.root}", str(folder / "index"), **options)
        self.contents = {}

    def move_to_another_host(self):
        self.location = replace(self.location, index_folder=str(self.scratch()))

    def scratch(self):
        return self.folder / secrets.token_hex(6)

    def chunk_store(self, project="main"):
        return Archive(self.location).chunk_store(project)

    def source(self, name, content):
        folder = self.scratch()
        folder.mkdir()
        (folder / "pages.img").write_bytes(content)
        self.contents[name] = content
        return save.Source("checkpoint", str(folder), {"pages.img": durable.digest(folder / "pages.img")})

    def save(self, name, content, project="main", **options):
        """Returns the bytes that it added."""
        with self.chunk_store(project) as chunk_store:
            save.save(chunk_store, name, [self.source(name, content)], {}, **options)
            return chunk_store.written_bytes

    def fetch(self, name, project="main"):
        target = self.scratch()
        with self.chunk_store(project) as chunk_store:
            fetch.fetch(chunk_store, fetch.find(chunk_store, name), {"checkpoint": target})
        return (target / "pages.img").read_bytes()

    def forget(self, name):
        del self.contents[name]
        with self.chunk_store() as chunk_store:
            chunk_store.bucket.delete(chunk_store.key("manifests", name))

    def collect(self, spare_since=math.inf, **options):
        with self.chunk_store() as chunk_store:
            return gc.collect(chunk_store, spare_since=spare_since, **options)

    def verify(self):
        with self.chunk_store() as chunk_store:
            return verify.verify(chunk_store, self.contents).damage

    def files(self, kind):
        return sorted((self.root / "projects/main" / kind).glob("[!.]*"))

    def stored(self):
        with self.chunk_store() as chunk_store:
            return sum(chunk_store.names("packs").values())

    def assert_whole(self):
        for name, content in self.contents.items():
            assert self.fetch(name) == content, name
        assert self.verify() == []
