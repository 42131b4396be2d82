"""mcp."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from torpor import config
from torpor.cli.app import app
from torpor.errors import InvalidError

if TYPE_CHECKING:
    import socket
    import ssl


@app.command()
def mcp(
    listen: Annotated[
        str | None,
        typer.Option("--listen", "--http", metavar="HOST:PORT", help="Serve HTTP to callers with a key."),
    ] = None,
    tls_cert: Annotated[Path | None, typer.Option(help="A PEM certificate chain.")] = None,
    tls_key: Annotated[Path | None, typer.Option(help="Its private key.")] = None,
    no_tls: Annotated[
        bool, typer.Option("--no-tls", help="Plain HTTP beyond loopback, as behind a proxy that does TLS.")
    ] = False,
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(metavar="ORIGIN", help="Let pages of this origin call it over HTTP. Can be repeated."),
    ] = None,
) -> None:
    """Run the MCP server, which gives an agent sandboxes as tools. It uses stdio by default."""
    from torpor.mcp import server

    if listen is None:
        server.build_server().run("stdio")
    else:
        server.serve_http(
            listen,
            tls_cert,
            tls_key,
            lambda url: print(url, flush=True),
            _own_certificate,
            no_tls=no_tls,
            origins=allow_origin or (),
        )


def _own_certificate(listener: socket.socket, name: str) -> ssl.SSLContext:
    """Make a certificate under an authority of its own, since a client's machine has no operator key."""
    if sys.platform != "linux":
        raise InvalidError("beyond loopback, give --tls-cert and --tls-key, or else --no-tls")
    from torpor import durable
    from torpor.network import self_signed

    home = config.ensure_home(config.home())
    if not (secret := home / "mcp.key").exists():
        durable.write(secret, os.urandom(32))
    authority = self_signed.authority_for(secret.read_bytes())
    durable.write(published := home / "mcp-ca.pem", authority.certificate, mode=0o644)
    print(f"this server has made its own certificate; its clients must trust {published}", file=sys.stderr)
    return self_signed.renewing_context(self_signed.contexts(authority, listener, [name]))
