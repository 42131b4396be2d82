"""Which Debian mirror to use, and why its package list can be trusted."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from torpor import config
from torpor.errors import InvalidError, SetupError
from torpor.toolchain.download import fetch, host_output, plain_url

DEFAULT = "https://deb.debian.org/debian"
KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")


@dataclass(frozen=True)
class Mirror:
    url: str
    security_url: str

    def release(self, suite: str) -> str:
        """The suite's list of checksums, vouched for by Debian's signature or, failing that, by TLS."""
        signed = fetch(f"{self.url}/dists/{suite}/InRelease")
        if _can_verify():
            text = _verified(signed, self.url)
        elif self.url.startswith("https://"):
            text = signed.decode(errors="replace")
        else:
            raise SetupError(
                f"nothing on this host can check that {self.url} is genuine; install gpgv and "
                "debian-archive-keyring, or set TORPOR_DEBIAN_MIRROR to an https:// address",
                code="bad_signature",
            )
        if f"\nCodename: {suite}\n" not in text:
            raise SetupError(
                f"{self.url} does not serve Debian {suite}; set TORPOR_DEBIAN_MIRROR to a mirror that does",
                code="download_failed",
            )
        return text


def choose() -> Mirror:
    """The setting, else the mirror that the host's apt uses, else Debian's own."""
    if (setting := config.text("debian_mirror")) is not None:
        url = plain_url(setting)
        if url is None:
            raise InvalidError(
                f"bad setting TORPOR_DEBIAN_MIRROR: give an address such as {DEFAULT}, with no password",
                code="invalid_setting",
            )
        return Mirror(url, f"{url}-security")
    url = _of_apt("Debian") or DEFAULT
    return Mirror(url, _of_apt("Debian-Security") or f"{url}-security")


def _of_apt(label: str) -> str | None:
    listed = host_output("apt-get", "indextargets", "--format", "$(REPO_URI)", f"Label: {label}")
    urls = filter(None, map(plain_url, listed.split()))
    return next((url for url in urls if url.startswith("https://") or _can_verify()), None)


def _can_verify() -> bool:
    return shutil.which("gpgv") is not None and KEYRING.exists()


def _verified(signed: bytes, url: str) -> str:
    with tempfile.TemporaryDirectory() as home:
        command = ["gpgv", "--homedir", home, "--keyring", os.fspath(KEYRING), "--status-fd=2", "--output=-"]
        result = subprocess.run(command, input=signed, capture_output=True)
    # Debian signs with several keys, and gpgv fails if the keyring lacks any one of them.
    verdicts = set(re.findall(rb"^\[GNUPG:\] (\w+)", result.stderr, re.MULTILINE))
    if b"GOODSIG" not in verdicts or verdicts & {b"BADSIG", b"ERROR", b"UNEXPECTED"}:
        raise SetupError(
            f"the package list at {url} does not carry Debian's signature; update the package "
            "debian-archive-keyring, or set TORPOR_DEBIAN_MIRROR to another mirror",
            code="bad_signature",
        )
    # Only the signed part: the file may hold other text around it.
    return result.stdout.decode(errors="replace")
