"""Gives sandboxes their mounts: folders and files of the host, which only the host's owner may share."""

from __future__ import annotations

import asyncio
import hashlib
import os
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import sqlalchemy as sa

import torpor
from torpor import config
from torpor.core import principal
from torpor.core.feature import Feature
from torpor.core.guest import Guest
from torpor.errors import ConflictError, ForbiddenError, InvalidError
from torpor.features.volumes import store
from torpor.features.volumes.feature import obstacle_in
from torpor.records import sandboxes
from torpor.records.sandboxes import WITH_MEMORY, SandboxRecord
from torpor.records.spec import MOUNTS_HOST, Spec, is_text
from torpor.runtime import shares
from torpor.runtime.base import Mount

_WRITTEN = "mounts_written"  # in `Spec.extra`: every path of the host that it has been given to write
_KERNELS = (Path("/dev"), Path("/proc"), Path("/sys"))
_CODE = (Path(torpor.__file__).parent, Path(sys.prefix), Path(sys.base_prefix))


class Share(NamedTuple):
    """A value of `Spec.mounts`: `PATH`, `PATH:ro` or `PATH:rw`."""

    source: str
    writable: bool

    @classmethod
    def parse(cls, text: str) -> Share:
        mode = text[-3:].lower()
        return cls(text[:-3] if mode in (":ro", ":rw") else text, mode == ":rw")

    def __str__(self) -> str:
        return f"{self.source}:{'rw' if self.writable else 'ro'}"

    def name_at(self, path: str) -> str:
        """Its `Mount.name`, by which a restored guest finds its open files again."""
        return shares.PREFIX + hashlib.sha256(f"{path}\0{self.source}".encode()).hexdigest()[:16]


def _shares(spec: Spec) -> dict[str, Share]:
    return {path: Share.parse(text) for path, text in spec.mounts.items()}


def _placed(spec: Spec) -> dict[str, Share]:
    """The shares by their normalised paths in the guest, which are checked."""
    placed: dict[str, Share] = {}
    for path, share in _shares(spec).items():
        if why := store.obstacle(path, [*spec.volumes, *placed]):
            raise InvalidError(f"nothing can be mounted at {path[:200]!r}: {why}", code="invalid_mount")
        placed[store.normal_path(path)] = share
    return placed


def _invalid(source: str, why: str) -> InvalidError:
    return InvalidError(f"{source[:300]!r} cannot be mounted: {why}", code="invalid_mount")


def _holds(folder: Path, path: Path) -> bool:
    """Whether `path` is the folder or is below it, even if one of them is reached through a bind mount."""
    real = path.resolve()
    return folder.exists() and any(each.exists() and each.samefile(folder) for each in (real, *real.parents))


def _links(path: Path) -> Iterator[Path]:
    """Where each symbolic link is that is followed on the way to a path that exists."""
    for step in (path, *path.parents):
        if step.is_symlink():
            yield (folder := step.parent.resolve()) / step.name
            yield from _links(folder / step.readlink())


class HostMounts(Feature):
    async def admit(self, record: SandboxRecord, origin: Spec | None) -> Spec:
        spec = record.spec
        if not spec.mounts:
            return spec
        _require_owner()
        # The very same object only if it was inherited. An equal one was asked for, and so may be writable.
        if origin is None or spec.mounts is not origin.mounts:
            return await self._checked(spec, kept={})
        mounts = {path: str(share._replace(writable=False)) for path, share in _placed(spec).items()}
        return spec.changed(mounts=mounts)

    async def amend(self, record: SandboxRecord, former: Spec) -> Spec:
        spec = record.spec
        if not spec.mounts or spec.mounts is former.mounts:
            _placed(spec)  # a new volume may be in the way
            return spec
        if not self._is_elsewhere(former):
            return await self._checked(spec, kept=former.mounts)
        if MOUNTS_HOST in former.extra and record.state in WITH_MEMORY:
            message = f"it has had mounts on host {former.extra[MOUNTS_HOST]}; stop it first"
            raise ConflictError(message, code="mount_unavailable")
        return await self._checked(spec, kept={})

    async def remounting(self, record: SandboxRecord, guest: Guest) -> None:
        if record.spec.mounts:
            await guest.call("knows.mounts")
        for path, mount in zip(record.spec.mounts, await self.mounts(record), strict=True):
            if why := await obstacle_in(guest, path, is_file=mount.is_file):
                raise InvalidError(why, code="invalid_mount")

    async def _checked(self, spec: Spec, kept: dict[str, str]) -> Spec:
        """The settings with normal paths in the guest, and real ones on this host."""
        mounts = {
            path: str(share if kept.get(path) == str(share) else await self._resolved(share))
            for path, share in _placed(spec).items()
        }
        spec = spec.changed(mounts=mounts)
        written = {share.source for share in _shares(spec).values() if share.writable}
        noted = {MOUNTS_HOST: self.host.name, _WRITTEN: sorted(written.union(spec.extra.get(_WRITTEN, ())))}
        return spec.changed(extra=spec.extra | noted)

    async def _resolved(self, share: Share) -> Share:
        _require_owner()
        if self.host.cluster.is_forwarded():
            raise ForbiddenError(f"only the owner of host {self.host.name} can mount its folders; call there")
        if not share.source.startswith("/") or not is_text(share.source):
            raise _invalid(share.source, "give an absolute path, with ':rw' after it to allow writing")
        try:
            real, links = await asyncio.to_thread(self._examine, share)
        except OSError as error:
            raise _invalid(share.source, str(error.strerror)) from None
        for folder in await self.host.records.read(_ever_writable) if links else ():
            for link in links:
                if link.is_relative_to(folder):
                    why = f"a sandbox may have made the link {link}; give {real} itself if you mean it"
                    raise _invalid(share.source, why)
        return share._replace(source=str(real))

    def _examine(self, share: Share) -> tuple[Path, list[Path]]:
        """The share's real path, and the links that lead to it. Blocks."""
        mode, real = os.stat(share.source).st_mode, Path(os.path.realpath(share.source))
        if not (stat.S_ISDIR(mode) or stat.S_ISREG(mode)) or any(map(real.is_relative_to, _KERNELS)):
            raise _invalid(share.source, "it is no ordinary folder or file")
        if not is_text(str(real)):
            raise _invalid(share.source, "its real path is not UTF-8")
        for own in (self.host.home, self.host.cache, config.config_file()):
            if _holds(real, own) or _holds(own, real):
                raise _invalid(share.source, f"it overlaps Torpor's own {own}; share a folder beside that")
        for code in _CODE if share.writable else ():
            if _holds(real, code) or _holds(code, real):
                why = f"the daemon runs its code from {code}; leave out ':rw', or install Torpor elsewhere"
                raise _invalid(share.source, why)
        return real, list(_links(Path(share.source)))

    def _is_elsewhere(self, spec: Spec) -> bool:
        return self.host.cluster.shared and spec.extra.get(MOUNTS_HOST) != self.host.name

    async def mounts(self, record: SandboxRecord) -> list[Mount]:
        if record.spec.mounts and self._is_elsewhere(record.spec):
            message = f"its mounts are on host {record.spec.extra.get(MOUNTS_HOST)}"
            raise ConflictError(message, code="mount_unavailable")
        return [await asyncio.to_thread(_mount, *each) for each in _shares(record.spec).items()]

    async def configure(self, record: SandboxRecord, config: dict[str, Any]) -> None:
        for path, share in _shares(record.spec).items():
            config["volumes"][path] = {"name": share.name_at(path), "writable": share.writable, "share": True}


def _require_owner() -> None:
    if principal.current.get() not in (None, principal.LOCAL):
        raise ForbiddenError(
            "only the host's owner can give a sandbox mounts, on that host and with no API key; "
            "use files.upload() or a volume, and make a copy with mounts={}"
        )


def _ever_writable(connection: sa.Connection) -> set[str]:
    """The host's paths that the sandboxes on record, even terminated ones, were given to write."""
    written = sandboxes.table.c.spec[("extra", _WRITTEN)]
    found = connection.scalars(sa.select(written).where(written.as_string().is_not(None)))
    return {str(path) for paths in found if isinstance(paths, list) for path in paths}


def _mount(path: str, share: Share) -> Mount:
    try:
        with shares.opened(share.source) as pinned:
            mode = os.stat(pinned).st_mode
        if not (stat.S_ISDIR(mode) or stat.S_ISREG(mode)):
            raise OSError(0, "it is no ordinary folder or file")
    except OSError as error:
        raise ConflictError(
            f"{share.source} cannot be mounted at {path} ({error.strerror}); put it back, or stop the "
            "sandbox and update its mounts",
            code="mount_unavailable",
        ) from None
    return Mount(share.name_at(path), Path(share.source), share.writable, is_file=stat.S_ISREG(mode))
