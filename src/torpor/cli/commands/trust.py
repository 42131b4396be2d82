"""trust."""

from __future__ import annotations

import re
from typing import Annotated

import typer

from torpor import authorities, config
from torpor.cli import output
from torpor.cli.app import Json, app
from torpor.errors import InvalidError, SetupError, TorporError, UnavailableError

_MAX_BYTES = 64 << 10


@app.command()
def trust(
    fingerprint: Annotated[str, typer.Argument(help="What `torpor daemon status` shows on the server.")],
    as_json: Json = False,
) -> None:
    """Trust the self-signed certificate of the server in TORPOR_URL."""
    from torpor.sdk.client import connect

    wanted = fingerprint.strip().replace(":", "").lower()
    if not re.fullmatch("[0-9a-f]{64}", wanted):
        raise InvalidError("a fingerprint is 64 hex digits; `torpor daemon status` shows it on the server")
    urls = [each.url for each in connect(blocking=True).endpoints if each.url.startswith("https:")]
    if not urls:
        raise InvalidError("set TORPOR_URL to the server, as https://HOST:PORT", code="invalid_setting")
    files, failures = {}, []
    for url in urls:  # a host that is down, or has another certificate, does not hold up the rest
        try:
            certificate = _authority(url, wanted)
        except TorporError as error:
            failures.append(error)
            continue
        (path := authorities.path_for(url)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(certificate)
        files[url] = str(path)
    if files and not (failures and as_json):
        note = "; unset TORPOR_CA_FILE, which is used instead" if config.text("ca_file") else ""
        output.report({"trusted": files}, as_json, f"this user now trusts {', '.join(files)}{note}")
    if failures:
        raise failures[0]


def _authority(url: str, wanted: str) -> bytes:
    """Fetch a server's CA certificate, unverified and with no key. Only the fingerprint vouches for it."""
    import httpx
    from cryptography import x509
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.serialization import Encoding

    text = b""
    try:
        with httpx.stream(
            "GET", f"{url}/{authorities.FILE}", verify=False, trust_env=False, timeout=30
        ) as got:
            for data in got.iter_raw():
                if len(text := text + data) > _MAX_BYTES:
                    break
        certificate = x509.load_pem_x509_certificate(text).public_bytes(Encoding.PEM)  # and none behind it
        found = authorities.fingerprint(certificate)
    except httpx.TransportError as error:
        raise UnavailableError(f"no TLS connection to {url}: {error}", code="connection_lost") from error
    except (ValueError, UnsupportedAlgorithm):
        message = f"{url} has not made its own certificate; for a private authority, set TORPOR_CA_FILE"
        raise SetupError(message, code="tls_untrusted") from None
    if found != wanted:  # naming the one that was found would invite pasting it
        message = f"{url} has another fingerprint: it is another server, or somebody is in between"
        raise SetupError(message, code="tls_untrusted")
    return certificate
