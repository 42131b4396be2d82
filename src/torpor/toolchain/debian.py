"""Fetch and unpack Debian packages on any Linux host, with no root and no apt."""

from __future__ import annotations

import io
import lzma
import os
import platform
import re
import stat
import tarfile
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from torpor.errors import SetupError
from torpor.toolchain import mirror
from torpor.toolchain.cache import Progress
from torpor.toolchain.download import fetch

SUITE = "bookworm"

Package = dict[str, str]
T = TypeVar("T")

_FIELD = re.compile(r"^(Package|Pre-Depends|Depends|Version|Filename|SHA256): (.*)$", re.MULTILINE)


@dataclass(frozen=True)
class Architecture:
    """Debian's names for one CPU architecture."""

    debian: str
    triplet: str
    loader: str


def machine() -> Architecture:
    known = {
        "x86_64": Architecture("amd64", "x86_64-linux-gnu", "ld-linux-x86-64.so.2"),
        "aarch64": Architecture("arm64", "aarch64-linux-gnu", "ld-linux-aarch64.so.1"),
    }
    if platform.machine() not in known:
        raise SetupError(
            f"gVisor does not run on {platform.machine()}; use an x86-64 or ARM64 host",
            code="unsupported_host",
        )
    return known[platform.machine()]


def library_folders(tree: Path) -> list[Path]:
    return [tree / "lib" / machine().triplet, tree / "usr/lib" / machine().triplet]


def library_path(program: str) -> str:
    """Where a program of an unpacked tree finds the tree's libraries, wherever the tree is moved."""
    root = Path("$ORIGIN", *[".."] * program.count("/"))
    return ":".join(map(str, library_folders(root)))


def command_in(tree: Path, program: str) -> list[str | Path]:
    """Run a program of an unpacked tree on the tree's own loader and libraries, whatever the host has."""
    loader = library_folders(tree)[0] / machine().loader
    return [loader, "--library-path", library_path(program), tree / program]


def from_first(suites: Sequence[str], use: Callable[[str], T]) -> T:
    """What `use` makes of the first suite that serves, since Debian removes old ones from its mirrors."""
    failures = []
    for suite in suites:
        try:
            return use(suite)
        except SetupError as error:
            if error.code not in ("download_failed", "package_not_found"):
                raise
            failures.append(error)
    raise failures[0]


class Archive:
    """One suite of the mirror. Each file is checked against the index, and the index against the release."""

    def __init__(self, progress: Progress, suite: str = SUITE) -> None:
        self.mirror = mirror.choose()
        self._progress, self._suite = progress, suite
        progress(f"reading the package list of Debian {suite}")
        name = f"main/binary-{machine().debian}/Packages.xz"
        listed = re.search(rf"^ ([0-9a-f]{{64}}) +\d+ {re.escape(name)}$", self.mirror.release(suite), re.M)
        if listed is None:
            raise SetupError(
                f"{self.mirror.url} has no {name} for {suite}; set TORPOR_DEBIAN_MIRROR to another mirror",
                code="download_failed",
            )
        # One large buffer goes back to the system when it is dropped; parsed, it would swell the daemon.
        self._index = lzma.decompress(fetch(f"{self.mirror.url}/dists/{suite}/{name}", digest=listed[1]))
        self._offsets = {
            match[1].decode(): match.start() for match in re.finditer(rb"(?m)^Package: (\S+)", self._index)
        }

    def essential(self) -> list[str]:
        """The packages that every other one may rely on without saying so."""
        marks = re.finditer(rb"\nEssential: yes\n", self._index)
        starts = {self._index.rfind(b"\n\n", 0, mark.start()) + 2 for mark in marks}
        return [name for name, offset in self._offsets.items() if offset in starts]

    def select(self, names: Iterable[str], follow: str | None = None) -> list[Package]:
        """The packages named, and those of their dependencies whose names match the pattern `follow`."""
        chosen = {name: self._package(name) for name in names}
        pending = list(chosen.values()) if follow else []
        while pending:
            package = pending.pop()
            for need in f"{package.get('Pre-Depends', '')},{package.get('Depends', '')}".split(","):
                options = [
                    name for name in re.findall(r"(?:^|\|) *([\w.+-]+)", need) if name in self._offsets
                ]
                if options and not chosen.keys() & options and re.match(follow or "", options[0]):
                    chosen[options[0]] = self._package(options[0])
                    pending.append(chosen[options[0]])
        return list(chosen.values())

    def unpack(self, packages: list[Package], tree: Path, *, keep_in: Path | None = None) -> None:
        """Extract the packages' files, and run none of their scripts. `keep_in` gets each NAME.deb."""
        with ThreadPoolExecutor(4) as pool:
            try:
                for number, body in enumerate(pool.map(self._download, packages)):
                    name = packages[number]["Package"]
                    self._progress(f"unpacking {name} ({number + 1} of {len(packages)})")
                    _extract(body, tree)
                    if keep_in is not None:
                        (keep_in / f"{name}.deb").write_bytes(body)
            finally:
                pool.shutdown(cancel_futures=True)

    def _package(self, name: str) -> Package:
        if name not in self._offsets:
            raise SetupError(f"Debian {self._suite} has no package {name}", code="package_not_found")
        start = self._offsets[name]
        end = self._index.find(b"\n\n", start)
        return dict(_FIELD.findall(self._index[start : end if end > 0 else None].decode(errors="replace")))

    def _download(self, package: Package) -> bytes:
        return fetch(f"{self.mirror.url}/{package['Filename']}", digest=package["SHA256"])


def _extract(deb: bytes, tree: Path) -> None:
    with tarfile.open(fileobj=io.BytesIO(_data_member(deb))) as data:
        # Packages hold absolute links, which the standard filter refuses. Nothing is written through one.
        data.extraction_filter = lambda member, _path: member
        for member in data:
            if not (tree / member.name).resolve().is_relative_to(tree.resolve()):
                raise SetupError(
                    f"a package would write outside its tree: {member.name}", code="build_failed"
                )
            # dpkg later gives each file its true mode, but leaves a folder that exists, such as /var/tmp.
            member.mode &= 0o1777 if member.isdir() and member.mode & stat.S_ISVTX else 0o755
            member.uid, member.gid = os.getuid(), os.getgid()
            data.extract(member, tree, numeric_owner=True)


def _data_member(deb: bytes) -> bytes:
    """A package is an `ar` archive: 8 bytes of magic, then members behind 60-byte headers."""
    start = 8
    while True:
        header, start = deb[start : start + 60], start + 60
        size = int(header[48:58])
        if header.startswith(b"data.tar"):
            return deb[start : start + size]
        start += size + size % 2
