"""Downloads, through the host's proxy settings and certificates."""

from __future__ import annotations

import hashlib
import http.client
import time
import urllib.error
import urllib.request

from torpor.errors import SetupError

_ATTEMPTS = 3
_TIMEOUT_S = 30
_MAX_BYTES = 512 << 20


def fetch(url: str, *, digest: str | None = None, algorithm: str = "sha256") -> bytes:
    """The body at `url`, which must have the hex `digest` if one is given."""
    body = _get(url)
    if digest is not None and hashlib.new(algorithm, body).hexdigest() != digest.lower():
        raise SetupError(
            f"{url} does not match its checksum; try again, or set TORPOR_DEBIAN_MIRROR to another mirror",
            code="checksum_mismatch",
            retryable=True,
        )
    return body


def _get(url: str) -> bytes:
    for attempt in range(1, _ATTEMPTS + 1):
        try:
            with urllib.request.urlopen(url, timeout=_TIMEOUT_S) as response:
                body: bytes = response.read(_MAX_BYTES)
                if getattr(response, "length", None):
                    raise OSError("the reply was cut short, or is over 512 MiB")
                return body
        except (OSError, ValueError, http.client.HTTPException) as error:
            refused = isinstance(error, urllib.error.HTTPError) and error.code < 500
            if refused or attempt == _ATTEMPTS:
                raise SetupError(
                    f"cannot download {url}: {error}; check the network and the http_proxy and https_proxy "
                    "variables, or set TORPOR_DEBIAN_MIRROR to a mirror that you can reach",
                    code="download_failed",
                    retryable=not refused,
                ) from error
            time.sleep(attempt / 4)
    raise AssertionError("unreachable")
