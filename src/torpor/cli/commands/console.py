"""open."""

from __future__ import annotations

import os
import sys
from typing import Annotated

import typer

import torpor
from torpor.cli import output
from torpor.cli.app import Json, app, request


@app.command("open")
def open_console(
    sandbox: Annotated[str | None, typer.Argument(help="Begin at this sandbox.")] = None,
    no_browser: Annotated[bool, typer.Option("--no-browser", "--print", help="Only print the link.")] = False,
    as_json: Json = False,
) -> None:
    """Sign in to the web console and open it."""
    import webbrowser

    from torpor.sdk.client import connect

    place = "" if sandbox is None else f"&sandbox={torpor.Sandbox.get(sandbox).id}"
    offer, endpoint = request("POST", "/console/sign-in"), connect(blocking=True).endpoint
    # A server may not know the name by which this machine reaches it.
    url = (offer["url"] if endpoint.socket else f"{endpoint.url}/console/#code={offer['code']}") + place
    output.report({"url": url, "expires_in": offer["expires_in"]}, as_json, url)
    if as_json:
        return
    sys.stdout.flush()
    # With no desktop, `webbrowser` would start a text browser, which cannot run the console.
    desktop = sys.platform != "linux" or any(map(os.environ.get, ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY")))
    if no_browser or not desktop or not webbrowser.open(url):
        print(f"Open it within {offer['expires_in'] / 60:.0f} minutes. It works once.", file=sys.stderr)
