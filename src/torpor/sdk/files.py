"""`sb.files` and `sb.diff`."""

from __future__ import annotations

import builtins
import contextlib
import json
import os
import stat
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Iterable
from typing import IO, Any, TypeVar
from urllib.parse import quote

from torpor.errors import InvalidError, NotFoundError, UnavailableError
from torpor.sdk import transfers
from torpor.sdk.base import Handle, SandboxHandle
from torpor.sdk.checkpoints import BaseCheckpoint
from torpor.sdk.file_values import Difference, FileInfo
from torpor.sdk.transfers import CHUNK, Progress, local_errors, local_path
from torpor.sdk.transport import Reply
from torpor.sdk.values import Duration, Path, seconds
from torpor.sdk.watches import AsyncWatch

T = TypeVar("T")
Data = str | bytes | bytearray | memoryview | IO[Any] | Iterable[bytes] | AsyncIterable[bytes]


def _text(path: Path) -> str:
    try:
        text = os.fsdecode(path)
        if len(os.fsencode(text)) <= 4095:
            return text
    except (TypeError, UnicodeError):
        pass
    raise InvalidError(f"{path!r:.200} is not a path of at most 4095 bytes", code="bad_path")


def _query(path: Path, **params: Any) -> dict[str, Any]:
    text = _text(path)
    if text.encode(errors="ignore").decode() == text:
        return {"path": text, **params}
    return {"path": quote(text, errors="surrogateescape"), "quoted": True, **params}


def _with_total(progress: Progress | None, total: int | None) -> Callable[[int], object] | None:
    return None if progress is None else lambda done: progress(done, total)


class AsyncFiles(Handle):
    """The files of a sandbox, as `sb.files`.

    Relative paths start in the working folder of `user`, who also owns what is made.
    """

    def __init__(self, sandbox: SandboxHandle) -> None:
        self._client, self._path = sandbox._client, f"{sandbox._path}/files"

    async def _get(self, suffix: str, params: dict[str, Any], use: Callable[[Reply], Awaitable[T]]) -> T:
        attempt = 0
        while True:
            try:
                async with self._client.stream("GET", self._path + suffix, params=params) as reply:
                    return await use(reply)
            except UnavailableError as error:
                await self._client.before_retry(error, attempt)
                attempt += 1

    async def read(
        self, path: Path, *, offset: int = 0, length: int | None = None, user: str | None = None
    ) -> bytes:
        """Read a file's bytes, or `length` of them from `offset`."""
        params = _query(path, offset=offset, length=length, user=user)
        return await self._get("", params, lambda reply: reply.read())

    async def read_text(self, path: Path, *, encoding: str = "utf-8", user: str | None = None) -> str:
        """Read a whole file as text."""
        return (await self.read(path, user=user)).decode(encoding)

    async def stream(self, path: Path, *, user: str | None = None) -> AsyncGenerator[bytes, None]:
        """Iterate over a file's bytes in pieces, without holding it all in memory."""
        await self.stat(path, user=user)  # it finds a daemon, which a stream cannot do halfway
        async with self._client.stream("GET", self._path, params=_query(path, user=user)) as reply:
            while piece := await reply.piece():
                yield piece

    async def write(
        self,
        path: Path,
        data: Data,
        *,
        mode: int | None = None,
        user: str | None = None,
        idempotency_key: str | None = None,
    ) -> FileInfo:
        """Create or replace a file, atomically. `data` may also be an open file, or yield pieces."""
        source: bytes | Callable[[], transfers.Pieces]
        if isinstance(data, str):
            try:
                data = data.encode(errors="surrogateescape")
            except UnicodeError as error:
                raise InvalidError(f"the text cannot be written as UTF-8: {error.args[-1]}") from None
        if whole := isinstance(data, bytes | bytearray | memoryview):
            held = bytes(data)
            starts = range(0, len(held), CHUNK)
            source = held if len(held) <= CHUNK else lambda: (held[at : at + CHUNK] for at in starts)
        elif read := getattr(data, "read", None):
            source = lambda: iter(lambda: read(CHUNK) or b"", b"")  # noqa: E731
        elif isinstance(data, Iterable) or (isinstance(data, AsyncIterable) and not self._client.blocking):
            source = lambda: data  # noqa: E731
        else:
            raise InvalidError(f"the data must be text or bytes, not {type(data).__name__}")
        params = _query(path, mode=mode, user=user)
        return FileInfo.from_json(
            await transfers.send(
                self._client, "PUT", self._path, source, params=params, key=idempotency_key, repeatable=whole
            )
        )

    async def stat(self, path: Path, *, user: str | None = None) -> FileInfo:
        """Describe a path. A symbolic link is described, not followed."""
        found = await self._client.json("GET", f"{self._path}/stat", params=_query(path, user=user))
        return FileInfo.from_json(found)

    async def exists(self, path: Path, *, user: str | None = None) -> bool:
        """Say whether anything is at a path."""
        try:
            await self.stat(path, user=user)
        except (NotFoundError, InvalidError) as error:
            if error.code not in ("file_not_found", "not_a_folder"):
                raise
            return False
        return True

    async def list(
        self, path: Path = ".", *, depth: int = 1, user: str | None = None
    ) -> builtins.list[FileInfo]:
        """List what a folder holds, down to `depth` levels, sorted by path."""
        params = _query(path, depth=depth, user=user)
        found = transfers.lines(self._client, "GET", f"{self._path}/list", params=params)
        return [FileInfo.from_json(each) async for each in found]

    async def mkdir(
        self,
        path: Path,
        *,
        mode: int | None = None,
        exist_ok: bool = True,
        user: str | None = None,
        idempotency_key: str | None = None,
    ) -> FileInfo:
        """Make a folder, and any missing folders above it."""
        body = {"path": _text(path), "mode": mode, "exist_ok": exist_ok, "user": user}
        made = await self._client.json("POST", f"{self._path}/mkdir", body, key=idempotency_key)
        return FileInfo.from_json(made)

    async def move(
        self, source: Path, target: Path, *, user: str | None = None, idempotency_key: str | None = None
    ) -> FileInfo:
        """Move or rename a file or a folder. `target` is the new name; a file that has it is replaced."""
        body = {"source": _text(source), "target": _text(target), "user": user}
        moved = await self._client.json("POST", f"{self._path}/move", body, key=idempotency_key)
        return FileInfo.from_json(moved)

    async def remove(
        self,
        path: Path,
        *,
        recursive: bool = True,
        missing_ok: bool = False,
        user: str | None = None,
        idempotency_key: str | None = None,
    ) -> None:
        """Remove a file, a link, or a folder with all that it holds."""
        params = _query(path, recursive=recursive, missing_ok=missing_ok, user=user)
        await self._client.json("DELETE", self._path, params=params, key=idempotency_key)

    def watch(
        self,
        path: Path = ".",
        *,
        recursive: bool = False,
        timeout: Duration | None = None,
        user: str | None = None,
    ) -> AsyncWatch:
        """Watch for changes in a folder, until `timeout`, `close()` or the folder's removal."""
        params = _query(path, recursive=recursive, timeout=seconds(timeout), user=user)
        return AsyncWatch(transfers.lines(self._client, "GET", f"{self._path}/watch", params=params))

    async def upload(
        self,
        local: Path,
        remote: Path,
        *,
        progress: Progress | None = None,
        user: str | None = None,
        idempotency_key: str | None = None,
    ) -> FileInfo:
        """Copy a local file or folder into the sandbox.

        A file becomes `remote`, or goes into it if it ends in a slash. A folder is merged into it.
        """
        source, target = local_path(local), _text(remote)
        with local_errors(source):
            status = os.stat(source)
        if is_folder := stat.S_ISDIR(status.st_mode):
            transfers.require_posix("upload a folder", "upload an archive of it")
            params = _query(target, user=user)
        else:
            name = os.fsdecode(os.path.basename(source)) if target.endswith("/") else ""
            params = _query(target + name, user=user)
        if regular := stat.S_ISREG(status.st_mode):
            params |= {"mode": stat.S_IMODE(status.st_mode), "mtime_ns": status.st_mtime_ns}
        made = await transfers.send(
            self._client,
            "PUT",
            f"{self._path}/tar" if is_folder else self._path,
            lambda: transfers.folder_pieces(source) if is_folder else transfers.file_pieces(source),
            params=params,
            key=idempotency_key,
            repeatable=is_folder or regular,
            progress=_with_total(progress, status.st_size if regular else None),
        )
        return FileInfo.from_json(made)

    async def download(
        self, remote: Path, local: Path, *, progress: Progress | None = None, user: str | None = None
    ) -> FileInfo:
        """Copy a file or a folder out of the sandbox, with the same rules for names as `upload`.

        Nothing is written outside `local`, and nothing at all if the transfer fails.
        """
        transfers.require_posix("download to a path", "use `files.read` or `files.stream`")
        from torpor.guest.trees import place, walk

        client, target = self._client, local_path(local)
        found = await client.json("GET", f"{self._path}/stat", params=_query(remote, user=user))
        is_folder = "folder" in (found["type"], found["target_type"])
        if target.endswith(b"/") and not is_folder:  # the name is the caller's, never the guest's
            target += os.path.basename(os.fsencode(remote).rstrip(b"/"))

        async def save_file(reply: Reply) -> None:
            metadata = json.loads(reply.headers["torpor-file"])
            with local_errors(target, "folder"), contextlib.closing(place.IncomingFile(target)) as file:
                await transfers.receive(client, reply, file.feed, _with_total(progress, metadata["size"]))
                file.commit(metadata["mode"] & 0o777, max(-(1 << 62), min(metadata["mtime_ns"], 1 << 62)))

        async def save_folder(reply: Reply) -> None:
            with local_errors(target, "folder"):
                folder = place.IncomingFolder(target)
                try:
                    await transfers.receive(client, reply, folder.feed, _with_total(progress, None))
                    await client.offload(lambda: walk.finish(folder.commit()))
                finally:
                    walk.finish(folder.discard())

        await self._get(
            "/tar" if is_folder else "", _query(remote, user=user), save_folder if is_folder else save_file
        )
        return FileInfo.from_json(found)


class FileCalls(SandboxHandle):
    @property
    def files(self) -> AsyncFiles:
        """The calls that read, write and copy its files."""
        return AsyncFiles(self)

    async def diff(
        self, checkpoint: str | BaseCheckpoint, to: str | BaseCheckpoint | None = None, *, under: Path = "/"
    ) -> list[Difference]:
        """List the paths that changed since a checkpoint, up to now or to a second one. It wakes nothing."""
        sides = {"checkpoint": getattr(checkpoint, "id", checkpoint), "to": getattr(to, "id", to)}
        params = sides | {"under": _text(under)}
        found = transfers.lines(self._client, "GET", f"{self._path}/diff", params=params)
        return [Difference.from_json(each) async for each in found]
