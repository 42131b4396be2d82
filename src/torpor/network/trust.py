"""The certificate authorities that this host trusts. The daemon verifies with them; guests get them too."""

from __future__ import annotations

import contextlib
import re
import ssl
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import certifi

_SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/cert.pem",
)
_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "PIP_CERT")
_MAX_FILE_BYTES = 4 << 20
# Only certificates are taken, since such a file may hold a private key as well.
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----([A-Za-z0-9+/=\s]+)-----END CERTIFICATE-----")
# People append private authorities to certifi's file. Its own entries each follow such a comment.
_FROM_MOZILLA = re.compile(rf"# SHA256 Fingerprint: \S+\s+{_CERTIFICATE.pattern}")


def _read(paths: Iterable[str | Path], pattern: re.Pattern[str] = _CERTIFICATE) -> list[str]:
    found: dict[str, None] = {}
    for path in dict.fromkeys(paths):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            for body in pattern.findall(file.read(_MAX_FILE_BYTES).decode("latin-1")):
                # One damaged entry would make OpenSSL refuse the whole bundle.
                with contextlib.suppress(ValueError):
                    der = ssl.PEM_cert_to_DER_cert(f"{ssl.PEM_HEADER}\n{body}\n{ssl.PEM_FOOTER}")
                    if der[:2] == b"\x30\x82" and len(der) == 4 + int.from_bytes(der[2:4]):
                        found[ssl.DER_cert_to_PEM_cert(der)] = None
    return list(found)


@dataclass(frozen=True)
class Trust:
    """The host's trusted certificates in PEM, split into public and private authorities."""

    public: str  # what Mozilla lists or has listed, and so what images and programs already have
    private: str

    @classmethod
    def of_host(cls, environ: Mapping[str, str]) -> Trust:
        """Read the system's bundles, and those that the environment names. Blocks."""
        paths: list[str | Path] = [environ[name] for name in _VARIABLES if environ.get(name)]
        for folder in filter(None, environ.get("SSL_CERT_DIR", "").split(":")):
            paths += sorted(Path(folder).glob("????????.[0-9]"))
        mozilla = _read([certifi.where()], _FROM_MOZILLA)
        trusted = _read([*_SYSTEM_BUNDLES, *paths])
        if not any(map(Path.exists, map(Path, _SYSTEM_BUNDLES))):
            trusted = list(dict.fromkeys(mozilla + trusted))
        listed = {*mozilla, *_read(Path("/usr/share/ca-certificates/mozilla").glob("*.crt"))}
        return cls(
            "".join(each for each in trusted if each in listed),
            "".join(each for each in trusted if each not in listed),
        )

    @cached_property
    def context(self) -> ssl.SSLContext:
        """The TLS context that verifies servers. Its first use blocks."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(cadata=self.public + self.private)
        context.set_alpn_protocols(["http/1.1"])
        return context
