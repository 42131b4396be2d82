"""gVisor's runtime: the host's own if it will do, else Debian's, else gVisor's release."""

from __future__ import annotations

import platform
import re
import shutil
import subprocess
from pathlib import Path

from torpor.errors import SetupError
from torpor.toolchain import debian
from torpor.toolchain.cache import Artifact, Progress, ensure, key_for, silent
from torpor.toolchain.download import fetch

_RELEASE = "20240729.0"
_RELEASES_URL = "https://storage.googleapis.com/gvisor/releases/release"
# Both carry the release above, which is the one that Torpor's tests run on.
_SUITES = ("bookworm-backports", "trixie")
_NEEDED_FLAGS = frozenset({"net-disconnect-ok", "ignore-cgroups", "overlay2"})


def ensure_runsc(cache: Path, progress: Progress | None = None) -> Artifact:
    """The runsc executable. It is a copy, since a checkpoint restores only on the build that wrote it."""
    report = progress or silent
    found = shutil.which("runsc")
    if found is None:
        return _downloaded(cache, report)
    own = Path(found).resolve()
    status = own.stat()

    def build(work: Path) -> Path:
        problem = unfit(own)
        report(f"passing over {own}: {problem}" if problem else f"using {own}")
        shutil.copyfile(_downloaded(cache, report).path if problem else own, work / "runsc")
        (work / "runsc").chmod(0o755)
        return work / "runsc"

    return ensure(cache, key_for("runsc", str(own), status.st_size, status.st_mtime_ns), build, report)


def unfit(runsc: Path) -> str | None:
    """Why this runsc will not do, or None if it will."""
    if (runsc.parent / "gvisor-bin").is_dir():
        return "it comes as several files, which a checkpoint cannot name as one"
    try:
        result = subprocess.run([runsc, "flags"], capture_output=True, timeout=30, stdin=subprocess.DEVNULL)
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"it does not run ({error})"
    flags = re.findall(r"^\s+--?([\w-]+)", (result.stdout + result.stderr).decode(errors="replace"), re.M)
    missing = sorted(_NEEDED_FLAGS.difference(flags))
    return f"it is too old to have --{missing[0]}" if missing else None


def _downloaded(cache: Path, progress: Progress) -> Artifact:
    def build(work: Path) -> Path:
        runsc = _download(work, progress)
        runsc.chmod(0o755)
        if problem := unfit(runsc):
            raise SetupError(
                f"the downloaded runsc will not do: {problem}; if {cache} is on a noexec mount, "
                "set TORPOR_CACHE to another folder",
                code="runsc_unfit",
            )
        return runsc

    return ensure(cache, key_for("runsc", _RELEASE, platform.machine()), build, progress)


def _download(work: Path, progress: Progress) -> Path:
    failures = []
    for suite in _SUITES:
        try:
            archive = debian.Archive(progress, suite)
            archive.unpack(archive.select(["runsc"]), work / suite)
            return work / suite / "usr/bin/runsc"
        except SetupError as error:
            failures.append(error)
    progress(f"downloading gVisor's release {_RELEASE}")
    url = f"{_RELEASES_URL}/{_RELEASE}/{platform.machine()}/runsc"
    try:
        digest = fetch(f"{url}.sha512").decode(errors="replace").partition(" ")[0]
        (work / "runsc").write_bytes(fetch(url, digest=digest, algorithm="sha512"))
    except SetupError as error:
        raise SetupError(
            f"cannot obtain runsc from Debian or from gVisor: {failures[0]}. "
            f"Or put runsc {_RELEASE} or later on PATH",
            code=failures[0].code,
            retryable=failures[0].retryable,
        ) from error
    return work / "runsc"
