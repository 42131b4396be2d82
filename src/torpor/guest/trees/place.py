"""Atomic writes of files and folders, so that a failed transfer leaves nothing half-written."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Generator, Iterator

from . import tar
from .pack import Packer
from .unpack import Unpacker
from .walk import Node, finish, remove, try_lstat, walk

Owner = tuple[int, int] | None

_MAX_IN_PLACE = 1 << 20


def os_error(number: int, path: bytes) -> OSError:
    return OSError(number, os.strerror(number), path)


def missing_folders(folder: bytes) -> tuple[bytes, list[bytes]]:
    """The nearest folder that exists, and those to make below it. `folder` is absolute."""
    missing: list[bytes] = []
    while not os.path.lexists(folder):
        missing.insert(0, folder)
        folder = os.path.dirname(folder)
    if not os.path.isdir(folder):
        raise os_error(errno.ENOTDIR, folder)
    return folder, missing


def unfinished_name(target: bytes) -> bytes:
    """A temporary path for `target`, on the same file system. It makes none of `target`'s folders."""
    name = b".torpor-%s-%s" % (b"put" if try_lstat(target) else b"new", os.urandom(8).hex().encode())
    return os.path.join(missing_folders(os.path.dirname(target))[0], name)


@contextlib.contextmanager
def folders_made(folder: bytes, owner: Owner) -> Iterator[None]:
    """Make a folder and those above it, and take them away again if the block fails."""
    with contextlib.ExitStack() as undo:
        for path in missing_folders(folder)[1]:
            os.mkdir(path)
            undo.callback(_remove_if_empty, path)
            if owner:
                os.chown(path, *owner)
                os.chmod(path, 0o755)
        yield
        undo.pop_all()


def _remove_if_empty(folder: bytes) -> None:
    with contextlib.suppress(OSError):
        os.rmdir(folder)


class IncomingFile:
    """A file that takes `target`'s place at `commit`, and until then leaves it alone."""

    def __init__(self, target: bytes, owner: Owner = None) -> None:
        self.target, self._owner = os.path.realpath(target), owner
        self.former = try_lstat(self.target)
        if self.former and stat.S_ISDIR(self.former.st_mode):
            raise os_error(errno.EISDIR, target)
        if self.former and not stat.S_ISREG(self.former.st_mode):
            raise os_error(errno.ELOOP if stat.S_ISLNK(self.former.st_mode) else errno.ENXIO, target)
        self._path = unfinished_name(self.target)
        self.descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)

    def feed(self, data: bytes) -> None:
        view = memoryview(data)
        while view:
            view = view[os.write(self.descriptor, view) :]

    def commit(self, mode: int | None, mtime_ns: int | None) -> None:
        """Replace the target. An existing file keeps its owner and, unless `mode` is given, its mode."""
        if os.geteuid() == 0 and (owner := self.former[4:6] if self.former else self._owner):
            os.fchown(self.descriptor, *owner)
        if mode is None:
            mode = stat.S_IMODE(self.former.st_mode) if self.former else 0o644
        os.fchmod(self.descriptor, mode)
        if mtime_ns is not None:
            os.utime(self.descriptor, ns=(mtime_ns, mtime_ns))
        with folders_made(os.path.dirname(self.target), self._owner):
            try:
                os.rename(self._path, self.target)
                self._path = b""
            except OSError as error:
                if error.errno != errno.EBUSY or os.fstat(self.descriptor).st_size > _MAX_IN_PLACE:
                    raise
                # A mounted file cannot be replaced. All of its new text is here by now.
                with open(self._path, "rb") as source, open(self.target, "r+b") as mounted:
                    mounted.write(source.read())
                    mounted.truncate()

    def close(self) -> None:
        os.close(self.descriptor)
        if self._path:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._path)


class IncomingFolder:
    """A tar that is unpacked aside, and merged into `target` once all of it has come."""

    def __init__(
        self, target: bytes, owner: Owner = None, reserved: bytes | None = None, keep_owners: bool = False
    ) -> None:
        self.target, self._reserved = os.path.realpath(target), reserved
        if os.path.lexists(self.target) and not os.path.isdir(self.target):
            raise os_error(errno.ENOTDIR, target)
        self._aside = unfinished_name(os.path.join(self.target, b"inside"))
        os.mkdir(self._aside, 0o700)
        self.unpacker = (_OwnerKeeper if keep_owners else Unpacker)(self._aside, owner)
        self.feed = self.unpacker.feed

    def commit(self) -> Iterator[None]:
        self.unpacker.check_complete()
        if os.path.isdir(self.target):
            yield from self._merge()
        else:
            root = tar.Member((), tar.FOLDER, 0o755, mtime_ns=os.stat(self._aside).st_mtime_ns)
            self.unpacker.folders.setdefault((), root)
            with folders_made(os.path.dirname(self.target), self.unpacker.owner):
                os.rename(self._aside, self.target)
        yield from self.unpacker.finish_folders(self.target)

    def discard(self) -> Iterator[None]:
        self.unpacker.close()
        yield from remove(self._aside)

    def _merge(self) -> Iterator[None]:
        # A link that the target already has is never followed: an earlier download may have planted it.
        shared: set[tar.Parts] = set()
        for node in walk(self._aside, enter=lambda node: node.parts in shared):
            path = os.path.join(self.target, *node.parts)
            if path == self._reserved:
                raise os_error(errno.EROFS, path)
            if former := try_lstat(path):
                if node.is_folder != stat.S_ISDIR(former.st_mode):
                    raise os_error(errno.ENOTDIR if node.is_folder else errno.EISDIR, path)
                if node.is_folder:
                    if not os.access(path, os.W_OK | os.X_OK):
                        raise os_error(errno.EROFS if os.geteuid() == 0 else errno.EACCES, path)
                    shared.add(node.parts)
                    self.unpacker.folders.pop(node.parts, None)
            yield
        for node in walk(self._aside, enter=lambda node: node.parts in shared):
            if node.parts not in shared:
                yield from move(
                    os.path.join(self._aside, *node.parts), os.path.join(self.target, *node.parts)
                )


class _OwnerKeeper(Unpacker):
    def owner_of(self, member: tar.Member) -> Owner:
        return (member.uid, member.gid) if os.geteuid() == 0 else None


class _Copier(_OwnerKeeper):
    def admit(self, member: tar.Member) -> bool:
        return True


def move(source: bytes, target: bytes) -> Generator[None, None, None]:
    """Rename or, between file systems, copy aside, rename and only then remove."""
    try:
        os.rename(source, target)
        yield
        return
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
    os.mkdir(aside := unfinished_name(target), 0o700)
    try:
        packer = Packer(exact=hasattr(os, "listxattr"))
        with contextlib.closing(_Copier(aside)) as copier:
            for node in walk(source):
                for piece in packer.add(Node((b"item", *node.parts), *node[1:])):
                    copier.feed(piece)
                    yield
            root = copier.folders.pop((b"item",), None)
            yield from copier.finish_folders(aside)
        os.rename(os.path.join(aside, b"item"), target)
        if root:  # only now, because a folder that is not writable cannot be moved
            copier.folders = {(): root}
            yield from copier.finish_folders(target)
    finally:
        finish(remove(aside))
    yield from remove(source)
