"""The flat copies of the files that guests map: a layer, or a microVM's memory and disk.

Such a file is large, stays the same over many checkpoints, and must exist for as long as a guest runs on it.
So there is one copy of each, in a folder of its own, and checkpoints and guests hold hard links to it. It
goes when they have all let go. Its recipe and packs are linked beside it, so that a guest's next checkpoint
can take them whatever has become of the checkpoint that the guest started from. Everything here blocks.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import threading
import time
from collections.abc import Callable
from pathlib import Path

from pydantic import BaseModel, ValidationError

from torpor import faults, sparse
from torpor.checkpoints.chunks import flat, recipes
from torpor.checkpoints.chunks.reading import ChunkedFile, FileDamagedError
from torpor.checkpoints.chunks.writing import Writer
from torpor.checkpoints.manifest import File

_ABOUT = ".about.json"
_TRUST_SECONDS = 3600  # for packs that have been read, and not written to since


class _About(BaseModel):
    name: str
    file: File
    image: str | None  # the digest of the image that it lies over


class MappedFile:
    def __init__(self, folder: Path, about: _About) -> None:
        self.path, self.file, self.image = folder / about.name, about.file, about.image
        self.lock = threading.Lock()
        self.checked: tuple[int, ...] = ()  # the copy's `_stamp` when it was last known to be right
        self.holds: ChunkedFile | None = None  # what a recycled copy is, until it has been mended

    def holders(self) -> int:
        try:
            return self.path.stat().st_nlink - 1
        except FileNotFoundError:
            return 0


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


class MappedFiles:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._lock = threading.Lock()
        self._by_inode: dict[int, MappedFile] = {}
        self._whole: dict[int, float] = {}  # when packs were last read, by a hash of their stamps
        for folder in root.glob("*"):
            try:
                found = MappedFile(folder, _About.model_validate_json((folder / _ABOUT).read_bytes()))
                if self._by_inode.setdefault(found.path.stat().st_ino, found) is not found:
                    raise FileExistsError
            except (OSError, ValidationError):  # nothing here is flushed
                shutil.rmtree(folder, ignore_errors=True)

    def __bool__(self) -> bool:
        return bool(self._by_inode)

    def find(self, link: Path) -> MappedFile | None:
        """The file that a hard link is one to."""
        with contextlib.suppress(FileNotFoundError):
            if (found := self._by_inode.get(link.stat().st_ino)) and found.path.samefile(link):
                return found
        return None

    def add(self, path: Path, file: File) -> None:
        """Take in the flat file at `path`, from which its chunks have just been cut."""
        with self._lock:
            if self.find(path):  # another guest's save was quicker
                return
            added = self._make(_About(name=path.name, file=file, image=None), lambda to: os.link(path, to))
            added.checked = _stamp(added.path)
            link_stored(path, added.path)

    def provide(self, path: Path, file: File, image: Path | None) -> MappedFile:
        """Put a link to a checked copy at `path`, beside the file's recipe and packs."""
        about = _About(name=path.name, file=file, image=image.name if image else None)
        with self._lock:
            if not (found := self.find(path)) or found.file.digest != file.digest:
                found = self._with_key(about) or self._recycled(about) or self._make(about, Path.touch)
                path.unlink(missing_ok=True)
                os.link(found.path, path)
        with found.lock:
            if found.checked != _stamp(found.path):  # which fails if the copy has been recycled meanwhile
                holds, found.holds = found.holds, None
                try:
                    flat.mend(found.path, ChunkedFile(path, file.digest), image, holds)
                except OSError:  # such as a full disk: let go, so that what was written is swept
                    path.unlink(missing_ok=True)
                    raise
                link_stored(path, found.path)
                found.checked = _stamp(found.path)
        return found

    def share(self, found: MappedFile, path: Path) -> File:
        """Give a new checkpoint the file's recipe and packs, at `path`."""
        with found.lock:
            self._repair(found)
            link_stored(found.path, path)
        return found.file

    def opened(self, found: MappedFile) -> ChunkedFile:
        with found.lock:
            self._repair(found)
            return ChunkedFile(found.path, found.file.digest)

    def _repair(self, found: MappedFile) -> None:
        """Make damaged packs, or a damaged recipe, anew from the copy that a guest is running on."""
        try:
            return self.check(found.path, found.file)
        except FileDamagedError:
            pass
        with contextlib.closing(Writer(found.path)) as writer, found.path.open("rb", buffering=0) as copy:
            try:
                former = ChunkedFile(found.path, found.file.digest)
            except FileDamagedError:
                writer.add_file(copy.fileno())
            else:
                writer.add_same(former, former.size)
            digest = writer.finish(writer.pieces)
        found.file = File(size=writer.size, digest=digest, chunked=True, used=recipes.used(writer.pieces))
        about = _About(name=found.path.name, file=found.file, image=found.image)
        found.path.with_name(_ABOUT).write_text(about.model_dump_json())

    def check(self, path: Path, file: File) -> None:
        """Like `ChunkedFile.check`, but packs that were read lately and not touched since are trusted."""
        if time.monotonic() - self._whole.get(self._signature(path, file), -_TRUST_SECONDS) >= _TRUST_SECONDS:
            ChunkedFile(path, file.digest).check()
            self.trust(path, file)

    def trust(self, path: Path, file: File) -> None:
        now = time.monotonic()
        with self._lock:
            self._whole = {key: at for key, at in self._whole.items() if now - at < _TRUST_SECONDS}
            self._whole[self._signature(path, file)] = now

    def distrust(self) -> None:
        """Read everything again before it is relied on, since damage has been found."""
        with self._lock:
            self._whole = {}
            for each in self._by_inode.values():
                each.checked = ()

    def sweep(self) -> None:
        """Remove the copies that nothing holds."""
        with self._lock:
            unused = {inode: each for inode, each in self._by_inode.items() if not each.holders()}
            for inode in unused:
                del self._by_inode[inode]
        for each in unused.values():
            shutil.rmtree(each.path.parent, ignore_errors=True)

    def _signature(self, path: Path, file: File) -> int:
        try:
            return hash((file.digest, *map(_stamp, recipes.stored(path))))
        except OSError as error:
            raise FileDamagedError(Path(error.filename), f"cannot be read ({error.strerror})") from error

    def _with_key(self, about: _About) -> MappedFile | None:
        alike = (each for each in self._by_inode.values() if each.file.digest == about.file.digest)
        same = (each for each in alike if (each.path.name, each.image) == (about.name, about.image))
        return next((each for each in same if each.path.exists()), None)

    def _recycled(self, about: _About) -> MappedFile | None:
        """Take over an unused copy over the same image. It is mostly the same, and so cheap to mend."""
        for spare in reversed(self._by_inode.values()) if about.image else ():
            if spare.image == about.image and not spare.holders() and not spare.lock.locked():
                with contextlib.suppress(OSError, FileDamagedError):
                    known = spare.checked == _stamp(spare.path)
                    holds = ChunkedFile(spare.path, spare.file.digest) if known else None
                    found = self._make(about, spare.path.rename)
                    found.holds = holds
                    shutil.rmtree(spare.path.parent, ignore_errors=True)
                    faults.point("copy-recycled")
                    return found
        return None

    def _make(self, about: _About, place: Callable[[Path], object]) -> MappedFile:
        self.root.mkdir(mode=0o700, exist_ok=True)
        (folder := self.root / secrets.token_hex(8)).mkdir()
        made = MappedFile(folder, about)
        try:
            (folder / _ABOUT).write_text(about.model_dump_json())
            place(made.path)
        except OSError:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        self._by_inode[made.path.stat().st_ino] = made
        return made


def link_stored(source: Path, target: Path) -> None:
    """Give `target` the recipe and packs of `source`, in place of any that it has."""
    for path in recipes.stored(target):
        path.unlink(missing_ok=True)
    for path in recipes.stored(source):
        sparse.link_or_copy(path, target.with_name(path.name))
