"""e2b env."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shlex
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

import typer

from torpor import authorities, config, durable
from torpor.cli import output
from torpor.cli.app import Json, group, request
from torpor.errors import InvalidError, UnauthorizedError

e2b = group("e2b", "Use E2B's SDKs with Torpor.")

_KEY_FILE = "e2b.key"
_KEY_NAME = "e2b"


def _local_key(home: Path, url: str) -> str:
    """Get the API key for E2B's SDKs.

    It is kept in a file and reused, since the records hold only its hash.
    """
    from torpor.sdk.client import Client
    from torpor.sdk.transport import Endpoint, finish

    with contextlib.suppress(OSError, ValueError, InvalidError, UnauthorizedError):
        if kept := (home / _KEY_FILE).read_text("utf-8-sig").strip():
            finish(Client([Endpoint(url)], api_key=kept, blocking=True).json("GET", "/whoami"))
            return kept
    key: str = request("POST", "/keys", {"name": _KEY_NAME, "role": "admin"})["key"]
    durable.write(home / _KEY_FILE, f"{key}\n".encode())
    return key


def _trusting(authority: Path) -> dict[str, str]:
    """Variables that make clients trust an authority.

    Each names one file, which keeps the former roots too.
    """
    import certifi

    found = {}
    for name, default in (("SSL_CERT_FILE", certifi.where()), ("NODE_EXTRA_CA_CERTS", authority)):
        former = Path(os.environ.get(name) or default)
        text = former.read_bytes() if former.is_file() else Path(default).read_bytes()
        if (added := authority.read_bytes()) not in text:
            text += b"\n" + added
        bundle = authorities.folder() / f"bundle-{hashlib.sha256(text).hexdigest()[:16]}.pem"
        bundle.parent.mkdir(parents=True, exist_ok=True)
        if not bundle.exists() or bundle.read_bytes() != text:
            bundle.write_bytes(text)
        found[name] = str(bundle)
    return found


def variables(domain: str | None = None) -> dict[str, str]:
    from torpor.sdk.client import connect

    client = connect(blocking=True)
    if client.home is None and client.endpoint.url != "http://torpor":
        request("GET", "/whoami")  # finds a server that answers, and tries the key
        url = client.endpoint.url
    else:
        url = request("POST", "/daemon/loopback")["url"]
    key = (config.text("api_key") or "").lstrip("\ufeff").strip() or _local_key(
        client.home or config.home(), url
    )
    parts = urlsplit(url)
    found = dict.fromkeys(("E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"), url)
    found["E2B_API_KEY"] = "e2b_" + key.partition("_")[2]
    found["E2B_DOMAIN"] = domain or "sbx.localhost" + (f":{parts.port}" if parts.port else "")
    if client.endpoint.ca_file and parts.scheme == "https":
        found |= _trusting(Path(client.endpoint.ca_file).expanduser().absolute())
    if parts.hostname in ("127.0.0.1", "localhost"):  # or a proxy would be asked for them
        for name in ("NO_PROXY", "no_proxy"):
            former = (os.environ.get(name) or os.environ.get(name.swapcase()) or "").split(",")
            entries = former if former == ["*"] else [*former, parts.hostname, ".localhost"]
            found[name] = ",".join(dict.fromkeys(filter(None, entries)))
    return found


@e2b.command()
def env(
    domain: Annotated[
        str | None,
        typer.Option(metavar="NAME[:PORT]", help="A domain whose subdomains all lead to the server."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Print the settings for E2B's SDKs. Use it as: eval "$(torpor e2b env)"."""
    found = variables(domain)
    if as_json:
        return output.print_json(found)
    for name, value in found.items():
        print(f"export {name}={shlex.quote(value)}")
    if "E2B_DEBUG" in os.environ:  # with it, the SDKs call no server
        print("unset E2B_DEBUG")
