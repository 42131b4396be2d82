"""A server for SFTP version 3, with OpenSSH's extensions, on standard input and output.

It runs inside the sandbox as the session's user, on the guest agent's Python 3.11, so it imports only the
standard library. The protocol is in draft-ietf-secsh-filexfer-02, and in the file PROTOCOL of OpenSSH.
"""

import errno
import functools
import itertools
import os
import stat
import struct
import sys
import time
from collections.abc import Callable, Iterator

INIT, VERSION, EXTENDED = 1, 2, 200
STATUS, HANDLE, DATA, NAME, ATTRS, EXTENDED_REPLY = 101, 102, 103, 104, 105, 201
OK, EOF, NO_SUCH_FILE, PERMISSION_DENIED, FAILURE, BAD_MESSAGE, UNSUPPORTED = 0, 1, 2, 3, 4, 5, 8
HAS_SIZE, HAS_OWNER, HAS_MODE, HAS_TIMES = 1, 2, 4, 8

MAX_PACKET = 256 << 10
MAX_DATA = MAX_PACKET - 1024
_NAMES_AT_ONCE = 200
_OPEN_FLAGS = {4: os.O_APPEND, 8: os.O_CREAT, 16: os.O_TRUNC, 32: os.O_EXCL}
_STATUS_OF = {
    **dict.fromkeys((errno.ENOENT, errno.ENOTDIR, errno.ELOOP), NO_SUCH_FILE),
    **dict.fromkeys((errno.EPERM, errno.EACCES), PERMISSION_DENIED),
}

Reply = tuple[int, bytes]
Attributes = dict[int, tuple[int, ...]]

_files: dict[bytes, int] = {}
_folders: dict[bytes, Iterator[tuple[bytes, os.stat_result]]] = {}
_handles = (b"%d" % number for number in itertools.count())


class Request:
    """The fields of a request, which are read in turn."""

    def __init__(self, packet: bytes) -> None:
        self._packet, self._at = packet, 0

    def numbers(self, layout: str) -> tuple[int, ...]:
        values = struct.unpack_from(f">{layout}", self._packet, self._at)
        self._at += struct.calcsize(f">{layout}")
        return values

    def string(self) -> bytes:
        (size,) = self.numbers("I")
        self._at += size
        if self._at > len(self._packet):
            raise ValueError("a string goes past the end of its request")
        return self._packet[self._at - size : self._at]

    def file(self) -> int:
        return _files[self.string()]

    def attributes(self) -> Attributes:
        (flags,) = self.numbers("I")
        layouts = {HAS_SIZE: "Q", HAS_OWNER: "II", HAS_MODE: "I", HAS_TIMES: "II"}
        return {flag: self.numbers(layout) for flag, layout in layouts.items() if flags & flag}

    def mode(self, default: int) -> int:
        return stat.S_IMODE(self.attributes().get(HAS_MODE, (default,))[0])


def _string(data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + data


def _status(code: int, text: str) -> Reply:
    return STATUS, struct.pack(">I", code) + _string(text.encode()) + _string(b"en")


def _attributes(found: os.stat_result) -> bytes:
    times = (min(max(int(each), 0), 0xFFFFFFFF) for each in (found.st_atime, found.st_mtime))
    flags = HAS_SIZE | HAS_OWNER | HAS_MODE | HAS_TIMES
    return struct.pack(">IQIIIII", flags, found.st_size, found.st_uid, found.st_gid, found.st_mode, *times)


def _one_name(path: bytes) -> Reply:
    return NAME, struct.pack(">I", 1) + _string(path) * 2 + bytes(4)


@functools.cache
def _accounts(table: str) -> dict[bytes, bytes]:
    """Names by id. `pwd` and `grp` cannot work, since this C library is not the image's."""
    try:
        with open(table, "rb") as file:
            return {row[2]: row[0] for line in file if len(row := line.split(b":")) > 2}
    except OSError:
        return {}


def _long_name(name: bytes, found: os.stat_result) -> bytes:
    """A line of `ls -l`."""
    uid, gid = b"%d" % found.st_uid, b"%d" % found.st_gid
    owners = _accounts("/etc/passwd").get(uid, uid), _accounts("/etc/group").get(gid, gid)
    recent = 0 <= time.time() - found.st_mtime < 182 * 86400
    date = time.strftime("%b %e %H:%M" if recent else "%b %e  %Y", time.localtime(found.st_mtime)).encode()
    mode = stat.filemode(found.st_mode).encode()
    return b"%s %3d %-8s %-8s %8d %s %s" % (mode, found.st_nlink, *owners, found.st_size, date, name)


def _open(request: Request) -> Reply:
    path, (wanted,) = request.string(), request.numbers("I")
    access = {2: os.O_WRONLY, 3: os.O_RDWR}.get(wanted & 3, os.O_RDONLY)
    flags = access | sum(flag for bit, flag in _OPEN_FLAGS.items() if wanted & bit)
    descriptor = os.open(path, flags, request.mode(0o666))
    _files[handle := next(_handles)] = descriptor
    return HANDLE, _string(handle)


def _close(request: Request) -> None:
    if _folders.pop(handle := request.string(), None) is None:
        os.close(_files.pop(handle))


def _read(request: Request) -> Reply:
    file, (offset, size) = request.file(), request.numbers("QI")
    data = os.pread(file, min(size, MAX_DATA), offset)
    return (DATA, _string(data)) if data or not size else _status(EOF, "End of file")


def _write(request: Request) -> None:
    file, (offset,), data = request.file(), request.numbers("Q"), memoryview(request.string())
    while data:
        count = os.pwrite(file, data, offset)
        offset, data = offset + count, data[count:]


def _set(target: bytes | int, values: Attributes, *, follow: bool = True) -> None:
    if not (follow or os.path.islink(target)):
        follow = True
    if not follow and values.keys() & {HAS_SIZE, HAS_MODE}:
        raise NotImplementedError
    if HAS_SIZE in values:
        os.truncate(target, values[HAS_SIZE][0])
    if HAS_OWNER in values:  # before the mode, since it clears setuid
        os.chown(target, values[HAS_OWNER][0], values[HAS_OWNER][1], follow_symlinks=follow)
    if HAS_MODE in values:
        os.chmod(target, stat.S_IMODE(values[HAS_MODE][0]))
    if HAS_TIMES in values:
        os.utime(target, (values[HAS_TIMES][0], values[HAS_TIMES][1]), follow_symlinks=follow)


def _open_folder(request: Request) -> Reply:
    def entries(names: list[bytes]) -> Iterator[tuple[bytes, os.stat_result]]:
        for name in names:
            try:
                yield name, os.lstat(os.path.join(path, name))
            except FileNotFoundError:  # it has gone since
                continue

    path = request.string() or b"."
    _folders[handle := next(_handles)] = entries([b".", b"..", *os.listdir(path)])
    return HANDLE, _string(handle)


def _read_folder(request: Request) -> Reply:
    entries = [
        _string(name) + _string(_long_name(name, found)) + _attributes(found)
        for name, found in itertools.islice(_folders[request.string()], _NAMES_AT_ONCE)
    ]
    return (NAME, struct.pack(">I", len(entries)) + b"".join(entries)) if entries else _status(EOF, "No more")


def _rename(request: Request) -> None:
    """Rename without replacing. A client that means to replace uses `posix-rename`."""
    old, new = request.string(), request.string()
    if os.path.lexists(new):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
    os.rename(old, new)


def _expand(request: Request) -> Reply:
    path = request.string()
    if path.partition(b"/")[0] == b"~":
        path = os.environb.get(b"HOME", b"/") + path[1:]
    return _one_name(os.path.realpath(path))


def _space(target: bytes | int) -> Reply:
    found = os.statvfs(target)
    return EXTENDED_REPLY, struct.pack(">11Q", *found[:8], found.f_fsid, found.f_flag & 3, found.f_namemax)


# A handler that returns nothing has succeeded.
_HANDLERS: dict[int | bytes, Callable[[Request], Reply | None]] = {
    3: _open,
    4: _close,
    5: _read,
    6: _write,
    7: lambda request: (ATTRS, _attributes(os.lstat(request.string()))),
    8: lambda request: (ATTRS, _attributes(os.fstat(request.file()))),
    9: lambda request: _set(request.string(), request.attributes()),
    10: lambda request: _set(request.file(), request.attributes()),
    11: _open_folder,
    12: _read_folder,
    13: lambda request: os.unlink(request.string()),
    14: lambda request: os.mkdir(request.string(), request.mode(0o777)),
    15: lambda request: os.rmdir(request.string()),
    16: lambda request: _one_name(os.path.realpath(request.string())),
    17: lambda request: (ATTRS, _attributes(os.stat(request.string()))),
    18: _rename,
    19: lambda request: _one_name(os.readlink(request.string())),
    20: lambda request: os.symlink(request.string(), request.string()),  # in OpenSSH's order, not the draft's
    b"posix-rename@openssh.com": lambda request: os.rename(request.string(), request.string()),
    b"statvfs@openssh.com": lambda request: _space(request.string()),
    b"fstatvfs@openssh.com": lambda request: _space(request.file()),
    b"hardlink@openssh.com": lambda request: os.link(request.string(), request.string()),
    b"fsync@openssh.com": lambda request: os.fsync(request.file()),
    b"lsetstat@openssh.com": lambda request: _set(request.string(), request.attributes(), follow=False),
    b"limits@openssh.com": lambda _: (EXTENDED_REPLY, struct.pack(">4Q", MAX_PACKET, MAX_DATA, MAX_DATA, 0)),
    b"expand-path@openssh.com": _expand,
}


def _greeting() -> bytes:
    names = [name for name in _HANDLERS if isinstance(name, bytes)]
    offers = (_string(name) + _string(b"2" if b"statvfs" in name else b"1") for name in names)
    return struct.pack(">BI", VERSION, 3) + b"".join(offers)


@functools.cache
def _explain(reason: str) -> None:
    """Say once what the protocol has no code for, and OpenSSH's clients show only as "Failure"."""
    print(f"torpor: {reason}", file=sys.stderr, flush=True)


def _answer(kind: int, request: Request) -> Reply:
    try:
        if (handler := _HANDLERS.get(request.string() if kind == EXTENDED else kind)) is None:
            raise NotImplementedError
        return handler(request) or _status(OK, "Success")
    except NotImplementedError:
        return _status(UNSUPPORTED, "Operation unsupported")
    except KeyError:
        return _status(FAILURE, "No such handle")
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
            _explain(str(error.strerror))
        return _status(_STATUS_OF.get(error.errno or 0, FAILURE), str(error.strerror))
    except (ValueError, OverflowError, struct.error):
        return _status(BAD_MESSAGE, "Bad message")


def main() -> None:
    source, sink = sys.stdin.buffer, sys.stdout.buffer
    while len(head := source.read(4)) == 4:
        if not 5 <= (size := int.from_bytes(head)) <= MAX_PACKET:
            sys.exit(f"torpor: an SFTP request has {size} bytes, and at most {MAX_PACKET} are allowed")
        if len(packet := source.read(size)) < size:
            return
        kind, number = (request := Request(packet)).numbers("BI")
        if kind == INIT:
            sink.write(_string(_greeting()))
        else:
            kind, body = _answer(kind, request)
            sink.write(_string(struct.pack(">BI", kind, number) + body))
        sink.flush()


if __name__ == "__main__":
    main()
