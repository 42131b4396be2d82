"""The server's certificate. It is looked up at each handshake, so that renewing it needs no restart."""

from __future__ import annotations

import contextlib
import logging
import os
import ssl
import urllib.parse
from collections.abc import Callable
from pathlib import Path

from torpor import authorities, durable
from torpor.errors import InvalidError
from torpor.features.serving import Serving
from torpor.network import self_signed

log = logging.getLogger(__name__)


def load(certificate: Path, key: Path | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1"])
    try:
        context.load_cert_chain(certificate, key, password="")  # or OpenSSL would ask on the terminal
    except OSError as error:
        files = f"{certificate} and {key}" if key else certificate
        raise InvalidError(
            f"cannot use {files} ({error.strerror}); give --tls-cert a PEM certificate chain, and "
            "--tls-key its private key with no passphrase",
            code="invalid_certificate",
        ) from error
    return context


def server_context(serving: Serving) -> ssl.SSLContext | None:
    settings, authority = serving.settings, serving.authority
    if settings.tls_cert:
        return self_signed.renewing_context(_from_files(settings.tls_cert, settings.tls_key))
    if authority is None or serving.listening is None:
        return None
    durable.write(serving.host.home / authorities.FILE, authority.certificate, mode=0o644)
    log.info(
        "this server has made its own certificate; on each client, run: torpor trust %s",
        serving.fingerprint(),
    )
    urls = filter(None, (serving.listen_url, settings.public_url))
    names = [serving.host.name, *(urllib.parse.urlsplit(url).hostname for url in urls)]
    return self_signed.renewing_context(
        self_signed.contexts(authority, serving.listening, names, settings.listener_domain)
    )


def _from_files(certificate: Path, key: Path | None) -> Callable[[], ssl.SSLContext]:
    def version() -> object:
        with contextlib.suppress(OSError):
            return [
                (each.st_ino, each.st_ctime_ns) for each in map(os.stat, (certificate, key or certificate))
            ]
        return None

    seen, context = version(), load(certificate, key)

    def current() -> ssl.SSLContext:
        nonlocal seen, context
        if seen != (seen := version()):
            try:
                context = load(certificate, key)
            except InvalidError as error:  # a renewal writes its two files one after the other
                log.warning("keeping the former certificate: %s", error)
        return context

    return current
