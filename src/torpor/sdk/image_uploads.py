"""Uploads the local files that an image build needs, unless the server already has them."""

from __future__ import annotations

import base64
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


def _digest(file: IO[bytes]) -> str:
    from blake3 import blake3

    digest = blake3()
    for piece in transfers.from_start(file):
        digest.update(piece)
    return digest.hexdigest()


def _secret(name: str, value: object) -> str:
    """A build secret in Base64, from its value or from its file."""
    from torpor.images.recipe import MAX_SECRET_BYTES

    if isinstance(value, os.PathLike):
        with open(value, "rb") as file:
            value = file.read(MAX_SECRET_BYTES + 1)
    if isinstance(value, str):
        value = value.encode(errors="surrogateescape")
    if not isinstance(value, bytes) or len(value) > MAX_SECRET_BYTES:
        raise InvalidError(f"the secret {name!r} must be text, bytes or a file's Path, of at most 500 KiB")
    return base64.b64encode(value).decode()


def _pack(part: Part, path: Path, files: contextlib.ExitStack) -> tuple[IO[bytes], str] | None:
    """Pack a part's local files. Return the archive, and the part's field that must hold its digest."""
    from torpor.images import context
    from torpor.images.dockerfile import parsing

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
    part["secrets"] = {name: _secret(name, value) for name, value in part["secrets"].items()}
    if not (paths := parsing.context_paths(parsing.parse(part["text"]))):
        return None
    context.pack_context(root, file, paths, packed)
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
                sent = await transfers.send(
                    client, "POST", "/image-uploads", lambda: transfers.from_start(file)
                )
                part[field] = sent["digest"]
    return part
