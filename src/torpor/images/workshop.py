"""What the parts of one build share: the host, the cache, a folder to work in, and the worker."""

from __future__ import annotations

import asyncio
import contextlib
import json
import secrets
import shutil
import sys
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from torpor import errors
from torpor.errors import DamagedError, NotFoundError, TorporError
from torpor.images.cache import Blob, StepCache, key_of
from torpor.images.recipe import ImageConfig, Login, Recipe
from torpor.images.steps import Mount

Log = Callable[[str], None]

TAIL = 4000  # characters of output in an error


@dataclass(frozen=True)
class Command:
    argv: list[str]
    env: dict[str, str]
    user: str
    workdir: str


@dataclass(frozen=True)
class Mounted:
    """A mount, ready for a guest."""

    mount: Mount
    content: Path | None = None  # a tar that holds the file or folder `content`
    secret: str | None = field(default=None, repr=False)  # in Base64
    keep_in: Path | None = None  # where to write such a tar after the command


class BuildHost(Protocol):
    """What a build needs from the rest of the daemon."""

    @property
    def pull_scope(self) -> object:
        """What `pull` may reach and whose logins it has, as JSON for a cache key."""

    @property
    def caller(self) -> str | None:
        """The agent key that asked for the build. None for an admin."""

    async def local_image(
        self, names: Sequence[str], workspace: Path, *, or_registry: bool, strict: bool = False
    ) -> tuple[str, Blob, ImageConfig, list[Blob]] | None:
        """The first of these names that an image has, with the image and any layers over it.

        With `or_registry`, the names may also mean an image in a registry, so an admin's build passes over
        an image that an agent key made. With `strict` it refuses one.
        """

    async def pull(self, reference: str, login: Login | None, folder: Path, log: Log) -> None:
        """Copy a registry's image into `folder`, in skopeo's `dir:` format."""

    async def download(self, url: str, target: Path) -> int:
        """Fetch a file under the build's egress rules. Returns when it last changed, or 0."""

    async def run(
        self,
        image: Blob,
        command: Command,
        mounts: Sequence[Mounted],
        log: Log,
        layer: Path,
        *,
        offline: bool,
    ) -> int:
        """Run in a new sandbox and return the exit code. After 0, `layer` holds what changed."""


def for_worker(blob: Blob) -> dict[str, str]:
    return {"path": str(blob.path), "digest": blob.digest}


@dataclass
class Draft:
    """An image under construction: a root image, the layers made so far, and its settings."""

    root: Blob
    config: ImageConfig
    known_user: str  # one that needs no check, since the root image has it
    layers: list[Blob] = field(default_factory=list)

    def key(self, *parts: Any) -> str:
        """A cache key that holds every digest, so a step is reused only on the files that it first ran on."""
        return key_of(self.root.digest, [layer.digest for layer in self.layers], *parts)

    def for_worker(self) -> dict[str, Any]:
        return {"root": for_worker(self.root), "layers": [for_worker(layer) for layer in self.layers]}


@dataclass(frozen=True)
class Workshop:
    recipe: Recipe
    host: BuildHost
    cache: StepCache
    folder: Path
    limit: int
    log: Log

    def scratch(self) -> Path:
        return self.folder / secrets.token_hex(8)

    def show_warnings(self, image: Blob) -> None:
        for warning in image.facts["warnings"]:
            self.log(f"warning: {warning}\n")

    async def upload(self, digest: str) -> dict[str, str]:
        if blob := await asyncio.to_thread(self.cache.get_upload, digest, self.folder):
            return for_worker(blob)
        raise NotFoundError(
            f"there is no upload {digest}; send it again", code="upload_not_found", retryable=True
        )

    async def cached(
        self, key: str, make: Callable[[], Awaitable[Blob]], *, reuse: bool = True, quiet: bool = False
    ) -> Blob:
        async with self.cache.lock(key):
            if reuse and (blob := await asyncio.to_thread(self.cache.get, key, self.folder)):
                if not quiet:
                    self.log("cached\n")
                return blob
            blob = await make()
            await asyncio.to_thread(self.cache.put, key, blob)
            return blob

    async def work(self, do: str, on: Draft | None = None, output: Path | None = None, **job: Any) -> Blob:
        """Run one job in a `worker` process."""
        (scratch := self.scratch()).mkdir()
        output = output or self.scratch()
        job |= {"do": do, "output": str(output), "scratch": str(scratch), "limit": self.limit}
        job |= on.for_worker() if on else {}
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-P", "-m", "torpor.images.worker", stdin=pipe, stdout=pipe, stderr=pipe
        )
        try:
            answer, stderr = await process.communicate(json.dumps(job).encode())
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()
        await asyncio.to_thread(shutil.rmtree, scratch)
        if process.returncode:
            detail = stderr.decode(errors="replace")[-TAIL:]
            raise TorporError(f"the process that packs images ended with {process.returncode}: {detail}")
        result = json.loads(answer)
        if "error" not in result:
            return Blob(output, result["digest"], result["facts"])
        error = errors.from_json(result["error"])
        if error.code == "blob_damaged":
            await asyncio.to_thread(self.cache.forget, error.message)
            raise DamagedError(
                f"the file {error.message[:16]} that this build needs is damaged, and is now out of the "
                "cache; build again, and if this comes back, build the image below it again too",
                code="cache_damaged",
                retryable=True,
            )
        raise error
