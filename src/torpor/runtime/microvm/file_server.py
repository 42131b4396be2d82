"""The host's side of a microVM's volumes. `torpor.guest.machine.fuse` makes the calls.

Its process has the volumes, and nothing else, as its root. So the host's kernel keeps every path and link
that a guest sends inside them, and keeps the read-only ones so. `jail` loads this file: it imports nothing
of Torpor's.
"""

import contextlib
import ctypes
import errno
import json
import os
import stat
import struct
from collections.abc import Iterator
from typing import Any, BinaryIO

_LENGTHS = struct.Struct("<II")  # of a message's JSON, and of the raw bytes after it
_MAX_TEXT, _MAX_DATA, _MAX_OPEN = 1 << 16, 1 << 20, 512
_OWNER = "user.torpor.owner"  # as in `torpor.runtime.owners`, for a user namespace with one uid
_SAFELY = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
_HERE, _NO_REPLACE_OR_EXCHANGE = -100, 3

Handle = list[int] | None  # a number of the guest's choice, and an access mode

_libc = ctypes.CDLL(None, use_errno=True)


def _volume_of(path: str) -> str:
    """The volume that the path resolves to, which need not be the one that it begins with."""
    return os.path.realpath(path, strict=True).split("/")[1]


class FileServer:
    def __init__(self, real_owners: bool, quota: Any, shares: Any, ledgers: dict[str, str]) -> None:
        """`quota` and `shares` are those modules, and `ledgers` has one for each writable volume's name."""
        self._real_owners, self._quota, self._shares = real_owners, quota, shares
        self._share_owners = shares.Owners(".")
        self._quotas = {name: quota.Quota(ledger, f"/{name}") for name, ledger in ledgers.items()}
        self._open: dict[int, int] = {}
        self._volumes: dict[int, str] = {}  # by descriptor
        self._data = b""  # what came with the call

    def serve(self, reader: BinaryIO, writer: BinaryIO) -> None:
        """Answer calls until the guest ends or breaks the framing."""
        while len(head := reader.read(_LENGTHS.size)) == _LENGTHS.size:
            text_size, data_size = _LENGTHS.unpack(head)
            if text_size > _MAX_TEXT or data_size > _MAX_DATA:
                return
            text, self._data = reader.read(text_size), reader.read(data_size)
            try:
                name, *arguments = json.loads(text)
                code, result = 0, getattr(self, f"do_{name}")(*arguments)
            except OSError as error:
                code, result = error.errno or errno.EIO, None
            except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
                code, result = errno.EINVAL, None
            result, data = (None, result) if isinstance(result, bytes) else (result, b"")
            text = json.dumps([code, result]).encode()
            writer.write(_LENGTHS.pack(len(text), len(data)) + text + data)
            writer.flush()

    def _descriptor(self, path: str, handle: list[int]) -> int:
        """The descriptor for a handle.

        After a restore there is none, so the file is opened again by its name.
        """
        number, access = map(int, handle)
        if (descriptor := self._open.pop(number, None)) is None:
            if not path:
                raise OSError(errno.ESTALE, "")
            volume = _volume_of(path)
            self._volumes[descriptor := os.open(path, access & os.O_ACCMODE | _SAFELY)] = volume
            if len(self._open) >= _MAX_OPEN:
                os.close(self._open.pop(next(iter(self._open))))
        self._open[number] = descriptor
        return descriptor

    def _charge(self, volume: str, size: int) -> None:
        if volume in self._quotas:
            held = (each for each in self._open.values() if self._volumes[each] == volume)
            self._quotas[volume].charge(size, lambda: map(os.fstat, held))

    def _grow(self, file: str | int, end: int) -> None:
        volume = self._volumes[file] if isinstance(file, int) else _volume_of(file)
        self._charge(volume, self._quota.growth(os.stat(file).st_size, end))

    def _file(self, path: str, handle: Handle) -> str | int:
        """The handle's descriptor, or else the path.

        The path also serves when a fork holds a file for writing on a volume that it can only read.
        """
        try:
            return self._descriptor(path, handle) if handle else os.fspath(path)
        except OSError as error:
            if error.errno != errno.EROFS:
                raise
            return os.fspath(path)

    def _share_of(self, file: str | int) -> str | None:
        """The share that a file is in, if any. A link counts where it is, and not where it leads."""
        if not self._share_owners:
            return None
        if isinstance(file, int):
            volume = self._volumes[file]
        else:
            volume = _volume_of(os.path.dirname(file) if os.path.islink(file) else file)
        return volume if volume in self._share_owners else None

    def _check_mode(self, mode: int) -> None:
        """Keep setuid files out of shares. Volumes get none either, since a link can change after a check."""
        if self._share_owners:
            self._shares.refuse_special_bits(mode)

    def do_open(self, path: str, handle: list[int]) -> None:
        self._descriptor(path, handle)

    def do_stat(self, path: str, handle: Handle = None) -> list[int]:
        file = self._file(path, handle)
        found = os.stat(file, follow_symlinks=isinstance(file, int))
        owner = [found.st_uid, found.st_gid]
        if share := self._share_of(file):
            owner = list(self._share_owners.of(share))
        elif not self._real_owners:
            with contextlib.suppress(OSError, ValueError):
                uid, gid = os.getxattr(file, _OWNER, follow_symlinks=isinstance(file, int)).split(b":")
                owner = [int(uid), int(gid)]
        times = found.st_atime_ns, found.st_mtime_ns, found.st_ctime_ns
        return [found.st_ino, found.st_mode, found.st_nlink, *owner, found.st_size, found.st_blocks, *times]

    def do_change(self, path: str, handle: Handle, *changes: int | None) -> list[int]:
        mode, uid, gid, size, atime, mtime = changes
        file = self._file(path, handle)
        _, kind, _, old_uid, old_gid, _, _, old_atime, old_mtime, _ = self.do_stat(path, handle)
        if uid is not None or gid is not None:
            owner = old_uid if uid is None else uid, old_gid if gid is None else gid
            if not (share := self._share_of(file)):
                self._own(file, kind, *owner)
            elif path == f"/{share}":
                self._share_owners.change(share, *owner)
        if mode is not None and stat.S_ISDIR(kind):
            os.chmod(
                file if isinstance(file, int) else f"{file}/", stat.S_IMODE(mode)
            )  # only if it still is one
        elif mode is not None and not stat.S_ISLNK(kind):
            self._check_mode(mode)
            os.chmod(file, stat.S_IMODE(mode))
        if size is not None:
            self._grow(resized := file if handle and handle[1] != os.O_RDONLY else os.fspath(path), size)
            os.truncate(resized, size)
        if atime is not None or mtime is not None:
            times = old_atime if atime is None else atime, old_mtime if mtime is None else mtime
            os.utime(file, ns=times, follow_symlinks=isinstance(file, int))
        return self.do_stat(path, handle)

    def _own(self, file: str | int, kind: int, uid: int, gid: int) -> None:
        if self._real_owners:
            os.chown(file, uid, gid, follow_symlinks=isinstance(file, int))
        elif stat.S_ISREG(kind) or stat.S_ISDIR(kind):  # no other kind can have the attribute
            os.setxattr(file, _OWNER, b"%d:%d" % (uid, gid))

    def do_make(self, path: str, mode: int, uid: int, gid: int, target: str) -> list[int]:
        self._charge(volume := _volume_of(os.path.dirname(path.rstrip("/"))), self._quota.BLOCK)
        if stat.S_ISDIR(mode):
            os.mkdir(path, stat.S_IMODE(mode))
        elif stat.S_ISLNK(mode):
            os.symlink(target, path)
        elif stat.S_IFMT(mode) in (stat.S_IFREG, stat.S_IFIFO, stat.S_IFSOCK):
            self._check_mode(mode)
            os.mknod(path, mode)
        else:
            raise OSError(errno.EPERM, "")
        if volume not in self._share_owners:
            _, folder_mode, _, _, folder_gid, *_ = self.do_stat(os.path.dirname(path))
            self._own(path, mode, uid, folder_gid if folder_mode & stat.S_ISGID else gid)
        elif self._real_owners:
            top = os.stat(f"/{volume}")
            self._own(path, mode, top.st_uid, top.st_gid)
        return self.do_stat(path)

    def do_link(self, source: str, path: str) -> list[int]:
        self._charge(_volume_of(os.path.dirname(path.rstrip("/"))), self._quota.BLOCK)
        os.link(source, path, follow_symlinks=False)
        return self.do_stat(path)

    def do_rename(self, source: str, path: str, flags: int) -> None:
        if flags & ~_NO_REPLACE_OR_EXCHANGE:
            raise OSError(errno.EINVAL, "")
        if _libc.renameat2(_HERE, os.fsencode(source), _HERE, os.fsencode(path), flags):
            raise OSError(ctypes.get_errno(), "")

    def do_unlink(self, path: str) -> None:
        os.unlink(path)

    def do_rmdir(self, path: str) -> None:
        os.rmdir(path)

    def do_readlink(self, path: str) -> str:
        return os.readlink(path)

    def do_list(self, path: str) -> list[tuple[str, int, int]]:
        def kind(entry: os.DirEntry[str]) -> int:
            if entry.is_dir(follow_symlinks=False):
                return stat.S_IFDIR >> 12
            return stat.S_IFREG >> 12 if entry.is_file(follow_symlinks=False) else 0

        own = [(name, os.lstat(f"{path}/{name}").st_ino, stat.S_IFDIR >> 12) for name in (".", "..")]
        with os.scandir(os.fspath(path)) as entries:
            return [*own, *((entry.name, entry.inode(), kind(entry)) for entry in entries)]

    def do_read(self, path: str, handle: list[int], offset: int, size: int) -> bytes:
        with self._opened(path, handle) as descriptor:
            return os.pread(descriptor, min(size, _MAX_DATA), offset)

    def do_write(self, path: str, handle: list[int], offset: int) -> int:
        self._grow(descriptor := self._descriptor(path, handle), offset + len(self._data))
        return os.pwrite(descriptor, self._data, offset)

    def do_fsync(self, path: str, handle: Handle) -> None:
        with self._opened(path, handle) as descriptor:
            os.fsync(descriptor)

    @contextlib.contextmanager
    def _opened(self, path: str, handle: Handle) -> Iterator[int]:
        file = self._file(path, handle)
        descriptor = os.dup(file) if isinstance(file, int) else os.open(file, _SAFELY)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def do_close(self, number: int) -> None:
        if number in self._open:
            os.close(self._open.pop(number))

    def do_statfs(self, path: str) -> list[Any]:
        found = os.statvfs(os.fspath(path))
        counts = found.f_blocks, found.f_bfree, found.f_bavail, found.f_files, found.f_ffree
        return [*counts, found.f_bsize, found.f_namemax, found.f_frsize]
