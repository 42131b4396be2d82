"""serve, and daemon status and stop."""

from __future__ import annotations

import contextlib
import os
from typing import Annotated

import typer

from torpor import config
from torpor.cli import output
from torpor.cli.app import Json, app, group, request
from torpor.units import format_size

daemon = group("daemon", "Look at, stop or install the daemon.")


@app.command()
def serve(
    listen: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Also answer here, to API keys. Beyond loopback, with TLS."),
    ] = None,
    tls_cert: Annotated[
        str | None, typer.Option("--tls-cert", "--cert", metavar="FILE", help="A PEM certificate chain.")
    ] = None,
    tls_key: Annotated[
        str | None, typer.Option("--tls-key", "--key", metavar="FILE", help="Its private key.")
    ] = None,
    tls_self_signed: Annotated[
        bool, typer.Option("--tls-self-signed", help="Make a certificate, on loopback too.")
    ] = False,
    no_tls: Annotated[
        bool, typer.Option("--no-tls", help="Plain HTTP beyond loopback, as behind a proxy that does TLS.")
    ] = False,
    public_url: Annotated[
        str | None, typer.Option(metavar="URL", help="How people reach this server, for links.")
    ] = None,
    listener_domain: Annotated[
        str | None, typer.Option(metavar="DOMAIN", help="Serve listeners at PORT-ID.DOMAIN.")
    ] = None,
) -> None:
    """Run the daemon in the foreground. Each option is also a setting, such as TORPOR_LISTEN."""
    from torpor.sdk import local

    local.require_linux()
    options = {
        "LISTEN": listen,
        "TLS_CERT": tls_cert,
        "TLS_KEY": tls_key,
        "TLS_SELF_SIGNED": "1" if tls_self_signed else None,
        "NO_TLS": "1" if no_tls else None,
        "PUBLIC_URL": public_url,
        "LISTENER_DOMAIN": listener_domain,
    }
    os.environ.update({f"TORPOR_{name}": value for name, value in options.items() if value is not None})
    with contextlib.ExitStack() as starting:
        starting.enter_context(local.turn_to_start(home := config.home()))
        from torpor.daemon import server

        # The first `torpor key create` has started a daemon. This one adopts its sandboxes.
        if server.check_settings().listen and local.started_by_a_client(home):
            local.stop_daemon(home)
        server.run(ready=starting.close)


@daemon.command()
def status(as_json: Json = False) -> None:
    """Show whether the daemon is running. This does not start it."""
    from torpor import wire
    from torpor.sdk.local import require_linux

    if config.text("url") is None:
        require_linux()
        if wire.daemon_pid(config.home()) is None:
            absent = {"running": False, "pid": None, "url": None, "home": str(config.home())}
            return output.report(
                absent, as_json, f"no daemon runs in {config.home()}; the next call starts one"
            )
    found = {"running": True} | request("GET", "/daemon")
    if as_json:
        return output.print_json(found)
    pool = found["pool"]
    output.fields(
        found
        | {"pool": f"{pool['prepared']} prepared, {pool['ready']} ready, {format_size(pool['memory_bytes'])}"}
    )


@daemon.command()
def stop(as_json: Json = False) -> None:
    """Stop this machine's daemon. Its sandboxes keep running, and the next daemon adopts them."""
    from torpor.sdk.local import require_linux, stop_daemon

    require_linux()
    pid = stop_daemon(config.home())
    output.report(
        {"stopped": pid is not None, "pid": pid},
        as_json,
        "the daemon has stopped" if pid else "no daemon runs",
    )
