"""torpor image."""

from __future__ import annotations

import dataclasses
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import torpor
from torpor.cli import output
from torpor.cli.app import Json, Key, group, pairs, request
from torpor.errors import InvalidError
from torpor.units import format_size

if TYPE_CHECKING:
    from torpor.sdk.blocking import Image

image = group("image", "Build, import, list and remove images.")

Name = Annotated[
    str | None, typer.Option("--name", "--tag", "-t", help="By default, one made from its digest.")
]
Start = Annotated[str | None, typer.Option(metavar="COMMAND", help="New sandboxes begin with this running.")]
Ready = Annotated[str | None, typer.Option(metavar="COMMAND", help="Succeeds once --start is ready.")]
Warm = Annotated[
    bool, typer.Option("--warm", help="New sandboxes begin with its CMD running, and its HEALTHCHECK passed.")
]
Pull = Annotated[bool, typer.Option("--pull", help="Ask the registry again.")]
Egress = Annotated[
    list[str] | None,
    typer.Option(metavar="RULE", help="Steps reach only these. It also opens a private registry's address."),
]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Do not show the log.")]
Username = Annotated[
    str | None, typer.Option(help="For the registry. The password is read from standard input.")
]

_ARCHIVE = re.compile(r"[./~].*|.*\.(tar|tgz|gz|bz2|xz|zst|oci)")


def _login(username: str | None) -> dict[str, Any]:
    if username is None:
        return {}
    if sys.stdin.isatty():
        return {"username": username, "password": typer.prompt("Password", hide_input=True, err=True)}
    return {"username": username, "password": sys.stdin.readline().rstrip("\r\n")}


def _secret(text: str) -> tuple[str, str | Path]:
    """Read Docker's `--secret`. With neither `src` nor `env`, the id names a variable, or else a file."""
    options = {name.lower(): value for name, value in pairs(text.split(","), "--secret").items()}
    kind, name = options.pop("type", None), options.pop("id", "")
    variable, source = options.pop("env", ""), options.pop("src", "") or options.pop("source", "")
    if options or not name or kind not in (None, "file", "env"):
        raise InvalidError("--secret takes id=ID,src=FILE or id=ID,env=VARIABLE")
    if not (variable or kind == "env" or (not kind and not source and name in os.environ)):
        return name, Path(source or name).expanduser()
    if (variable := variable or source or name) not in os.environ:
        raise InvalidError(f"--secret needs the variable {variable[:80]!r}, which is not set")
    return name, os.environ[variable]


def _show_log(text: str) -> None:
    lines = text.replace("\r\n", "\n").replace("\r", "\n").expandtabs().split("\n")
    print("\n".join(map(output.printable, lines)), end="", file=sys.stderr, flush=True)


def _build(recipe: Image, name: str | None, quiet: bool, as_json: bool, warm: bool, **options: Any) -> None:
    built = (recipe.start() if warm else recipe).build(name, on_log=None if quiet else _show_log, **options)
    output.report(built, as_json, built.name)


@image.command("build")
def build(
    path: Annotated[str, typer.Argument(help="The context, or a Dockerfile.")] = ".",
    file: Annotated[
        str | None, typer.Option("--file", "-f", help="The Dockerfile, if it is elsewhere.")
    ] = None,
    name: Name = None,
    build_arg: Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="Can be repeated.")] = None,
    target: Annotated[str | None, typer.Option(metavar="STAGE", help="By default, the last stage.")] = None,
    secret: Annotated[
        list[str] | None,
        typer.Option(
            metavar="id=ID,src=FILE", help="For RUN --mount. Or id=ID,env=VARIABLE. Can be repeated."
        ),
    ] = None,
    platform: Annotated[str | None, typer.Option(help="Fail unless the host runs this one.")] = None,
    egress: Egress = None,
    start: Start = None,
    ready: Ready = None,
    warm: Warm = False,
    cache: Annotated[bool, typer.Option(help="With --no-cache, run every step again.")] = True,
    pull: Pull = False,
    username: Username = None,
    registry: Annotated[
        str | None, typer.Option(metavar="HOST", help="Whose the login is, if the file names several.")
    ] = None,
    quiet: Quiet = False,
    key: Key = None,
    as_json: Json = False,
) -> None:
    """Build a Dockerfile and print the image's name."""
    recipe = torpor.Image.from_dockerfile(
        file or path,
        file and path,
        args=pairs(build_arg, "--build-arg"),
        target=target,
        secrets=dict(map(_secret, secret or ())),
        platform=platform,
        registry=registry,
        **_login(username),
    )
    options = {"start": start, "ready": ready, "cache": cache, "pull": pull, "egress": egress}
    _build(recipe, name, quiet, as_json, warm, idempotency_key=key, **options)


@image.command("import")
def import_(
    source: Annotated[
        str, typer.Argument(help="An archive, an OCI folder, or a reference such as python:3.12.")
    ],
    given_name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="The same as --name.")] = None,
    name: Name = None,
    select: Annotated[str | None, typer.Option(metavar="TAG", help="Which of an archive's images.")] = None,
    egress: Egress = None,
    start: Start = None,
    ready: Ready = None,
    warm: Warm = False,
    pull: Pull = False,
    username: Username = None,
    quiet: Quiet = False,
    key: Key = None,
    as_json: Json = False,
) -> None:
    """Import an archive or pull from a registry, and print the image's name."""
    if os.path.exists(source) or _ARCHIVE.fullmatch(source):
        recipe = torpor.Image.from_archive(source, tag=select)
    else:
        recipe = torpor.Image.from_registry(source, **_login(username))
    options = {"start": start, "ready": ready, "pull": pull, "egress": egress}
    _build(recipe, name or given_name, quiet, as_json, warm, idempotency_key=key, **options)


@image.command("ls")
def ls(as_json: Json = False) -> None:
    """List the images."""
    found = torpor.Image.list()
    if as_json:
        return output.print_json(found)
    rows = [
        (
            each.name,
            each.digest[:12] if each.digest else "(built on first use)",
            each.size and format_size(each.size),
            "warm" if each.start else None,
            each.built_at and output.local_time(each.built_at),
        )
        for each in found
    ]
    output.table(("NAME", "DIGEST", "SIZE", "START", "BUILT"), rows)


@image.command("show")
def show(name: str, as_json: Json = False) -> None:
    """Describe an image."""
    found = torpor.Image.get(name)
    output.print_json(found) if as_json else output.fields(dataclasses.asdict(found))


@image.command("rm")
def rm(names: list[str], key: Key = None, as_json: Json = False) -> None:
    """Remove images. Their sandboxes and checkpoints are not affected."""
    for name in names:
        torpor.Image.remove(name, idempotency_key=key and f"{key}/{name}")
    output.report({"removed": names}, as_json, f"removed {', '.join(names)}")


@image.command("prune")
def prune(as_json: Json = False) -> None:
    """Empty the cache of build steps and uploads."""
    done = request("DELETE", "/image-cache")
    output.report(done, as_json, f"freed {format_size(done['freed_bytes'])}")
