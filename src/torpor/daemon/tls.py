"""The server's certificate. It is looked up at each handshake, so that renewing it needs no restart."""

from __future__ import annotations

import contextlib
import hmac
import logging
import os
import socket
import ssl
import urllib.parse
from collections.abc import Callable
from pathlib import Path

from torpor import durable
from torpor.core.features.serving import Serving
from torpor.errors import InvalidError
from torpor.network.rules import parse_host

CA_FILE = "ca.pem"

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
    settings = serving.settings
    if settings.scheme != "https":
        return None
    current = _from_files(settings.tls_cert, settings.tls_key) if settings.tls_cert else _self_signed(serving)
    context = current()
    context.sni_callback = lambda connection, *_: setattr(connection, "context", current())
    return context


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


def _self_signed(serving: Serving) -> Callable[[], ssl.SSLContext]:
    from torpor.network.authority import Authority

    # Not the authority that guests trust: that one issues for any name that a guest may reach.
    authority = Authority(hmac.digest(serving.host.operator_key, b"the server's own certificate", "sha256"))
    durable.write(serving.host.home / CA_FILE, authority.certificate, mode=0o644)
    urls = filter(None, (serving.listen_url, serving.settings.public_url))
    names = ["localhost", "127.0.0.1", "::1"]
    for name in (serving.host.name, socket.gethostname(), *(urllib.parse.urlsplit(u).hostname for u in urls)):
        with contextlib.suppress(ValueError):
            names.append(parse_host(name or ""))
    if domain := serving.settings.listener_domain:
        names.append(f"*.{domain.strip().strip('*.').lower()}")
    return lambda: authority.context(*dict.fromkeys(names))
