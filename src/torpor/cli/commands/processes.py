"""exec."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

import torpor
from torpor.cli.app import Env, SandboxRef, app, pairs


@app.command("exec")
def exec_(
    sandbox: SandboxRef,
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")],
    env: Env = None,
) -> None:
    """Run a command in a sandbox, and exit as it does."""
    result = torpor.Sandbox.get(sandbox).exec(
        command[0] if len(command) == 1 else command, env=pairs(env, "--env")
    )
    sys.stdout.buffer.write(result.stdout_bytes)
    sys.stderr.buffer.write(result.stderr_bytes)
    raise typer.Exit(result.exit_code)
