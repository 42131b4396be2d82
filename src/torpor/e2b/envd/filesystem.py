"""The service `filesystem.Filesystem`, except for watches, which are in `watching`."""

from __future__ import annotations

import contextlib
import stat

from pydantic import Field

from torpor.e2b.bodies import Body, rfc3339
from torpor.e2b.envd import rpc
from torpor.e2b.envd.context import RequestContext, valid_unicode
from torpor.e2b.envd.rpc import Message
from torpor.errors import ConflictError, InvalidError, LimitError, TorporError
from torpor.features.files import guest_files
from torpor.features.files.guest_files import Entry, PathText

METADATA = "user.e2b."  # extended attributes
MAX_ENTRIES = 100_000
_FORMATS = {
    "file": stat.S_IFREG,
    "folder": stat.S_IFDIR,
    "symlink": stat.S_IFLNK,
    "fifo": stat.S_IFIFO,
    "socket": stat.S_IFSOCK,
    "device": stat.S_IFCHR,
}


class PathRequest(Body):
    path: PathText = ""


class ListDir(PathRequest):
    depth: int = Field(default=0, ge=0)


class Move(Body):
    source: PathText
    destination: PathText


def metadata(entry: Entry) -> dict[str, str]:
    own = {name: value for name, value in entry.xattrs.items() if name.startswith(METADATA)}
    return {valid_unicode(name.removeprefix(METADATA)): valid_unicode(value) for name, value in own.items()}


def view(entry: Entry) -> Message:
    """Describe a file in E2B's format. A link has the type of its target, if that exists."""
    kind = {"folder": "DIRECTORY", "symlink": "SYMLINK"}.get(entry.target_type or entry.type, "FILE")
    mode = entry.mode & 0o777
    return {
        "name": valid_unicode(entry.name),
        "type": f"FILE_TYPE_{kind}",
        "path": valid_unicode(entry.path),
        "size": str(entry.size),
        "mode": mode,
        "permissions": stat.filemode(_FORMATS[entry.type] | mode),
        "owner": valid_unicode(entry.owner),
        "group": valid_unicode(entry.group),
        "modifiedTime": rfc3339(max(0, min(entry.mtime_ns, 1 << 70)) / 1e9),
        "metadata": metadata(entry),
    } | ({"symlinkTarget": valid_unicode(entry.target)} if entry.target else {})


async def get(context: RequestContext, body: PathRequest) -> Message:
    return {
        "entry": view(
            await guest_files.stat(
                context.host, context.record.id, context.path(body.path), user=context.user
            )
        )
    }


async def list_folder(context: RequestContext, body: ListDir) -> Message:
    depth, found = min(body.depth or 1, guest_files.MAX_DEPTH), list[Message]()
    entries = guest_files.listed(
        context.host, context.record.id, context.path(body.path), depth=depth, user=context.user
    )
    async with contextlib.aclosing(entries):
        async for entry in entries:
            if len(found) == MAX_ENTRIES:
                message = f"it holds over {MAX_ENTRIES} entries; list it with a smaller depth"
                raise LimitError(message, code="too_many_files")
            found.append(view(entry))
    return {"entries": sorted(found, key=lambda each: each["path"].split("/"))}


async def make_folder(context: RequestContext, body: PathRequest) -> Message:
    path = context.path(body.path)
    try:
        return {
            "entry": view(
                await guest_files.mkdir(context.host, context.record, path, exist_ok=False, user=context.user)
            )
        }
    except TorporError as error:
        if error.code != "file_exists":
            raise
        entry = await guest_files.stat(context.host, context.record.id, path, user=context.user)
        if (entry.target_type or entry.type) != "folder":  # the SDKs take already_exists for success
            raise InvalidError(f"{entry.path!r} exists, and is not a folder", code="not_a_folder") from None
        raise ConflictError(error.message, code=error.code) from None


async def move(context: RequestContext, body: Move) -> Message:
    source, target = context.path(body.source), context.path(body.destination)
    return {
        "entry": view(await guest_files.move(context.host, context.record, source, target, user=context.user))
    }


async def remove(context: RequestContext, body: PathRequest) -> Message:
    path = context.path(guest_files.check_path(body.path))  # an empty path must not stand for the home
    await guest_files.remove(context.host, context.record, path, missing_ok=True, user=context.user)
    return {}


METHODS = {
    "Stat": rpc.unary(PathRequest, get),
    "ListDir": rpc.unary(ListDir, list_folder),
    "MakeDir": rpc.unary(PathRequest, make_folder),
    "Move": rpc.unary(Move, move),
    "Remove": rpc.unary(PathRequest, remove),
}
