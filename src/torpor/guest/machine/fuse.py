"""/.torpor/volumes: the kernel's FUSE requests, turned into calls by path to the host.

Debian's cloud kernel has no 9p, and virtiofs cannot work on privately mapped memory. The table of names is
kept here, and so in every checkpoint: the host needs to remember nothing across a restore.
Others may change a volume at any time, so the kernel is told to cache no name and no attribute.
"""

from __future__ import annotations

import errno
import itertools
import os
import stat
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from .port import exchange

_IN = struct.Struct("<IIQQIII4x")  # length, operation, unique, node, uid, gid, pid
_OUT = struct.Struct("<IiQ")
_ATTRIBUTES = struct.Struct("<3Q3q10I")
_SETATTR = struct.Struct("<I4xQQ8xqq8xII4xI4xII")
_MAX_IO_BYTES = 1 << 20  # bytes in one read or write
# ATOMIC_O_TRUNC is left out, so that a file can be opened again with the flags that it had.
_BIG_WRITES, _AUTO_INVAL_DATA, _MAX_PAGES = 1 << 5, 1 << 12, 1 << 22
_MODE, _UID, _GID, _SIZE, _ATIME, _MTIME = 1, 2, 4, 8, 16, 32
_FORGET, _BATCH_FORGET, _INTERRUPT = 2, 42, 36
_EXCHANGE = 2


class Node:
    def __init__(self, number: int, identity: tuple[int, int]) -> None:
        self.number, self.identity = number, identity  # the host's inode, and its kind
        self.place: tuple[Node, bytes] | None = None  # None for the root, and once it is removed
        self.lookups = 0
        self.handles: dict[int, int] = {}  # the access mode of each


class Request(NamedTuple):
    node: Node
    uid: int
    gid: int
    body: bytes

    def names(self, offset: int = 0) -> list[bytes]:
        return self.body[offset:].split(b"\0")

    def fields(self, layout: str) -> tuple[int, ...]:
        return struct.unpack_from(f"<{layout}", self.body)


def _attributes(status: list[int]) -> bytes:
    inode, mode, links, uid, gid, size, blocks, *times = status
    seconds, nanoseconds = zip(*(divmod(each, 10**9) for each in times), strict=True)
    return _ATTRIBUTES.pack(inode, size, blocks, *seconds, *nanoseconds, mode, links, uid, gid, 0, 65536, 0)


class Volumes:
    def __init__(self, fuse: int, port: int) -> None:
        self._fuse, self._port = fuse, port
        self._buffer = memoryview(bytearray(_MAX_IO_BYTES + 4096))
        self._numbers = itertools.count(2)
        self._nodes = {1: Node(1, (0, stat.S_IFDIR))}
        self._named: dict[tuple[Node, bytes], Node] = {}
        self._listings: dict[int, list[tuple[bytes, int, int]]] = {}
        self._operations: dict[int, Callable[[Request], bytes | None]] = {
            1: lambda r: self._entry(r, r.names()[0], self._call("stat", self._path(r.node, r.names()[0]))),
            3: lambda r: bytes(16) + _attributes(self._call("stat", *self._target(r.node))),
            4: self._set_attributes,
            5: lambda r: os.fsencode(self._call("readlink", self._path(r.node))),
            6: lambda r: self._make(r, r.names()[0], stat.S_IFLNK, os.fsdecode(r.names()[1])),
            8: lambda r: self._make(r, r.names(16)[0], r.fields("I")[0]),
            9: lambda r: self._make(r, r.names(8)[0], r.fields("I")[0] | stat.S_IFDIR),
            10: lambda r: self._remove(r, "unlink"),
            11: lambda r: self._remove(r, "rmdir"),
            12: lambda r: self._rename(r, 8, 0),
            13: self._link,
            14: self._open,
            15: self._read,
            16: self._write,
            17: lambda r: struct.pack("<5Q3I28x", *self._call("statfs", self._path(r.node))),
            18: self._release,
            20: lambda r: self._call("fsync", *self._target(r.node)),
            26: lambda r: struct.pack(
                "<4I2H2IH34x",
                *(
                    7,
                    31,
                    _MAX_IO_BYTES,
                    _BIG_WRITES | _AUTO_INVAL_DATA | _MAX_PAGES,
                    16,
                    12,
                    _MAX_IO_BYTES,
                    1,
                    _MAX_IO_BYTES // 4096,
                ),
            ),
            27: lambda r: struct.pack("<Q8x", next(self._numbers)),
            28: self._list,
            29: self._release,
            30: lambda r: self._call("fsync", *self._target(r.node)),
            45: lambda r: self._rename(r, 16, r.fields("QI")[1]),
        }

    def serve(self) -> None:
        """Serve one FUSE request."""
        size = os.readv(self._fuse, [self._buffer])
        _, operation, unique, number, uid, gid, _ = _IN.unpack_from(self._buffer)
        body = bytes(self._buffer[_IN.size : size])
        if operation == _FORGET:
            self._forget(number, *struct.unpack("<Q", body))
        elif operation == _BATCH_FORGET:
            for each in struct.iter_unpack("<QQ", body[8:]):
                self._forget(*each)
        elif operation != _INTERRUPT:
            code, answer = errno.ENOSYS, b""
            if handler := self._operations.get(operation):
                try:
                    code, answer = 0, handler(Request(self._nodes[number or 1], uid, gid, body)) or b""
                except OSError as error:
                    code = error.errno or errno.EIO
            os.writev(self._fuse, [_OUT.pack(_OUT.size + len(answer), -code, unique), answer])

    def _exchange(self, *message: Any, data: bytes = b"") -> tuple[Any, bytes]:
        (code, result), data = exchange(self._port, message, data)
        if code:
            raise OSError(code, "")
        return result, data

    def _call(self, *message: Any, data: bytes = b"") -> Any:
        return self._exchange(*message, data=data)[0]

    def _path(self, node: Node, *names: bytes) -> str:
        while node.place:
            node, name = node.place
            names = (name, *names)
        if node.number != 1:
            raise OSError(errno.ENOENT, "")
        return os.fsdecode(b"/" + b"/".join(names))

    def _target(self, node: Node, handle: int | None = None) -> tuple[str, list[int] | None]:
        """A node's path and open handle.

        The handle lets the host find or reopen a file that has lost its name.
        """
        if not node.handles:
            return self._path(node), None
        handle = handle if handle in node.handles else max(node.handles, key=node.handles.__getitem__)
        assert handle is not None
        return self._path(node) if node.place else "", [handle, node.handles[handle]]

    def _place(self, node: Node | None, place: tuple[Node, bytes]) -> None:
        if former := self._named.pop(place, None):
            former.place = None
        if node:
            node.place, self._named[place] = place, node

    def _entry(self, request: Request, name: bytes, status: list[int]) -> bytes:
        place, identity = (request.node, name), (status[0], stat.S_IFMT(status[1]))
        node = self._named.get(place)
        if node is None or node.identity != identity:
            node = Node(next(self._numbers), identity)
            self._nodes[node.number] = node
            self._place(node, place)
        node.lookups += 1
        return struct.pack("<Q32x", node.number) + _attributes(status)

    def _forget(self, number: int, count: int) -> None:
        node = self._nodes[number]
        node.lookups -= count
        if node.lookups <= 0 and number != 1:
            del self._nodes[number]
            if node.place:
                del self._named[node.place]

    def _set_attributes(self, request: Request) -> bytes:
        valid, handle, size, atime, mtime, atime_ns, mtime_ns, mode, uid, gid = _SETATTR.unpack_from(
            request.body
        )
        offered = {_MODE: mode, _UID: uid, _GID: gid, _SIZE: size}
        offered |= {_ATIME: atime * 10**9 + atime_ns, _MTIME: mtime * 10**9 + mtime_ns}
        changes = [value if valid & bit else None for bit, value in offered.items()]
        return bytes(16) + _attributes(self._call("change", *self._target(request.node, handle), *changes))

    def _make(self, request: Request, name: bytes, mode: int, target: str = "") -> bytes:
        status = self._call("make", self._path(request.node, name), mode, request.uid, request.gid, target)
        return self._entry(request, name, status)

    def _link(self, request: Request) -> bytes:
        source, name = self._nodes[request.fields("Q")[0]], request.names(8)[0]
        return self._entry(
            request, name, self._call("link", self._path(source), self._path(request.node, name))
        )

    def _remove(self, request: Request, how: str) -> None:
        self._call(how, self._path(request.node, name := request.names()[0]))
        self._place(None, (request.node, name))

    def _rename(self, request: Request, offset: int, flags: int) -> None:
        names = request.names(offset)
        old, new = (request.node, names[0]), (self._nodes[request.fields("Q")[0]], names[1])
        self._call("rename", self._path(*old), self._path(*new), flags)
        moved = self._named.pop(old, None)
        if flags & _EXCHANGE:
            self._place(self._named.pop(new, None), old)
        self._place(moved, new)

    def _open(self, request: Request) -> bytes:
        handle, access = next(self._numbers), request.fields("I")[0] & os.O_ACCMODE
        self._call("open", self._path(request.node), [handle, access])
        request.node.handles[handle] = access
        return struct.pack("<Q8x", handle)

    def _read(self, request: Request) -> bytes:
        handle, offset, size = request.fields("QQI")
        return self._exchange("read", *self._target(request.node, handle), offset, size)[1]

    def _write(self, request: Request) -> bytes:
        handle, offset = request.fields("QQ")
        count = self._call("write", *self._target(request.node, handle), offset, data=request.body[40:])
        return struct.pack("<I4x", count)

    def _release(self, request: Request) -> None:
        (handle,) = request.fields("Q")
        self._listings.pop(handle, None)
        if request.node.handles.pop(handle, None) is not None:
            self._call("close", handle)

    def _list(self, request: Request) -> bytes:
        handle, offset, max_bytes = request.fields("QQI")
        if not offset or handle not in self._listings:
            found = self._call("list", self._path(request.node))
            self._listings[handle] = [(os.fsencode(name), inode, kind) for name, inode, kind in found]
        listing, answer = self._listings[handle], bytearray()
        for index in range(offset, len(listing)):
            name, inode, kind = listing[index]
            entry = struct.pack("<QQII", inode, index + 1, len(name), kind) + name + bytes(-len(name) % 8)
            if len(answer) + len(entry) > max_bytes:
                break
            answer += entry
        return bytes(answer)
