"""Uploads the local files that an image build needs, unless the server already has them."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from torpor.errors import InvalidError
from torpor.sdk import transfers
from torpor.sdk.client import Client

Part = dict[str, Any]  # a source or a step. One that needs files has their path under "local".


@contextlib.contextmanager
def _readable() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        missing = isinstance(error, FileNotFoundError | NotADirectoryError)
        message = f"cannot read {error.filename}: {error.strerror}"
        raise InvalidError(message, code="path_not_found" if missing else "path_unreadable") from None


def _pieces(file: IO[bytes]) -> Iterator[bytes]:
    file.seek(0)
    return iter(lambda: file.read(transfers.CHUNK), b"")


def _digest(file: IO[bytes]) -> str:
    from blake3 import blake3

    digest = blake3()
    for piece in _pieces(file):
        digest.update(piece)
    return digest.hexdigest()


def _pack(part: Part, path: Path, files: contextlib.ExitStack) -> tuple[IO[bytes], str] | None:
    """Pack a part's local files. Return the archive, and the part's field that must hold its digest."""
    from torpor.images import context, dockerfile

    if part["kind"] == "archive" and not path.is_dir():
        return files.enter_context(path.open("rb")), "upload"
    packed = files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    if part["kind"] == "archive":
        context.pack_path(path, packed)
        return packed, "upload"
    if part["kind"] == "copy":
        part["sources"] = [context.pack_path(path, packed)]
        return packed, "context"
    file = context.find_dockerfile(path)
    root, part["text"] = part.pop("root") or file.parent, context.read_text(file)
    copies = [one for one in dockerfile.parse(part["text"]) if one.keyword in ("COPY", "ADD")]
    if not copies:
        return None
    context.pack_context(root, file, [word for one in copies for word in one.words[:-1]], packed)
    return packed, "context"


def absolute(path: str | os.PathLike[str]) -> Path:
    return Path(os.fsdecode(transfers.local_path(path)))


async def uploaded(client: Client, part: Part) -> Part:
    """Upload a part's local files, and return the part as the server takes it."""
    part = dict(part)
    if (path := part.pop("local", None)) is None:
        return part
    with _readable(), contextlib.ExitStack() as files:
        if packed := await client.offload(lambda: _pack(part, path, files)):
            file, field = packed
            part[field] = await client.offload(lambda: _digest(file))
            if not (await client.json("GET", f"/image-uploads/{part[field]}"))["present"]:
                sent = await transfers.send(client, "POST", "/image-uploads", lambda: _pieces(file))
                part[field] = sent["digest"]
    return part
