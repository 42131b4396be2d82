"""demo."""

from __future__ import annotations

from torpor.cli.app import app


@app.command()
def demo() -> None:
    """See a program live through a pause, a fork and a rollback."""
    from torpor.demo import run

    run()
