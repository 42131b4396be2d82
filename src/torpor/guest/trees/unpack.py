"""Unpacks an untrusted tar stream. No name or link in it can lead a write out of the root."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Generator
from typing import TypeVar

from . import tar
from .tar import Member, Parts
from .walk import closing, finish, open_folder, remove, try_lstat

_T = TypeVar("_T")
Reading = Generator[None, None, _T]  # yields when it needs more input

MAX_RECORDS = 4 << 20
MAX_EXTENTS = 1 << 20
_DEVICES = {tar.CHARACTER: stat.S_IFCHR, tar.BLOCK_DEVICE: stat.S_IFBLK}


class Cursor:
    """Opens folders below a root one part at a time, never through a link."""

    def __init__(self, root: bytes) -> None:
        self._parts: list[bytes] = []
        self._open = [open_folder(root)]

    def close(self) -> None:
        while self._open:
            os.close(self._open.pop())

    def go(self, parts: Parts, made: list[Parts] | None = None) -> int:
        """Open a folder until the next call. With `made`, missing folders are made and listed there."""
        while tuple(self._parts) != parts[: len(self._parts)]:
            self._parts.pop()
            os.close(self._open.pop())
        for name in parts[len(self._parts) :]:
            if made is not None and not try_lstat(name, self._open[-1]):
                os.mkdir(name, 0o700, dir_fd=self._open[-1])
                made.append((*self._parts, name))
            try:
                self._open.append(open_folder(name, self._open[-1]))
            except OSError as error:
                if error.errno not in (errno.ELOOP, errno.ENOTDIR):
                    raise
                raise tar.malformed(f"a name leads through {name!r}, which is not a folder") from error
            self._parts.append(name)
        return self._open[-1]


class Unpacker:
    """Unpacks a tar fed in pieces of any size. `finish_folders` sets the folders' modes and times last.

    What is made belongs to `owner`. Without one it belongs to this process, and loses set-id bits.
    """

    max_folder_bytes: float = 256 << 20  # of memory, for folders awaiting `finish_folders`

    def __init__(self, root: bytes, owner: tuple[int, int] | None = None) -> None:
        self.root, self.owner = root, owner
        self.folders: dict[Parts, Member] = {}
        self.files = self.size = 0
        self._folder_bytes = 0
        self._cursor = Cursor(root)
        self._input = memoryview(b"")
        self._complete = False
        self._reader = self._read()

    def feed(self, data: bytes) -> None:
        self._input = memoryview(data)
        next(self._reader, None)

    def check_complete(self) -> None:
        if not self._complete:
            raise tar.malformed("it is cut short")

    def close(self) -> None:
        self._reader.close()
        self._cursor.close()

    def finish_folders(self, root: bytes) -> Generator[None, None, None]:
        with contextlib.closing(Cursor(root)) as cursor:
            for parts in sorted(self.folders, reverse=True):
                self.apply_metadata(cursor.go(parts), self.folders[parts])
                yield

    def begin(self, records: dict[bytes, bytes]) -> None:
        """Handle a global header."""

    def admit(self, member: Member) -> bool:
        """Whether to make this member."""
        member.xattrs = {}
        return member.kind not in _DEVICES

    def owner_of(self, member: Member) -> tuple[int, int] | None:
        return self.owner

    def write(self, descriptor: int, data: memoryview, offset: int) -> None:
        while data:
            count = os.pwrite(descriptor, data, offset)
            data, offset = data[count:], offset + count

    def apply_metadata(self, descriptor: int, member: Member) -> None:
        if owner := self.owner_of(member):
            os.fchown(descriptor, *owner)
        os.fchmod(descriptor, member.mode if owner else member.mode & 0o1777)
        os.utime(descriptor, ns=(member.mtime_ns, member.mtime_ns))

    def folder(self, parts: Parts) -> int:
        made: list[Parts] = []
        descriptor = self._cursor.go(parts, made)
        for implied in made:
            self._remember(Member(implied, tar.FOLDER, 0o755, mtime_ns=os.fstat(descriptor).st_mtime_ns))
        return descriptor

    def _remember(self, member: Member) -> None:
        self._folder_bytes += 512 + sum(len(part) + 48 for part in member.parts)
        if self._folder_bytes > self.max_folder_bytes:
            raise tar.malformed("it holds too many folders; send it in parts")
        member.records, member.link = {}, b""
        self.folders[member.parts] = member

    def _take(self, limit: int) -> Reading[memoryview]:
        while not self._input:
            yield
        data, self._input = self._input[:limit], self._input[limit:]
        return data

    def _exactly(self, count: int) -> Reading[bytes]:
        data = bytearray()
        while len(data) < count:
            data += yield from self._take(count - len(data))
        return bytes(data)

    def _read(self) -> Reading[None]:
        records: dict[bytes, bytes] = {}
        held = 0
        while any(block := (yield from self._exactly(tar.BLOCK))):
            member = tar.decode(block, records)
            if member.kind in (tar.EXTENDED, tar.GLOBAL, tar.LONG_NAME, tar.LONG_LINK):
                if (held := held + member.size) > MAX_RECORDS:
                    raise tar.malformed("an extended header is over 4 MiB")
                body = yield from self._exactly(member.size)
                if member.kind == tar.GLOBAL:
                    self.begin(tar.decode_records(body))
                elif member.kind == tar.EXTENDED:
                    records |= tar.decode_records(body)
                else:
                    records[b"path" if member.kind == tar.LONG_NAME else b"linkpath"] = body.rstrip(b"\0")
            else:
                records, held = {}, 0
                unread = member.size
                if self.admit(member):
                    unread -= yield from self._make(member)
                while unread:
                    unread -= len((yield from self._take(unread)))
            yield from self._exactly(-member.size % tar.BLOCK)
        self._complete = True

    def _make(self, member: Member) -> Reading[int]:
        if not member.parts:
            if member.kind != tar.FOLDER:
                raise tar.malformed("its root is not a folder")
            self._remember(member)
            return 0
        parent, name = self.folder(member.parts[:-1]), member.parts[-1]
        former = try_lstat(name, parent)
        if former and not (stat.S_ISDIR(former.st_mode) and member.kind == tar.FOLDER):
            if member.parts in self.folders:
                raise tar.malformed(f"{name!r} is both a folder and a file")
            finish(remove(name, parent))
            former = None
        if member.kind == tar.FOLDER:
            if not former:
                os.mkdir(name, 0o700, dir_fd=parent)
            self._remember(member)
            return 0
        self.files += 1
        if member.kind == tar.FILE:
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW
            with closing(os.open(name, flags, 0o600, dir_fd=parent)) as descriptor:
                yield from self._fill(descriptor, member)
                self.apply_metadata(descriptor, member)
            return member.size
        if member.kind == tar.HARD_LINK:
            self._link(tar.split(member.link), name, parent)
        else:
            self._special(member, name, parent)
        return 0

    def _link(self, source: Parts, name: bytes, parent: int) -> None:
        with contextlib.closing(Cursor(self.root)) as cursor:
            try:
                folder, first = cursor.go(source[:-1]), b"".join(source[-1:])
                status = os.lstat(first, dir_fd=folder)
            except FileNotFoundError as error:
                raise tar.malformed(f"{name!r} is a hard link to nothing") from error
            os.link(first, name, src_dir_fd=folder, dst_dir_fd=parent, follow_symlinks=False)
        # gVisor's overlay gives a file to whoever links it, and so also clears its set-id bits.
        if os.geteuid() == 0:
            os.chown(name, status.st_uid, status.st_gid, dir_fd=parent, follow_symlinks=False)
            if stat.S_ISREG(status.st_mode):
                os.chmod(name, stat.S_IMODE(status.st_mode), dir_fd=parent)

    def _special(self, member: Member, name: bytes, parent: int) -> None:
        if member.kind == tar.SYMLINK:
            os.symlink(member.link, name, dir_fd=parent)
        elif member.kind == tar.FIFO:
            os.mkfifo(name, 0o600, dir_fd=parent)
        else:
            os.mknod(name, _DEVICES[member.kind], os.makedev(*member.device), dir_fd=parent)
        if owner := self.owner_of(member):
            os.chown(name, *owner, dir_fd=parent, follow_symlinks=False)
        if member.kind != tar.SYMLINK:
            os.chmod(name, member.mode & 0o777, dir_fd=parent)
        os.utime(name, ns=(member.mtime_ns, member.mtime_ns), dir_fd=parent, follow_symlinks=False)

    def _fill(self, descriptor: int, member: Member) -> Reading[None]:
        extents = [(0, member.size)] if member.sparse_size is None else (yield from self._extents(member))
        for offset, count in extents:
            while count:
                data = yield from self._take(count)
                self.write(descriptor, data, offset)
                offset, count, self.size = offset + len(data), count - len(data), self.size + len(data)
        if member.size:
            os.ftruncate(descriptor, member.size if member.sparse_size is None else member.sparse_size)

    def _extents(self, member: Member) -> Reading[list[tuple[int, int]]]:
        numbers: list[int] = []
        rest, left = b"", member.size
        while not numbers or len(numbers) <= 2 * numbers[0]:
            if (left := left - tar.BLOCK) < 0 or len(rest) > 20 or len(numbers) > 2 * MAX_EXTENTS:
                raise tar.malformed("a sparse file's map is damaged")
            *lines, rest = (rest + (yield from self._exactly(tar.BLOCK))).split(b"\n")
            numbers += map(tar.decimal, lines)
        if len(numbers) != 2 * numbers[0] + 1 or sum(numbers[2::2]) != left:
            raise tar.malformed("a sparse file's map is damaged")
        return list(zip(numbers[1::2], numbers[2::2], strict=True))
