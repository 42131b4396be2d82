"""listener open, ls, link and close."""

from __future__ import annotations

from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import torpor
from torpor.cli import output
from torpor.cli.app import Json, Key, SandboxRef, app
from torpor.errors import NotFoundError


class _OpensByDefault(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if args and args[0] not in (*self.commands, *ctx.help_option_names):
            args = ["open", *args]
        return super().parse_args(ctx, args)


listener = typer.Typer(
    cls=_OpensByDefault,
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Open a sandbox's ports to clients. `listener SANDBOX PORT` is short for `listener open`.",
)
app.add_typer(listener, name="listener")

Port = Annotated[int, typer.Argument(help="The port in the sandbox.")]


@listener.command("open")
@listener.command("add", hidden=True)
@listener.command("create", hidden=True)
def open_port(
    sandbox: SandboxRef,
    port: Port,
    public: Annotated[
        bool, typer.Option("--public", help="HTTP needs no token; raw TCP binds to every address.")
    ] = False,
    tcp: Annotated[bool, typer.Option("--tcp", help="Raw TCP, which has no token.")] = False,
    host_header: Annotated[
        str | None, typer.Option(metavar="HOST", help="The Host header that the program gets.")
    ] = None,
    host_port: Annotated[int | None, typer.Option(help="The host's port for raw TCP. Default: any.")] = None,
    key: Key = None,
    as_json: Json = False,
) -> None:
    """Open a port and print its URL."""
    opened = torpor.Sandbox.get(sandbox).listener(
        port, public, tcp, host_header, host_port=host_port, idempotency_key=key
    )
    if host := _caught_by_proxy(opened.url):
        typer.echo(
            f"HTTP_PROXY is set: add {host} to NO_PROXY, or clients will ask the proxy for it", err=True
        )
    if as_json:
        return output.print_json(opened)
    output.fields({"url": opened.url, "token": opened.token, "link": opened.link() if opened.token else None})


def _caught_by_proxy(url: str) -> str | None:
    """The URL's host, if HTTP_PROXY would capture it. NO_PROXY seldom lists loopback beyond 127.0.0.1."""
    from urllib import parse, request

    host = parse.urlsplit(url).hostname or ""
    caught = (
        url.startswith("http://127.") and "http" in request.getproxies() and not request.proxy_bypass(host)
    )
    return host if caught else None


@listener.command("ls")
@listener.command("list", hidden=True)
def list_ports(sandbox: SandboxRef, as_json: Json = False) -> None:
    """List a sandbox's listeners."""
    found = torpor.Sandbox.get(sandbox).listeners()
    if as_json:
        return output.print_json(found)
    output.table(
        ("PORT", "ACCESS", "URL"),
        ((each.port, "public" if each.public else "private", each.url) for each in found),
    )


def _on_port(sandbox: str, port: int) -> list[Any]:
    """The listeners on a port, the HTTP one first."""
    if found := [each for each in torpor.Sandbox.get(sandbox).listeners() if each.port == port]:
        return found
    message = f"port {port} has no listener; `torpor listener ls {sandbox}` shows those that are open"
    raise NotFoundError(message, code="listener_not_found")


@listener.command()
def link(
    sandbox: SandboxRef,
    port: Port,
    expires_in: Annotated[str, typer.Option(metavar="TIME")] = "1h",
    as_json: Json = False,
) -> None:
    """Print a URL that opens a private listener until it expires."""
    url = _on_port(sandbox, port)[0].link(expires_in)
    output.report({"url": url}, as_json, url)


@listener.command()
@listener.command("rm", hidden=True)
def close(sandbox: SandboxRef, port: Port, as_json: Json = False) -> None:
    """Close a port and end its connections."""
    for each in _on_port(sandbox, port):
        each.close()
    output.report({"port": port, "closed": True}, as_json, f"port {port} is closed")
