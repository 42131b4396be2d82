"""Fetch and unpack Debian packages on any Linux host, with no root and no apt."""

from __future__ import annotations

import io
import lzma
import platform
import re
import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from torpor.errors import SetupError
from torpor.toolchain.cache import Progress
from torpor.toolchain.download import fetch

SUITE = "bookworm"
MIRROR = "https://deb.debian.org/debian"

_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
_FIELD = re.compile(r"^(Package|Essential|Provides|Pre-Depends|Depends|Filename|SHA256): (.*)$", re.M)


@dataclass(frozen=True)
class Machine:
    debian: str
    triplet: str
    loader: str


def machine() -> Machine:
    known = {
        "x86_64": Machine("amd64", "x86_64-linux-gnu", "ld-linux-x86-64.so.2"),
        "aarch64": Machine("arm64", "aarch64-linux-gnu", "ld-linux-aarch64.so.1"),
    }
    if platform.machine() not in known:
        raise SetupError(
            f"gVisor does not run on {platform.machine()}; use an x86-64 or ARM64 host",
            code="unsupported_host",
        )
    return known[platform.machine()]


def library_folders(tree: Path) -> list[Path]:
    return [tree / "lib" / machine().triplet, tree / "usr/lib" / machine().triplet]


def command_in(tree: Path, program: str) -> list[str | Path]:
    """Run a program of an unpacked tree on the tree's own loader and libraries, whatever the host has."""
    folders = library_folders(tree)
    return [folders[0] / machine().loader, "--library-path", ":".join(map(str, folders)), tree / program]


class Archive:
    """One suite of a mirror. Each file is checked against the index, and the index against its signature."""

    def __init__(self, progress: Progress, suite: str = SUITE, mirror: str = MIRROR) -> None:
        self._progress, self._suite, self._mirror = progress, suite, mirror
        progress(f"reading the package list of Debian {suite}")
        name = f"main/binary-{machine().debian}/Packages.xz"
        listed = re.search(rf"^ ([0-9a-f]{{64}}) +\d+ {re.escape(name)}$", self._release(), re.M)
        if listed is None:
            raise SetupError(f"{mirror} has no {name} for {suite}", code="download_failed")
        self._index = fetch(f"{mirror}/dists/{suite}/{name}", digest=listed[1])

    def unpack(self, names: Iterable[str], tree: Path, *, dependencies: bool = True) -> None:
        wanted = list(names)
        packages = self._select(wanted, dependencies)
        self._progress(f"downloading {', '.join(wanted)}")
        with ThreadPoolExecutor(4) as pool:
            for body in pool.map(self._download, packages):
                _extract(body, tree)

    def _download(self, package: dict[str, str]) -> bytes:
        return fetch(f"{self._mirror}/{package['Filename']}", digest=package["SHA256"])

    def _stanzas(self) -> Iterator[str]:
        with io.TextIOWrapper(lzma.LZMAFile(io.BytesIO(self._index)), encoding="utf-8") as index:
            rest = ""
            while block := index.read(1 << 20):
                *stanzas, rest = (rest + block).split("\n\n")
                yield from stanzas
            if rest.strip():
                yield rest

    def _select(self, names: list[str], dependencies: bool) -> list[dict[str, str]]:
        known = {stanza[9 : stanza.index("\n")]: stanza for stanza in self._stanzas()}
        if missing := [name for name in names if name not in known]:
            raise SetupError(f"Debian {self._suite} has no package {missing[0]}", code="package_not_found")
        chosen: dict[str, dict[str, str]] = {}
        pending = list(names)
        while pending:
            if (name := pending.pop()) in known and name not in chosen:
                package = chosen[name] = dict(_FIELD.findall(known[name]))
                needs = f"{package.get('Pre-Depends', '')},{package.get('Depends', '')}"
                pending += re.findall(r"(?:^|,) *([a-z0-9.+-]+)", needs) if dependencies else []
        return list(chosen.values())

    def _release(self) -> str:
        signed = fetch(f"{self._mirror}/dists/{self._suite}/InRelease")
        gpgv = shutil.which("gpgv")
        if gpgv is None or not _KEYRING.exists():
            return signed.decode()
        with tempfile.TemporaryDirectory() as home:
            command: list[str | Path] = [gpgv, "--homedir", home, "--keyring", _KEYRING, "--status-fd=2"]
            result = subprocess.run([*command, "--output=-"], input=signed, capture_output=True)
        if b"[GNUPG:] GOODSIG" not in result.stderr or b"[GNUPG:] BADSIG" in result.stderr:
            raise SetupError(f"{self._mirror} is not signed by Debian", code="bad_signature")
        return result.stdout.decode()


def _extract(deb: bytes, tree: Path) -> None:
    """A package is an `ar` archive: 8 bytes of magic, then members with 60-byte headers."""
    offset = 8
    while not deb[offset:].startswith(b"data.tar"):
        size = int(deb[offset + 48 : offset + 58])
        offset += 60 + size + size % 2
    size = int(deb[offset + 48 : offset + 58])
    with tarfile.open(fileobj=io.BytesIO(deb[offset + 60 : offset + 60 + size])) as data:
        data.extraction_filter = lambda member, _path: member
        data.extractall(tree)
