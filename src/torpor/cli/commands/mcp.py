"""mcp."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from torpor.cli.app import app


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
) -> None:
    """Give an agent sandboxes over MCP, on stdio by default."""
    from torpor.mcp import server

    if listen is None:
        server.build_server().run("stdio")
    else:
        server.serve_http(listen, tls_cert, tls_key, lambda url: print(url, flush=True), no_tls=no_tls)
