"""Turns the files that a save wrote into a durable checkpoint. Everything here blocks."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import itertools
import json
import os
import platform
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from blake3 import blake3

from torpor import durable
from torpor.checkpoints import manifest
from torpor.checkpoints.chunks import recipes
from torpor.checkpoints.chunks.reading import ChunkedFile
from torpor.checkpoints.chunks.writing import Writer
from torpor.checkpoints.manifest import DETAILS, LAYER, File, Manifest
from torpor.checkpoints.mapped import MappedFiles

CHUNKED_BYTES = 64 << 10  # a smaller file stays as it is
_POLL_SECONDS = 0.005
_SPARE_BYTES = 1 << 30


@dataclasses.dataclass(frozen=True)
class Sealed:
    manifest: Manifest
    digest: str
    added_bytes: int  # that it shares with no earlier checkpoint


class Sealer:
    """Seals one folder. Close it after use, and before the folder is removed.

    `formers` are the folders of earlier checkpoints, the most alike first. Without `mapped`, or with `flat`,
    the files stay as they are.
    """

    def __init__(
        self,
        folder: Path,
        mapped: MappedFiles | None = None,
        formers: Sequence[Path] = (),
        *,
        flat: bool = False,
    ) -> None:
        self.folder, self._mapped, self._formers = folder, mapped, formers
        self._flat = flat or mapped is None
        self._threads = ThreadPoolExecutor(8)
        self._work: dict[str, Future[File]] = {}
        self._files: dict[str, File] = {}
        self._added: dict[str, int] = {}
        self._written, self._closed = threading.Event(), False

    def close(self) -> None:
        self._closed = True
        self._written.set()
        self._threads.shutdown(cancel_futures=True)

    def expect(self, names: Iterable[str], *, appended: bool) -> None:
        """Begin on files that a save is about to write. If it only appends, they are cut as they grow."""
        for name in names:
            self._work[name] = self._threads.submit(self._chunk_or_flush, name, appended=appended)

    @contextlib.contextmanager
    def writing(self, name: str, *others: Path) -> Iterator[Writer]:
        """Write a chunked file. It may share chunks with the `others` as well as with its former version."""
        formers = (folder / name for folder in self._formers if recipes.path_of(folder / name).exists())
        path = self.folder / name
        with contextlib.closing(Writer(path, [*itertools.islice(formers, 1), *others])) as writer:
            yield writer
            self._files[name] = File(size=writer.size, digest=writer.finish(writer.pieces), chunked=True)
        self._added[name] = writer.added_bytes
        if name == LAYER:
            self._note_mapped(name)

    def forget(self, *names: str) -> None:
        """Take back what has been written of these chunked files."""
        for name in names:
            self._files.pop(name, None)
            self._added.pop(name, None)
            for path in recipes.stored(self.folder / name):
                path.unlink(missing_ok=True)

    def finish(
        self, *, runtime: str, memory: bool, artifacts: Mapping[str, str], known: Mapping[str, File] = {}
    ) -> Sealed:
        """Store the files, flush them and add their manifest.

        `known` files are links to those of another checkpoint, and so need neither a flush nor a digest.
        """
        self._written.set()
        names = {name for name in os.listdir(self.folder) if not name.endswith(recipes.SUFFIXES)}
        details = json.loads((self.folder / DETAILS).read_bytes()) if DETAILS in names else {}
        for name in sorted(names - known.keys() - self._files.keys() - self._work.keys()):
            mapped = name == LAYER or name in details.get("mapped", ())
            self._work[name] = self._threads.submit(self._store_mapped if mapped else self._store, name)
        files = {name: work.result() for name, work in self._work.items()}
        own = manifest.cpu_features()
        made = Manifest(
            runtime=runtime,
            memory=memory,
            artifacts=dict(artifacts),
            machine=platform.machine(),
            cpu_features=[each for each in own if each in details.get("cpu_features", own)],
            files=dict(sorted({**known, **self._files, **files}.items())),
            details=details,
        )
        text = made.model_dump_json().encode()
        (self.folder / manifest.NAME).write_bytes(text)
        list(self._threads.map(durable.sync, (self.folder / manifest.NAME, self.folder, self.folder.parent)))
        return Sealed(made, blake3(text).hexdigest(), len(text) + sum(self._added.values()))

    def _store(self, name: str) -> File:
        small = (self.folder / name).stat().st_size < CHUNKED_BYTES
        return self._flush(name) if self._flat or small else self._chunk_or_flush(name)

    def _store_mapped(self, name: str) -> File:
        path = self.folder / name
        if self._mapped is not None and (found := self._mapped.find(path)):
            return self._mapped.share(found, path)
        if name == LAYER:  # it came in an import, or its copy is unknown: either way it is no checked one
            self._chunk(name)
            path.unlink()
            return self._files[name]
        file = self._flush(name) if self._flat else self._chunk_or_flush(name)
        if file.chunked and self._mapped is not None:
            self._note_mapped(name)
            self._mapped.add(path, file)
        else:
            file.used = min(file.size, path.stat().st_blocks * 512)
        return file

    def _note_mapped(self, name: str) -> None:
        path, file = self.folder / name, self._files[name]
        file.used = recipes.used(ChunkedFile(path, file.digest).pieces)
        if self._mapped is not None:
            self._mapped.trust(path, file)

    def _flush(self, name: str) -> File:
        path = self.folder / name
        with ThreadPoolExecutor(1) as flusher:  # the disk works while the CPU hashes
            flushed = flusher.submit(durable.sync, path)
            file = File(size=path.stat().st_size, digest=durable.digest(path))
        flushed.result()
        self._added[name] = min(file.size, path.stat().st_blocks * 512)
        return file

    def _chunk_or_flush(self, name: str, *, appended: bool = False) -> File:
        """Chunk a file. If the disk has no room for that, the flat file, which has its room, is kept."""
        try:
            self._chunk(name, appended=appended)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            self.forget(name)
            self._wait(lambda: False)
            return self._flush(name)
        return self._files[name]

    def _chunk(self, name: str, *, appended: bool = False) -> None:
        path = self.folder / name
        with self.writing(name) as writer:
            self._wait(lambda: appended and path.exists())
            with path.open("rb", buffering=0) as file:
                number = file.fileno()
                writer.add_file(number, lambda size: self._wait(lambda: self._may_read(number, size)))

    def _may_read(self, descriptor: int, size: int) -> bool:
        """Whether a growing file has reached this size, and the disk has room for both it and its chunks."""
        return os.fstat(descriptor).st_size >= size and durable.has_room(self.folder, _SPARE_BYTES)

    def _wait(self, ready: Callable[[], bool]) -> bool:
        """Wait until `ready`, or until the save has written everything, and say whether it has."""
        while not self._written.is_set() and not ready():
            self._written.wait(_POLL_SECONDS)
        if self._closed:
            raise InterruptedError("the save was given up")
        return self._written.is_set()
