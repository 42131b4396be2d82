"""demo."""

from __future__ import annotations

from torpor.cli.app import app


@app.command()
def demo() -> None:
    """Watch a program survive a pause, a fork and a rollback."""
    from torpor.demo import run

    run()
