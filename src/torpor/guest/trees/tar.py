"""PAX tar headers. `tarfile` pulls its input from a blocking file and cannot write sparse files."""

from __future__ import annotations

import re
import stat
import struct
from dataclasses import dataclass, field

from ..streams import CallError

Parts = tuple[bytes, ...]  # a path below the tree's root; () is the root

BLOCK = 512
END = bytes(2 * BLOCK)
FILE, HARD_LINK, SYMLINK, CHARACTER, BLOCK_DEVICE, FOLDER, FIFO = (b"%d" % n for n in range(7))
EXTENDED, GLOBAL, LONG_NAME, LONG_LINK = b"x", b"g", b"L", b"K"
KINDS = {  # by the type bits of a mode
    stat.S_IFREG: FILE,
    stat.S_IFDIR: FOLDER,
    stat.S_IFLNK: SYMLINK,
    stat.S_IFIFO: FIFO,
    stat.S_IFCHR: CHARACTER,
    stat.S_IFBLK: BLOCK_DEVICE,
}

_HEADER = struct.Struct("100s8s8s8s12s12s8sc100s8s64x8s8s155s12x")
_USTAR = b"ustar\x0000"
_XATTR = b"SCHILY.xattr."
_RECORD = re.compile(rb"(\d{1,9}) ([^=]+)=")
_TIME = re.compile(rb"(-?\d{1,18})(?:\.(\d*))?")


@dataclass
class Member:
    parts: Parts
    kind: bytes = FILE
    mode: int = 0
    uid: int = 0
    gid: int = 0
    mtime_ns: int = 0
    size: int = 0  # of the bytes that follow the header
    link: bytes = b""
    device: tuple[int, int] = (0, 0)
    xattrs: dict[bytes, bytes] = field(default_factory=dict)
    records: dict[bytes, bytes] = field(default_factory=dict)
    sparse_size: int | None = None  # the file's length, if its bytes begin with a map (GNU sparse 1.0)


def malformed(reason: str) -> CallError:
    return CallError("bad_archive", f"the tar stream is refused: {reason}")


def padding(size: int) -> bytes:
    return bytes(-size % BLOCK)


def split(path: bytes) -> Parts:
    parts = tuple(part for part in path.split(b"/") if part not in (b"", b"."))
    if path.startswith(b"/") or b".." in parts or b"\0" in path:
        raise malformed(f"the name {path[:200]!r} leads outside the target")
    return parts


def encode(member: Member) -> bytes:
    name = (b"/".join(member.parts) or b".") + (b"/" if member.kind == FOLDER else b"")
    records = {}
    if not (name + member.link).isascii() and not _is_utf8(name + b"/" + member.link):
        records[b"hdrcharset"] = b"BINARY"
    if member.sparse_size is not None:
        records[b"GNU.sparse.major"], records[b"GNU.sparse.minor"] = b"1", b"0"
        records[b"GNU.sparse.name"], records[b"GNU.sparse.realsize"] = name, b"%d" % member.sparse_size
        name = b"GNUSparseFile.0/file"
    elif len(name) > 100 or not name.isascii():
        records[b"path"] = name
    if len(member.link) > 100 or not member.link.isascii():
        records[b"linkpath"] = member.link
    if member.mtime_ns % 10**9 or member.mtime_ns < 0:
        records[b"mtime"] = b"-" * (member.mtime_ns < 0) + b"%d.%09d" % divmod(abs(member.mtime_ns), 10**9)
    for key, value in member.xattrs.items():
        records[_XATTR + key.replace(b"%", b"%25").replace(b"=", b"%3D")] = value
    return encode_records(EXTENDED, records | member.records) + _header(name, member)


def encode_file(member: Member, size: int, extents: list[tuple[int, int]]) -> bytes:
    """Encode the header and sparse map of a file whose data is in `extents`, each a start and an end."""
    table = b""
    if extents != [(0, size)] and size:
        member.sparse_size, ranges = size, [*extents, (size, size)]
        table = b"%d\n" % len(ranges) + b"".join(b"%d\n%d\n" % (a, b - a) for a, b in ranges)
        table += padding(len(table))
    member.size = len(table) + sum(end - start for start, end in extents)
    return encode(member) + table


def encode_records(kind: bytes, records: dict[bytes, bytes]) -> bytes:
    body = b""
    for key, value in records.items():
        line = b" %s=%s\n" % (key, value)
        body += b"%d%s" % (len(line) + len(str(len(line) + len(str(len(line))))), line)
    return body and _header(b"PaxHeader", Member((), kind, size=len(body))) + body + padding(len(body))


def decode_records(body: bytes) -> dict[bytes, bytes]:
    records, start = {}, 0
    while start < len(body):
        found = _RECORD.match(body, start)
        if not found or not found.end() < (end := start + int(found[1])) <= len(body):
            raise malformed("an extended header is damaged")
        records[found[2]], start = body[found.end() : end - 1], end
    return records


def decode(block: bytes, records: dict[bytes, bytes]) -> Member:
    """The member that a header describes, with the extended `records` that came before it."""
    name, mode, uid, gid, size, mtime, checksum, kind, link, magic, major, minor, prefix = _HEADER.unpack(
        block
    )
    if _parse(checksum) != sum(block) - sum(checksum) + 8 * 32:
        raise malformed("a header is damaged, or this is not an uncompressed tar")
    if kind in (EXTENDED, GLOBAL, LONG_NAME, LONG_LINK):
        return Member((), kind, size=_parse(size))
    name, prefix = name.partition(b"\0")[0], prefix.partition(b"\0")[0]
    if magic == _USTAR and prefix:
        name = prefix + b"/" + name
    member = Member(
        parts=split(records.get(b"GNU.sparse.name") or records.get(b"path") or name),
        kind=FILE if kind in (b"\0", b"7") else kind,
        mode=_parse(mode) & 0o7777,
        uid=(decimal(records[b"uid"]) if b"uid" in records else _parse(uid)) & 0xFFFFFFFF,
        gid=(decimal(records[b"gid"]) if b"gid" in records else _parse(gid)) & 0xFFFFFFFF,
        mtime_ns=_parse(mtime) % 2**40 * 10**9,
        size=decimal(records[b"size"]) if b"size" in records else _parse(size),
        link=records.get(b"linkpath", link).partition(b"\0")[0],
        device=(_parse(major) & 0xFFF, _parse(minor) & 0xFFFFF),
        xattrs={_xattr_name(k): v for k, v in records.items() if k.startswith(_XATTR)},
        records=records,
    )
    if time := _TIME.fullmatch(records.get(b"mtime", b"")):
        member.mtime_ns = int(time[1] + (time[2] or b"").ljust(9, b"0")[:9])
    if records.get(b"GNU.sparse.major") == b"1":
        member.sparse_size = decimal(records.get(b"GNU.sparse.realsize", b""))
    if (b"GNU.sparse.size" in records and member.sparse_size is None) or not FILE <= member.kind <= FIFO:
        raise malformed(f"{name!r} is of an unknown kind; make the tar with --format=pax")
    return member


def decimal(digits: bytes) -> int:
    if not digits.isdigit() or len(digits) > 18:
        raise malformed("a number is damaged")
    return int(digits)


def _xattr_name(key: bytes) -> bytes:
    return key.removeprefix(_XATTR).replace(b"%3D", b"=").replace(b"%25", b"%")


def _is_utf8(data: bytes) -> bool:
    return data.decode(errors="ignore").encode() == data


def _header(name: bytes, member: Member) -> bytes:
    block = _HEADER.pack(
        name,
        *(_number(value, 8) for value in (member.mode, member.uid, member.gid)),
        *(_number(value, 12) for value in (member.size, max(member.mtime_ns, 0) // 10**9)),
        b" " * 8,
        member.kind,
        member.link,
        _USTAR,
        *(_number(value, 8) for value in member.device),
        b"",
    )
    return block[:148] + b"%06o\0 " % sum(block) + block[156:]


def _number(value: int, width: int) -> bytes:
    if value < 8 ** (width - 1):
        return b"%0*o\0" % (width - 1, value)
    return b"\x80" + value.to_bytes(width - 1, "big")  # GNU's extension, which every reader knows


def _parse(digits: bytes) -> int:
    if digits[0] & 0x80:
        return int.from_bytes(digits[1:], "big")
    digits = digits.partition(b"\0")[0].strip()
    if digits.strip(b"01234567"):
        raise malformed("a header is damaged, or this is not an uncompressed tar")
    return int(digits or b"0", 8)
