"""Decides which build of runsc new sandboxes get. Each must first pass a self-test on this host."""

from __future__ import annotations

import dataclasses
import functools
import os
import platform
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torpor import config, durable
from torpor.errors import InvalidError, SetupError
from torpor.toolchain import cache as store
from torpor.toolchain.cache import Artifact, Effort, Progress
from torpor.toolchain.runsc import builds, sources

# Tests a build, and returns the fields of `Choice` that it found out. Raises `self_test_failed`.
SelfTest = Callable[[Path], dict[str, Any]]

_SELF_TEST = 1  # raise it when the self-test grows, so that each host runs it again
_RELEASE, _UNREACHABLE = "runsc-release", "runsc-unreachable"  # notes in the cache
# Any other error is the host's, or is a sign of tampering. Neither is a reason to settle for a worse build.
_PASSED_OVER = ("download_failed", "runsc_unfit", "self_test_failed", "not_set_up")


@dataclass(frozen=True)
class Choice:
    artifact: Artifact
    origin: str
    interrupts: bool  # whether a save failed a blocked system call in its self-test
    untested: str  # what this host could not try on any build, and why
    remarks: tuple[str, ...] = ()  # why others were passed over

    @property
    def version(self) -> str:
        return self.artifact.version


def choose(cache: Path, test: SelfTest, progress: Progress, effort: Effort = Effort.USUAL) -> Choice:
    """The build that `TORPOR_RUNSC` asks for, obtained and tested if need be. Blocks."""
    chooser, setting = _Chooser(cache, test, progress, effort), (config.text("runsc") or "release").strip()
    if setting.lower() == "release":
        chosen = chooser.best()
        if chooser.some_failed:  # a build has passed since, so the trouble may have been the host's
            chosen = (chooser := _Chooser(cache, test, progress, effort)).best()
    else:
        chosen = chooser.debians() if setting.lower() == "debian" else chooser.at(_path_in(setting))
        if effort is Effort.UPGRADE:
            chooser.remarks.append("TORPOR_RUNSC names this build, so there is nothing to upgrade")
    return dataclasses.replace(chosen, remarks=tuple(chooser.remarks))


def _path_in(setting: str) -> Path:
    if "/" in setting and (program := builds.executable(config.path_of("runsc", setting))).is_file():
        return program
    raise InvalidError(
        f"bad setting TORPOR_RUNSC: {setting[:200]!r} is not `release`, `debian` or the path of a runsc",
        code="invalid_setting",
    )


class _Chooser:
    def __init__(self, cache: Path, test: SelfTest, progress: Progress, effort: Effort) -> None:
        self._cache, self._test, self._progress, self._effort = cache, test, progress, effort
        self.remarks: list[str] = []
        self.some_failed = False  # in the self-test

    def best(self) -> Choice:
        """A sound build on PATH, else gVisor's release, else the newest flawed one, with Debian's last."""
        found = shutil.which(builds.PROGRAM)
        own = self._try(lambda: self.at(Path(found))) if found else None
        kept = self._try(self._former_release)
        if self._effort is Effort.UPGRADE:
            kept = self._upgrade(kept)
        upgraded = kept and store.recall(self._cache, _RELEASE).get("upgraded") and kept.version
        if own and not builds.flaws(own.version) and own.version >= (upgraded or ""):
            return own
        if self._effort is not Effort.UPGRADE and not (kept and kept.version >= sources.PINNED):
            pinned = self._try(self._pinned_release)
            if pinned and not (kept and kept.version >= pinned.version):
                kept = self._keep(pinned, upgraded=False)
        at_hand = [each for each in (kept, own) if each]
        return max(at_hand, key=lambda each: each.version) if at_hand else self.debians()

    def at(self, program: Path) -> Choice:
        return self._tested(str(program), lambda: sources.from_host(self._cache, program, self._progress))

    def debians(self) -> Choice:
        return self._tested("Debian's build", lambda: sources.from_debian(self._cache, self._progress))

    def _former_release(self) -> Choice | None:
        artifact = store.lookup(self._cache, store.recall(self._cache, _RELEASE).get("key", ""))
        return self._tested("gVisor's release", lambda: artifact) if artifact else None

    def _pinned_release(self) -> Choice:
        """Only `torpor setup` asks again for a release that could not be downloaded."""
        key = sources.pinned_key()
        failure = store.recall(self._cache, _UNREACHABLE)
        if self._effort is Effort.USUAL and failure.get("key") == key and not store.lookup(self._cache, key):
            raise SetupError(failure["why"], code="download_failed")
        try:
            return self._tested(
                f"gVisor's release {sources.PINNED}",
                lambda: sources.pinned_release(self._cache, self._progress),
            )
        except SetupError as error:
            if error.code in ("download_failed", "runsc_unfit"):
                store.remember(self._cache, _UNREACHABLE, {"key": key, "why": error.message})
            raise

    def _upgrade(self, former: Choice | None) -> Choice:
        """Take the newest release. If that fails, it raises and the former one stays."""
        newest = self._tested(
            "gVisor's newest release", lambda: sources.latest_release(self._cache, self._progress)
        )
        if former and newest.version < former.version:
            self.remarks.append(f"the mirror's newest release, {newest.version}, is older")
            return former
        if former and newest.interrupts and not former.interrupts:
            message = (
                f"gVisor {newest.version} fails a blocked accept at each save, so {former.version} stays"
            )
            raise SetupError(message, code="self_test_failed")
        return self._keep(newest, upgraded=True)

    def _keep(self, release: Choice, *, upgraded: bool) -> Choice:
        store.remember(self._cache, _RELEASE, {"key": store.key_of(release.artifact), "upgraded": upgraded})
        return release

    def _try(self, obtain: Callable[[], Choice | None]) -> Choice | None:
        try:
            return obtain()
        except SetupError as error:
            if error.code not in _PASSED_OVER:
                raise
            self.some_failed |= error.code == "self_test_failed"
            self._progress(f"passing over {error.message}")
            self.remarks.append(f"passed over {error.message}")
            return None

    def _tested(self, origin: str, obtain: Callable[[], Artifact]) -> Choice:
        try:
            artifact = obtain()
            note = store.key_for("runsc-tested", artifact.digest, _SELF_TEST, _host())
            if not (found := store.recall(self._cache, note)):
                if durable.digest(artifact.path) != artifact.digest:  # damage is never run
                    artifact = store.verified(lambda *_: obtain(), self._cache, self._progress)
                self._progress(f"testing {origin} on this host")
                found = self._test(artifact.path) | {"version": builds.build_of(artifact.path).version}
                store.remember(self._cache, note, found)
        except SetupError as error:
            if error.message.startswith(origin):
                raise
            raise SetupError(
                f"{origin}: {error.message}", code=error.code, retryable=error.retryable
            ) from error
        artifact = dataclasses.replace(artifact, version=found["version"])
        return Choice(artifact, origin, found["interrupts"], found["untested"])


@functools.cache
def _host() -> tuple[str, ...]:
    """What a self-test's result depends on. A reboot into another kernel has the test run again."""
    with Path("/proc/cpuinfo").open() as file:
        model = next((line for line in file if line.startswith(("model name", "CPU part"))), "")
    return os.uname().release, platform.machine(), model
