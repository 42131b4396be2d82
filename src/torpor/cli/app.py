"""The command group, and the arguments that many commands take."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any

import typer

import torpor
from torpor.errors import InvalidError
from torpor.units import MIB, parse_size

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
SandboxRef = Annotated[str, typer.Argument(metavar="SANDBOX", help="An id or a name.")]
Labels = Annotated[
    list[str] | None, typer.Option("--label", "-l", metavar="KEY=VALUE", help="Can be repeated.")
]
Env = Annotated[list[str] | None, typer.Option("--env", "-e", metavar="KEY=VALUE", help="Can be repeated.")]
Key = Annotated[
    str | None,
    typer.Option("--idempotency-key", help="Makes a retry safe: a repeated key gets the first result."),
]
Ttl = Annotated[str | None, typer.Option(metavar="TIME", help="Terminate after this long, such as 2h.")]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"torpor {torpor.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Sandboxes for AI agents that cost nothing while they wait."""


def group(name: str, summary: str) -> typer.Typer:
    """A command with subcommands, such as `torpor daemon`."""
    made = typer.Typer(no_args_is_help=True, help=summary, rich_markup_mode=None)
    app.add_typer(made, name=name)
    return made


def pairs(entries: Sequence[str] | None, option: str) -> dict[str, str]:
    for entry in entries or ():
        if "=" not in entry:
            raise InvalidError(f"{option} takes KEY=VALUE, not {entry[:80]!r}")
    return dict(entry.split("=", 1) for entry in entries or ())


def megabytes(size: str) -> int:
    """Parse a size and round it up to MiB. A bare number counts in MiB."""
    return -(-parse_size(size, unit=MIB) // MIB)


def request(method: str, path: str, body: Any = None, **options: Any) -> Any:
    """Call a route under /v1 that the SDK has no method for."""
    from torpor.sdk.client import connect
    from torpor.sdk.transport import finish

    return finish(connect(blocking=True).json(method, path, body, **options))
