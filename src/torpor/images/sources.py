"""The files that a copy or a mount takes: from the context, a stage, a here-document or a URL."""

from __future__ import annotations

import asyncio
import hashlib
import posixpath
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote, urlsplit

from torpor import durable
from torpor.errors import InvalidError
from torpor.images.cache import Blob, key_of
from torpor.images.steps import AtUrl, Files, InContext, Inline, InStage
from torpor.images.workshop import Draft, Workshop, for_worker

FindStage = Callable[[str], Awaitable[Draft]]


@dataclass(frozen=True)
class Source:
    key: object  # what tells it from any other, for a cache key
    job: Callable[[], Awaitable[dict[str, Any]]]  # how the worker finds it


async def locate(shop: Workshop, files: Files, find_stage: FindStage) -> Source:
    match files:
        case InContext(upload=upload):

            async def context() -> dict[str, Any]:
                return {"archive": await shop.upload(upload)}

            return Source(upload, context)
        case InStage():
            draft = await find_stage(files.name)
            return Source(draft.key(), lambda: asyncio.sleep(0, draft.for_worker()))
        case Inline():
            await asyncio.to_thread((path := shop.scratch()).write_bytes, files.text.encode())
            blob = Blob(path, await asyncio.to_thread(durable.digest, path))
            return _one_file(blob, name=files.name, mode=files.mode, mtime=0)
        case AtUrl():
            blob = await _download(shop, files)
            name = posixpath.basename(unquote(urlsplit(files.url).path).rstrip("/"))
            name = "__unnamed__" if name in ("", ".", "..") else name  # as in Docker
            return _one_file(blob, name=name, mode=0o600, mtime=blob.facts["mtime"])


def _one_file(blob: Blob, **facts: Any) -> Source:
    return Source([blob.digest, facts], lambda: asyncio.sleep(0, {"file": for_worker(blob), **facts}))


async def _download(shop: Workshop, wanted: AtUrl) -> Blob:
    """Fetch a file. Only one with a checksum is kept for later builds, since any other may change."""

    def check(blob: Blob) -> None:
        algorithm = wanted.checksum.partition(":")[0]
        with blob.path.open("rb") as file:
            found = f"{algorithm}:{hashlib.file_digest(file, algorithm).hexdigest()}"
        if found != wanted.checksum:
            raise InvalidError(f"the file's checksum is {found}", code="checksum_mismatch")

    async def fetch() -> Blob:
        mtime = await shop.host.download(wanted.url, path := shop.scratch())
        blob = Blob(path, await asyncio.to_thread(durable.digest, path), {"mtime": mtime})
        if wanted.checksum:
            await asyncio.to_thread(check, blob)
        return blob

    if not wanted.checksum:
        return await fetch()
    egress = shop.recipe.egress
    key = key_of("download", wanted.url, wanted.checksum, egress and sorted(egress))
    return await shop.cached(key, fetch, reuse=shop.recipe.cache, quiet=True)
