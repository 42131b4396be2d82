"""The guest's users, read from /etc. NSS cannot work, since this C library is not the image's."""

from __future__ import annotations

import os
from typing import NamedTuple

from .agent import agent
from .streams import CallError

_MAX_FILE = 4 << 20
_MAX_ID = 2**32 - 2


class User(NamedTuple):
    uid: int
    gid: int
    groups: tuple[int, ...]
    name: str
    home: str
    shell: str


_tables: dict[str, tuple[tuple[int, int, int], list[list[str]]]] = {}


def _table(path: str, width: int) -> list[list[str]]:
    """Read the rows of /etc/passwd or /etc/group that have an id. They are cached until the file changes."""
    try:
        status = os.stat(path)
        stamp = (status.st_ino, status.st_size, status.st_ctime_ns)
        if path not in _tables or _tables[path][0] != stamp:
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                text = (file.read(_MAX_FILE) or b"").decode("utf-8-sig", "replace")
            rows = [line.strip().split(":") + [""] * width for line in text.split("\n")]
            _tables[path] = stamp, [row[:width] for row in rows if _number(row[2]) is not None]
    except OSError:
        return []
    return _tables[path][1]


def _number(text: str) -> int | None:
    return (
        int(text) if text.isascii() and text.isdigit() and len(text) <= 10 and int(text) <= _MAX_ID else None
    )


def _find(rows: list[list[str]], name: str) -> list[str] | None:
    named = next((row for row in rows if row[0] == name), None)
    return named or next((row for row in rows if int(row[2]) == _number(name)), None)


def resolve(name: str | None) -> User:
    """Look up `user`, `uid`, or either with `:group` or `:gid`. None is the sandbox's default user."""
    wanted, _, group = (name or agent.config.get("user") or "root").partition(":")
    row = _find(_table("/etc/passwd", 7), wanted)
    if row is None:
        uid = 0 if wanted == "root" else _number(wanted)
        if uid is None:
            message = f"there is no user {wanted!r}; name one from the sandbox's /etc/passwd, or give a uid"
            raise CallError("user_not_found", message, "NotFoundError")
        row = (
            [str(uid), "", str(uid), str(uid), "", "/", ""]
            if uid
            else ["root", "", "0", "0", "", "/root", ""]
        )
    groups = _table("/etc/group", 4)
    gid = _number(row[3]) or 0
    if group:
        found = _find(groups, group)
        chosen = _number(found[2] if found else group)
        if chosen is None:
            message = f"there is no group {group!r}; name one from the sandbox's /etc/group, or give a gid"
            raise CallError("user_not_found", message, "NotFoundError")
        gid = chosen
    member_of = {gid} | {int(entry[2]) for entry in groups if row[0] in entry[3].split(",")}
    return User(int(row[2]), gid, tuple(sorted(member_of)), row[0], row[5] or "/", row[6] or "/bin/sh")


def group_name(gid: int) -> str:
    row = _find(_table("/etc/group", 4), str(gid))
    return row[0] if row else str(gid)


def is_default(user: User) -> bool:
    try:
        return user.uid == resolve(None).uid
    except CallError:  # the default user has been deleted, which must not lock out the others
        return False


def is_administrator(user: User) -> bool:
    return any(row[0] in ("sudo", "wheel") and int(row[2]) in user.groups for row in _table("/etc/group", 4))


def working_folder(user: User) -> str:
    """Where this user's commands and relative paths start."""
    if (workdir := agent.config.get("workdir")) and is_default(user):
        return str(workdir)
    return user.home if os.path.isdir(user.home) else "/"
