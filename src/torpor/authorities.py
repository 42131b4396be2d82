"""The certificate authority of a self-signed server: its fingerprint, and where clients keep those they
trust.
"""

from __future__ import annotations

import hashlib
import os
from pathlib import Path
from urllib.parse import quote, urlsplit

from torpor import config

FILE = "ca.pem"  # in the server's home, and under its URL


def fingerprint(certificate: bytes) -> str:
    """Hash the public key, since the certificate is signed anew at each start. Bad PEM raises ValueError."""
    from cryptography import x509
    from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

    key = x509.load_pem_x509_certificate(certificate).public_key()
    return hashlib.sha256(key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)).hexdigest()


def folder() -> Path:
    return config.config_file().with_name("trusted")


def path_for(url: str) -> Path:
    """The path of a server's trusted certificate.

    Each server has its own, so none can stand in for another.
    """
    name = quote(urlsplit(url).netloc.rpartition("@")[2].replace(":", "_"), safe="")
    return folder() / f"{name}.pem"


def trusted_for(url: str) -> str | None:
    """The file that `torpor trust` has kept for this server."""
    return str(path) if url.startswith("https:") and os.path.isfile(path := path_for(url)) else None
