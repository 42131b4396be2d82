"""serve, and daemon status and stop."""

from __future__ import annotations

from torpor import config
from torpor.cli import output
from torpor.cli.app import Json, app, group, request
from torpor.units import format_size

daemon = group("daemon", "Look at, stop or install the daemon.")


@app.command()
def serve() -> None:
    """Run the daemon in the foreground."""
    from torpor.sdk.local import require_linux

    require_linux()
    from torpor.daemon.server import run

    run()


@daemon.command()
def status(as_json: Json = False) -> None:
    """Say whether the daemon runs. This does not start it."""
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
    """Stop this machine's daemon. Its sandboxes go on, and the next one adopts them."""
    from torpor.sdk.local import require_linux, stop_daemon

    require_linux()
    pid = stop_daemon(config.home())
    output.report(
        {"stopped": pid is not None, "pid": pid},
        as_json,
        "the daemon has stopped" if pid else "no daemon runs",
    )
