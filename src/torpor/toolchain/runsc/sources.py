"""Gets a build of runsc into the cache: from this host, from gVisor's releases, or from Debian."""

from __future__ import annotations

import io
import platform
import re
import shutil
import tarfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

from torpor import config, durable
from torpor.errors import InvalidError, SetupError
from torpor.toolchain import debian, download
from torpor.toolchain.cache import Artifact, Progress, ensure, key_for, lookup
from torpor.toolchain.runsc.builds import PROGRAM, SIDECARS, examine

PINNED, LATEST = "20261026.0", "latest"
RELEASES = "https://storage.googleapis.com/gvisor/releases/release"

_MIRROR = "TORPOR_RUNSC_MIRROR"
_TARBALL = "gvisor.tar.bz2"
_FIRST_ANSWER_SECONDS = 5  # so that a host with no internet soon gets on with Debian's build
_MAX_UNPACKED = 2 << 30
_LOOPBACK = re.compile(r"localhost|127(\.\d{1,3}){3}|::1")
_SUITES = ("bookworm-backports", "trixie")  # both carry 20240729.0


def mirror() -> str:
    """Where gVisor's releases are. A release's checksum comes from there too, so only TLS vouches for it."""
    url = download.plain_url(config.text("runsc_mirror") or RELEASES)
    if url is None or (url.startswith("http://") and not _LOOPBACK.fullmatch(urlsplit(url).hostname or "")):
        raise InvalidError(
            f"bad setting {_MIRROR}: give an address such as {RELEASES}, with no password; "
            "http:// will do only on loopback",
            code="invalid_setting",
        )
    return url


def from_host(cache: Path, program: Path, progress: Progress) -> Artifact:
    """A copy of a runsc on this host, which a later change to the original does not reach."""
    program = program.resolve()
    files = [program, *sorted(path for path in (program.parent / SIDECARS).rglob("*") if path.is_file())]

    def build(work: Path) -> Path:
        _refuse_unfit(program)
        progress(f"copying {program}")
        for path in files:
            name = PROGRAM if path == program else path.relative_to(program.parent)
            shutil.copyfile(path, _place(work, name))
        return _finished(work)

    seen = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return ensure(cache, key_for("runsc", seen), build, progress)


def pinned_key() -> str:
    return key_for("runsc", mirror(), PINNED, platform.machine())


def pinned_release(cache: Path, progress: Progress) -> Artifact:
    return ensure(cache, pinned_key(), lambda work: _download(work, *_find(PINNED), progress), progress)


def latest_release(cache: Path, progress: Progress) -> Artifact:
    url, digest = _find(LATEST)
    return ensure(
        cache, key_for("runsc", digest), lambda work: _download(work, url, digest, progress), progress
    )


def from_debian(cache: Path, progress: Progress) -> Artifact:
    def build(work: Path) -> Path:
        def unpack(suite: str) -> None:
            archive = debian.Archive(progress, suite)
            archive.unpack(archive.select(["runsc"]), work / suite)
            (work / suite / "usr/bin/runsc").rename(_place(work, PROGRAM))

        alone = lookup(cache, key_for("runsc", "20240729.0", platform.machine()))  # as 0.1.0 cached it
        if alone and durable.digest(alone.path) == alone.digest:
            shutil.copyfile(alone.path, _place(work, PROGRAM))
        else:
            debian.from_first(_SUITES, unpack)
        return _finished(work)

    return ensure(cache, key_for("runsc", _SUITES, platform.machine()), build, progress)


def _find(release: str) -> tuple[str, str]:
    """The address of a release's tarball, and its SHA-512."""
    # A mirror may be of the folder `release`, or of the one above it, as gVisor's instructions for apt name.
    near, far = (f"{mirror()}{part}/{release}/{platform.machine()}/{_TARBALL}" for part in ("", "/release"))
    try:
        url, listed = near, download.fetch_within(_FIRST_ANSWER_SECONDS, f"{near}.sha512", _MIRROR)
    except download.NotThereError as error:
        try:
            url, listed = far, download.fetch_within(_FIRST_ANSWER_SECONDS, f"{far}.sha512", _MIRROR)
        except download.NotThereError:
            raise error from None
    if not (digest := re.match(r"[0-9a-fA-F]{128}\b", listed.decode("utf-8-sig", errors="replace"))):
        raise SetupError(f"{url}.sha512 holds no checksum; check {_MIRROR}", code="download_failed")
    return url, digest[0].lower()


def _download(work: Path, url: str, digest: str, progress: Progress) -> Path:
    progress(f"downloading {url}")
    packed = download.fetch(url, digest=digest, algorithm="sha512", setting=_MIRROR)
    progress("unpacking gVisor")
    try:
        with tarfile.open(fileobj=io.BytesIO(packed), mode="r:bz2") as tar:
            for name, member in _wanted(tar):
                if contents := tar.extractfile(member):
                    with _place(work, name).open("wb") as file:
                        shutil.copyfileobj(contents, file)
    except (tarfile.TarError, EOFError, KeyError) as error:
        raise SetupError(f"{url} cannot be unpacked ({error})", code="runsc_unfit") from error
    return _finished(work)


def _wanted(tar: tarfile.TarFile) -> Iterator[tuple[Path, tarfile.TarInfo]]:
    """The members that make up a build. That leaves out containerd's shim, and any with `..`."""
    total = 0
    for member in tar:
        if (total := total + member.size) > _MAX_UNPACKED:
            raise tarfile.TarError("it holds more than 2 GiB")
        parts = PurePosixPath(member.name).parts
        if parts == (PROGRAM,) or (parts[:1] == (SIDECARS,) and len(parts) > 1 and ".." not in parts):
            yield Path(*parts), member


def _place(work: Path, name: str | Path) -> Path:
    (path := work / "build" / name).parent.mkdir(parents=True, exist_ok=True)
    return path


def _finished(work: Path) -> Path:
    folder = _place(work, PROGRAM).parent
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755)  # an unprivileged user runs them
    _refuse_unfit(folder / PROGRAM)
    return folder


def _refuse_unfit(program: Path) -> None:
    if why := examine(program).unfit():
        raise SetupError(why, code="runsc_unfit")
