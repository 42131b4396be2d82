"""Checkpoints on this host's disk, one folder each. Everything here blocks."""

from __future__ import annotations

import contextlib
import json
import os
import platform
import secrets
import shutil
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from blake3 import blake3

from torpor import durable
from torpor.checkpoints import manifest
from torpor.checkpoints.manifest import File, Manifest
from torpor.errors import DamagedError

LAYER = "files.tar"  # the one file of a checkpoint without memory
DETAILS = "runtime.json"  # see `torpor.runtime.base.DETAILS`


class LocalCheckpoints:
    def __init__(self, root: Path) -> None:
        self.root = root
        root.mkdir(parents=True, exist_ok=True)

    def folder(self, checkpoint_id: str) -> Path:
        return self.root / checkpoint_id

    def begin(self, checkpoint_id: str) -> Path:
        """Make an empty folder under a checkpoint's final name. It counts only once it has a record."""
        self.folder(checkpoint_id).mkdir()
        return self.folder(checkpoint_id)

    def stage(self) -> Path:
        """Make an empty folder to write into. If it is never published, the next start removes it."""
        staged = self.root / f".staged-{secrets.token_hex(8)}"
        staged.mkdir()
        return staged

    def seal(
        self,
        staged: Path,
        *,
        runtime: str,
        memory: bool,
        artifacts: Mapping[str, str],
        known: Mapping[str, File] = {},
    ) -> tuple[Manifest, str]:
        """Flush the files and add their manifest. Returns it with its digest.

        `known` files are links to those of another checkpoint, and so need neither a flush nor a digest.
        """
        paths = sorted(path for path in staged.iterdir() if path.name not in known)
        with ThreadPoolExecutor(len(paths) + 2) as flusher:  # the disk works while the CPU hashes
            flushes = [flusher.submit(durable.sync, path) for path in paths]
            files = {path.name: File(size=path.stat().st_size, digest=durable.digest(path)) for path in paths}
            details = json.loads((staged / DETAILS).read_bytes()) if DETAILS in files else {}
            for name in details.get("mapped", ()):
                files[name].used = min(files[name].size, (staged / name).stat().st_blocks * 512)
            own = manifest.cpu_features()
            made = Manifest(
                runtime=runtime,
                memory=memory,
                artifacts=dict(artifacts),
                machine=platform.machine(),
                cpu_features=[each for each in own if each in details.get("cpu_features", own)],
                files={**known, **files},
                details=details,
            )
            text = made.model_dump_json().encode()
            (staged / manifest.NAME).write_bytes(text)
            flushes.append(flusher.submit(durable.sync, staged / manifest.NAME))
            flushes.append(flusher.submit(durable.sync, staged.parent))
            durable.sync(staged)
            for flush in flushes:
                flush.result()
        return made, blake3(text).hexdigest()

    def publish(self, staged: Path, checkpoint_id: str) -> None:
        durable.publish(staged, self.folder(checkpoint_id))

    def duplicate(self, checkpoint_id: str, new_id: str) -> None:
        """Copy a checkpoint under a new id. The two share their files, which never change."""
        staged = self.stage()
        try:
            for path in self.folder(checkpoint_id).iterdir():
                os.link(path, staged / path.name)
            durable.sync(staged)
            self.publish(staged, new_id)
        finally:
            shutil.rmtree(staged, ignore_errors=True)

    def verify(
        self,
        checkpoint_id: str,
        digest: str | None,
        *,
        to_restore: bool = False,
        wanted: Callable[[str], bool] = lambda name: True,
    ) -> Manifest:
        """Read every byte of the `wanted` files, and raise `DamagedError` unless it is what was written.

        With `to_restore`, a file that the runtime maps is read only if it is newer than the manifest.
        """
        folder, name = self.folder(checkpoint_id), manifest.NAME
        try:
            text = (folder / name).read_bytes()
            if digest is not None and blake3(text).hexdigest() != digest:
                raise ValueError("has changed")
            found = manifest.parse(text)
            sealed_at, now, reread = (folder / name).stat().st_mtime_ns, time.time_ns(), False
            for name, file in found.files.items():
                if (size := (folder / name).stat().st_size) != file.size:
                    raise ValueError(f"has {size} bytes, not {file.size}")
                if not wanted(name):
                    continue
                if to_restore and file.used is not None:
                    if (folder / name).stat().st_mtime_ns <= sealed_at:
                        continue
                    reread = True  # it may only have been fetched or copied here
                if durable.digest(folder / name) != file.digest:
                    raise ValueError("has changed")
            if reread:
                os.utime(folder / manifest.NAME, ns=(now, now))
        except (OSError, ValueError) as error:
            why = f"cannot be read ({error.strerror})" if isinstance(error, OSError) else error
            raise DamagedError(
                f"checkpoint {checkpoint_id} is damaged: {folder / name} {why}; put the file back from a "
                "backup, roll back to another checkpoint, or terminate the sandbox",
                code="checkpoint_damaged",
            ) from error
        return found

    def set_aside(self, checkpoint_id: str) -> Path:
        """Take a folder out of use in one quick step, so that nobody finds half of it. Returns its path."""
        aside = self.root / f".staged-{secrets.token_hex(8)}"
        with contextlib.suppress(FileNotFoundError):
            self.folder(checkpoint_id).rename(aside)
        return aside

    def remove(self, checkpoint_id: str) -> None:
        shutil.rmtree(self.folder(checkpoint_id), ignore_errors=True)

    def sweep(self, keep: Collection[str]) -> None:
        """Remove what a crash left behind. Nothing else may be writing."""
        for path in self.root.iterdir():
            if path.name not in keep:
                with contextlib.suppress(OSError):
                    shutil.rmtree(path)
