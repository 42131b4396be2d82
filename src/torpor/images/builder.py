"""Follows a recipe, step by step, to an image file.

An image under construction is a root image and the layers made so far. Each step's cache key holds
the digests of all of them, so a step is reused only on exactly the files that it first ran on. The key of
a command or a pull also holds what it could reach. Layers are flattened when a command must run on them,
and at the end.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import posixpath
import secrets
import shlex
import shutil
import sys
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from pydantic import ValidationError

from torpor import errors
from torpor.errors import DamagedError, InvalidError, NotFoundError, TorporError
from torpor.images import packages, registry
from torpor.images.cache import Blob, StepCache, key_of
from torpor.images.recipe import (
    Configure,
    Copy,
    FromArchive,
    FromDockerfile,
    FromImage,
    FromRegistry,
    ImageConfig,
    Install,
    Login,
    Recipe,
    Run,
    Step,
    Workdir,
)
from torpor.images.stage import Stage

Log = Callable[[str], None]

_TAIL = 4000
_SETTINGS_READ = 2  # grows when imports come to record more of an image's settings


@dataclass(frozen=True)
class Command:
    argv: list[str]
    env: dict[str, str]
    user: str
    workdir: str


class BuildHost(Protocol):
    """What a build needs from the rest of the daemon."""

    @property
    def pull_scope(self) -> object:
        """What `pull` may reach and whose logins it has, as JSON for a cache key."""

    async def local_image(
        self, name: str, workspace: Path, *, or_registry: bool
    ) -> tuple[Blob, ImageConfig, list[Blob]] | None:
        """The image of that name and any layers over it, in files that outlast its removal.

        With `or_registry`, the name may also mean an image in a registry.
        """

    async def pull(self, reference: str, login: Login | None, folder: Path, log: Log) -> None:
        """Copy a registry's image into `folder`, in skopeo's `dir:` format."""

    async def run(self, image: Blob, command: Command, log: Log, layer: Path) -> int:
        """Run in a new sandbox and return the exit code. After 0, `layer` holds what changed."""


def _described(step: Step) -> str:
    match step:
        case Run(command=command):
            return f"run {command if isinstance(command, str) else shlex.join(command)}"
        case Install():
            return f"{step.kind} {shlex.join(step.packages)}"
        case Copy():
            return f"copy to {step.destination}"
        case Workdir():
            return f"workdir {step.path}"
    words = [*(["env", *step.env] if step.env else []), *(["user", step.user] if step.user else [])]
    return " ".join(words) or "settings"


def _for_worker(blob: Blob) -> dict[str, str]:
    return {"path": str(blob.path), "digest": blob.digest}


@contextlib.contextmanager
def _prefix_errors(where: str) -> Iterator[None]:
    try:
        yield
    except TorporError as error:
        raise type(error)(f"{where}: {error.message}", code=error.code, retryable=error.retryable) from error
    except ValidationError as error:
        raise InvalidError(f"{where}: {error.errors()[0]['msg']}") from error


class Builder:
    def __init__(
        self, recipe: Recipe, host: BuildHost, cache: StepCache, workspace: Path, limit: int, log: Log
    ) -> None:
        self._recipe, self._host, self._cache = recipe, host, cache
        self._workspace, self._limit, self._log = workspace, limit, log
        self._root = Blob(workspace, "")
        self._layers: list[Blob] = []
        self._config = ImageConfig()
        self._known_user = "root"

    async def build(self) -> tuple[Blob, ImageConfig]:
        """Run the recipe. Returns the image, in the workspace, and its settings."""
        source = self._recipe.source
        match source:
            case FromImage():
                if not await self._from_local(source.name, or_registry=False):
                    raise NotFoundError(
                        f"there is no image {source.name!r}; see `torpor image ls`", code="image_not_found"
                    )
            case FromRegistry():
                await self._from_registry(source.reference, source.login)
            case FromArchive():
                await self._from_archive(source)
            case FromDockerfile():
                await self._from_dockerfile(source)
        for number, step in enumerate(self._recipe.steps, 1):
            title = _described(step)[:200]
            self._log(f"==> step {number}: {title}\n")
            with _prefix_errors(f"step {number} ({title})"):
                await self._apply(step)
        if not self._layers and self._config.user == self._known_user:
            return self._root, self._config
        accounts = [] if self._config.user == self._known_user else [self._config.user]
        image = await self._cached(self._key("pack", accounts), lambda: self._pack(accounts), quiet=True)
        self._warn(image)
        return image, self._config

    def _key(self, *parts: Any) -> str:
        return key_of(self._root.digest, [layer.digest for layer in self._layers], *parts)

    def _warn(self, image: Blob) -> None:
        for warning in image.facts["warnings"]:
            self._log(f"warning: {warning}\n")

    def _scratch(self) -> Path:
        return self._workspace / secrets.token_hex(8)

    async def _cached(
        self, key: str, make: Callable[[], Awaitable[Blob]], *, reuse: bool = True, quiet: bool = False
    ) -> Blob:
        async with self._cache.lock(key):
            if reuse and (blob := await asyncio.to_thread(self._cache.get, key, self._workspace)):
                if not quiet:
                    self._log("cached\n")
                return blob
            blob = await make()
            await asyncio.to_thread(self._cache.put, key, blob)
            return blob

    async def _work(self, do: str, output: Path | None = None, **job: Any) -> Blob:
        """Run one job in a `worker` process, on the image so far."""
        (scratch := self._scratch()).mkdir()
        output = output or self._scratch()
        job |= {"do": do, "output": str(output), "scratch": str(scratch), "limit": self._limit}
        job |= {"root": _for_worker(self._root), "layers": [_for_worker(layer) for layer in self._layers]}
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
            detail = stderr.decode(errors="replace")[-_TAIL:]
            raise TorporError(f"the process that packs images ended with {process.returncode}: {detail}")
        result = json.loads(answer)
        if "error" not in result:
            return Blob(output, result["digest"], result["facts"])
        error = errors.from_json(result["error"])
        if error.code == "blob_damaged":
            await asyncio.to_thread(self._cache.forget, error.message)
            raise DamagedError(
                f"the file {error.message[:16]} that this build needs is damaged, and is now out of the "
                "cache; build again, and if this comes back, build the image below it again too",
                code="cache_damaged",
                retryable=True,
            )
        raise error

    async def _pack(self, accounts: list[str]) -> Blob:
        return await self._work("pack", accounts=accounts)

    async def _upload(self, digest: str) -> dict[str, str]:
        if blob := await asyncio.to_thread(self._cache.get, digest, self._workspace):
            return _for_worker(blob)
        raise NotFoundError(
            f"there is no upload {digest}; send it again", code="upload_not_found", retryable=True
        )

    def _start(self, root: Blob, config: ImageConfig | None = None) -> None:
        if config is None:
            self._warn(root)
        self._root, self._config = root, config or ImageConfig.model_validate(root.facts["config"])
        self._known_user = self._config.user

    async def _from_local(self, name: str, *, or_registry: bool = True) -> bool:
        if found := await self._host.local_image(name, self._workspace, or_registry=or_registry):
            self._log(f"==> from {name}\n")
            self._start(*found[:2])
            self._layers = found[2]
        return found is not None

    async def _from_registry(self, reference: str, login: Login | None) -> None:
        reference = registry.normalise(reference)
        self._log(f"==> from {reference}\n")

        async def pull() -> Blob:
            await self._host.pull(reference, login, folder := self._scratch(), self._log)
            image = await self._work("import", pulled=str(folder))
            await asyncio.to_thread(shutil.rmtree, folder)
            return image

        # The login is in the key, so that the cache gives an image to nobody who could not pull it.
        given = login and [login.username, login.password.get_secret_value()]
        key = key_of("pull", _SETTINGS_READ, reference, given, self._host.pull_scope)
        self._start(await self._cached(key, pull, reuse=not self._recipe.pull))

    async def _from_archive(self, source: FromArchive) -> None:
        self._log("==> from an archive\n")

        async def unpack() -> Blob:
            try:
                return await self._work("import", archive=await self._upload(source.upload), tag=source.tag)
            except TorporError:
                await asyncio.to_thread(self._cache.forget, source.upload)
                raise

        self._start(await self._cached(key_of("import", _SETTINGS_READ, source.upload, source.tag), unpack))

    async def _from_dockerfile(self, source: FromDockerfile) -> None:
        stage = await asyncio.to_thread(Stage, source)
        if stage.unused_args:
            self._log(f"warning: the Dockerfile has no ARG for {', '.join(stage.unused_args)}\n")
        with _prefix_errors(f"Dockerfile line {stage.origin.line}"):
            if stage.image == "scratch":
                self._start(await self._cached(key_of("scratch"), lambda: self._work("import"), quiet=True))
            elif not (
                await self._from_local(stage.image)
                or await self._from_local(stage.image.removesuffix(":latest"))
            ):
                await self._from_registry(stage.image, source.login)
        for instruction in stage.instructions:
            title = f"{instruction.keyword} {instruction.text}"[:200]
            self._log(f"==> line {instruction.line}: {title}\n")
            step = await asyncio.to_thread(stage.step, instruction, self._config)
            with _prefix_errors(f"Dockerfile line {instruction.line} ({title})"):
                await self._apply(step)

    async def _apply(self, step: Step) -> None:
        match step:
            case Configure():
                self._config = step.applied_to(self._config)
            case Workdir():
                job: dict[str, Any] = {"path": self._absolute(step.path), "owner": self._config.user}
                made = await self._cached(
                    self._key("folder", job), lambda: self._work("folder", **job), quiet=True
                )
                self._layers.append(made)
                self._config = self._config.model_copy(update={"workdir": job["path"]})
            case Copy():
                await self._copy(step)
            case Install():
                await self._run(packages.command(step), installs=True)
            case Run():
                await self._run(step, installs=False)

    def _absolute(self, path: str) -> str:
        return "/" + posixpath.normpath(posixpath.join(self._config.workdir, path)).lstrip("/")

    async def _copy(self, step: Copy) -> None:
        slash = "/" if posixpath.basename(step.destination) in ("", ".", "..") else ""
        owner = step.owner or (self._config.user if step.for_user else None)
        job = step.model_dump() | {"destination": self._absolute(step.destination) + slash, "owner": owner}

        async def make() -> Blob:
            made = await self._work("copy", step=job, context=await self._upload(step.context))
            # If only times or other files in the context have changed, the former layer stands.
            key = self._key("copied", made.facts["identity"])
            return await self._cached(key, lambda: asyncio.sleep(0, made), reuse=self._recipe.cache)

        self._layers.append(await self._cached(self._key("copy", job), make, reuse=self._recipe.cache))

    async def _run(self, step: Run, *, installs: bool) -> None:
        argv = [*self._config.shell, step.command] if isinstance(step.command, str) else step.command
        user = step.user or self._config.build_user
        command = Command(argv, self._config.env | step.env, user, self._config.workdir)
        tail = ""

        def log(text: str) -> None:
            nonlocal tail
            tail = (tail + text)[-_TAIL:]
            self._log(text)

        async def make() -> Blob:
            image = await self._pack([]) if self._layers else self._root
            exit_code = await self._host.run(image, command, log, layer := self._scratch())
            if self._layers:
                await asyncio.to_thread(image.path.unlink)
            if not exit_code:
                return await self._work("check", layer)
            if installs and (unknown := packages.unknown(tail)):
                raise NotFoundError(
                    f"there is no package {', '.join(unknown)}\n{tail}", code="package_not_found"
                )
            raise InvalidError(f"it exited with {exit_code}\n{tail}".rstrip(), code="build_step_failed")

        egress = self._recipe.egress
        key = self._key("run", vars(command), egress and sorted(egress))
        self._layers.append(await self._cached(key, make, reuse=self._recipe.cache))
