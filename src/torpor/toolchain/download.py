"""Downloads, through the host's proxy settings and certificates."""

from __future__ import annotations

import hashlib
import http.client
import os
import re
import ssl
import subprocess
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from concurrent.futures import Future
from pathlib import Path

from torpor.errors import SetupError

_ATTEMPTS = 3
_TIMEOUT_S = 30
_MAX_BYTES = 512 << 20
_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)


class NotThereError(SetupError):
    """The server answered, and has no such file."""


def plain_url(text: str) -> str | None:
    """The address, if it is one that both urllib and a line of sources.list take as it is."""
    url = text.strip().rstrip("/")
    if not re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w.~%+/-]*)?", url, re.ASCII | re.IGNORECASE):
        return None
    try:
        return urllib.parse.urlsplit(url).geturl()
    except ValueError:
        return None


def fetch(
    url: str, *, digest: str | None = None, algorithm: str = "sha256", setting: str = "TORPOR_DEBIAN_MIRROR"
) -> bytes:
    """The body at `url`, which must have the hex `digest` if one is given. `setting` chooses the mirror."""
    body = _get(url, setting, _ATTEMPTS)
    if digest is not None and hashlib.new(algorithm, body).hexdigest() != digest.lower():
        raise SetupError(
            f"{url} does not match its checksum; try again, or set {setting} to another mirror",
            code="checksum_mismatch",
            retryable=True,
        )
    return body


def fetch_within(seconds: float, url: str, setting: str) -> bytes:
    """`fetch` with a deadline. It takes a thread, since no socket timeout covers the lookup of a name."""
    outcome: Future[bytes] = Future()

    def get() -> None:
        try:
            outcome.set_result(_get(url, setting, _ATTEMPTS))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=get, daemon=True).start()
    try:
        return outcome.result(seconds)
    except TimeoutError:
        raise SetupError(
            _cannot(url, f"no answer in {seconds:g} s", setting), code="download_failed", retryable=True
        ) from None


def proxies() -> dict[str, str]:
    """Proxies by scheme, and under "no" the hosts that need none: the environment's, else apt's."""
    of_apt = re.findall(r'^Acquire::(https?)::Proxy "(http.+)";$', host_output("apt-config", "dump"), re.M)
    return {**dict(of_apt), **urllib.request.getproxies_environment()}


def certificates() -> Path | None:
    """The path of the host's CA bundle.

    A Python that was built elsewhere may look for it in the wrong place.
    """
    candidates = (os.environ.get("SSL_CERT_FILE"), *_BUNDLES)
    return next((Path(name) for name in candidates if name and os.path.isfile(name)), None)


def host_output(*command: str) -> str:
    """What a program of the host prints, or nothing if the host lacks it."""
    try:
        return subprocess.run(command, capture_output=True, timeout=_TIMEOUT_S).stdout.decode(
            errors="replace"
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""


def _open(url: str) -> http.client.HTTPResponse:
    handlers: list[urllib.request.BaseHandler] = [urllib.request.ProxyHandler(proxies())]
    if url.startswith("https://"):
        handlers.append(
            urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=certificates()))
        )
    response: http.client.HTTPResponse = urllib.request.build_opener(*handlers).open(url, timeout=_TIMEOUT_S)
    if url.startswith("https://") and not response.url.startswith("https://"):
        response.close()
        raise ValueError("it redirects to an address without TLS")
    return response


def _get(url: str, setting: str, attempts: int) -> bytes:
    try:
        with _open(url) as response:
            body = response.read(_MAX_BYTES)
            if response.length or response.read(1):
                raise OSError("the reply was cut short, or is over 512 MiB")
            return body
    except (OSError, ValueError, http.client.HTTPException) as error:
        if isinstance(error, urllib.error.HTTPError) and error.code < 500:
            raise NotThereError(_cannot(url, error, setting), code="download_failed") from error
        if attempts == 1:
            raise SetupError(_cannot(url, error, setting), code="download_failed", retryable=True) from error
    time.sleep(0.25)
    return _get(url, setting, attempts - 1)


def _cannot(url: str, why: object, setting: str) -> str:
    return (
        f"cannot download {url}: {why}; check the network and the http_proxy and https_proxy variables, "
        f"or set {setting} to a mirror that you can reach"
    )
