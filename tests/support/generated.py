"""The files of the manual that come from the code. `scripts/generate` writes them."""

import ast
import functools
import inspect
import itertools
import json
import re
from pathlib import Path

import typer

import torpor
from support import blocking_sdk
from torpor import errors, plugins
from torpor.cli.app import app
from torpor.routes.app import build_app

ROOT = Path(__file__).parents[2]
_CLIENT_SETTINGS = {
    "home": "see its page",
    "cache": "see its page",
    "url": "unset",
    "api_key": "unset",
    "ca_file": "unset",
    "runsc": "`release`",
    "runsc_mirror": "see its page",
}


def openapi():
    document = build_app(None).openapi()
    routes = {
        f"{method} {path}": route
        for path, item in document["paths"].items()
        for method, route in item.items()
    }
    if bare := [name for name, route in routes.items() if not route.get("description")]:
        raise ValueError(f"these routes need a docstring: {bare}")
    return json.dumps(document, indent=1, sort_keys=True) + "\n"


def _summary(thing):
    return " ".join((inspect.getdoc(thing) or "").split("\n\n")[0].split()).replace("|", "\\|")


def _row(*cells):
    if not all(cell.strip("` ") for cell in cells):
        raise ValueError(f"the reference would have an empty cell; describe {cells[0]}")
    return f"| {' | '.join(cells)} |"


def _table(headings, rows):
    return [_row(*headings), "|---" * len(headings) + "|", *rows, ""] if rows else []


def _call(name, function):
    shown = []
    for each in inspect.signature(function).parameters.values():
        if each.name not in ("self", "cls", "idempotency_key"):
            star = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
            shown.append(star + each.name + ("" if each.default is each.empty else f"={each.default!r}"))
    return _row(f"`{name}({', '.join(shown)})`", _summary(function))


def own_docstring(kind):
    """That in the class's source. `__doc__` may be one that `dataclass` made up."""
    return ast.get_docstring(ast.parse(inspect.getsource(kind)).body[0])


def fields(kind):
    """The public attributes of a class, each with the docstring under it, which only its source holds."""
    found = {}
    for base in reversed(kind.__mro__[:-1]):
        body = ast.parse(inspect.getsource(base)).body[0].body
        constructors = [each.body for each in body if getattr(each, "name", None) == "__init__"]
        for statements in (body, *constructors):
            for node, following in itertools.pairwise([*statements, None]):
                if isinstance(node, ast.Assign | ast.AnnAssign):
                    target = ast.unparse(node.target if isinstance(node, ast.AnnAssign) else node.targets[0])
                    if statements is body or target.startswith("self."):
                        text = following.value if isinstance(following, ast.Expr) else None
                        found[target.removeprefix("self.")] = (
                            text.value if isinstance(text, ast.Constant) else ""
                        )
    found |= {
        name: _summary(value)
        for name, value in inspect.getmembers(kind)
        if isinstance(value, property | functools.cached_property)
    }
    return {name: text for name, text in found.items() if not name.startswith("_")}


def sdk():
    lines = []
    for name in torpor.__all__:
        kind = getattr(torpor, name)
        if not inspect.isclass(kind) or issubclass(kind, Exception) or name.startswith("Async"):
            continue
        described = fields(kind)
        calls = [
            _call(each, value)
            for each, value in inspect.getmembers(kind, inspect.isroutine)
            if not each.startswith("_") and each not in ("from_json", *described)
        ]
        if not own_docstring(kind):
            raise ValueError(f"{name} needs a docstring")
        lines += [f"### {'Sandbox.files' if name == 'Files' else name}", "", _summary(kind), ""]
        lines += _table(("Call", "What it does"), calls)
        lines += _table(("Field", "Meaning"), [_row(f"`{each}`", text) for each, text in described.items()])
    return lines


def commands():
    def walk(command, words):
        if children := getattr(command, "commands", None):
            for name in sorted(children):
                yield from walk(children[name], [*words, name])
        elif not command.hidden:
            options = [max(each.opts, key=len) for each in command.params if each.opts[0].startswith("-")]
            summary = " ".join((command.help or "").split("\n\n")[0].split())
            yield _row(f"`{' '.join(words)}`", summary, " ".join(f"`{each}`" for each in options) or "none")

    plugins.modules("torpor.cli.commands")
    return _table(("Command", "What it does", "Options"), [*walk(typer.main.get_command(app), ["torpor"])])


def settings():
    from torpor.daemon import server
    from torpor.settings import Section

    assert server
    pages = {
        path.name: path.read_text()
        for path in sorted((ROOT / "docs").glob("*.md"))
        if path.stem != "reference"
    }
    declared = {name: field for kind in Section.__subclasses__() for name, field in kind.model_fields.items()}
    defaults = {
        name: "see its page"
        if field.default_factory
        else "unset"
        if str(field.default) in ("None", "")
        else f"`{field.default}`"
        for name, field in declared.items()
    }
    lines = ["| Setting | Default | Explained in |", "|---|---|---|"]
    for name, default in sorted((defaults | _CLIENT_SETTINGS).items()):
        variable = f"TORPOR_{name.upper()}"
        where = [
            f"[{page[:-3]}]({page})"
            for page, text in pages.items()
            if re.search(rf"{variable}\b|`{name}`|\b{name} = |--{name.replace('_', '-')}\b", text)
        ]
        lines.append(_row(f"`{variable}`", default, ", ".join(where)))
    return [*lines, ""]


def codes():
    kinds = {
        name: kind
        for name, kind in vars(errors).items()
        if inspect.isclass(kind) and issubclass(kind, errors.TorporError)
    }
    found = {name: {kind.default_code} for name, kind in kinds.items()}
    found["ConflictError"] |= {
        f"sandbox_{state}" for state in ("paused", "stopped", "failed", "terminated", "sleeping")
    }
    for path in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call):
                name = getattr(node.func, "id", getattr(node.func, "attr", None))
                given = [each.value for each in node.keywords if each.arg == "code"]
                if name == "CallError" and node.args:  # the agent's form: code, message, kind
                    given, name = (
                        node.args[:1],
                        getattr(node.args[2], "value", None) if node.args[2:] else "InvalidError",
                    )
                if name in found:
                    found[name] |= {each.value for each in given if isinstance(each, ast.Constant)}
    rows = [
        f"| `{name}` | {kinds[name].status} | {_summary(kinds[name]).split('. ')[0].rstrip('.')} | "
        f"{', '.join(f'`{code}`' for code in sorted(found[name]))} |"
        for name in kinds
    ]
    return ["| Class | HTTP | Means | Codes |", "|---|---|---|---|", *rows, ""]


_REFERENCE = """\
# Reference

`scripts/generate` writes this page and [the OpenAPI document](openapi.json) from the code.
A daemon serves that document at `/v1/openapi.json`. Limits are stated on each feature's page.

## Python

Every call that changes something also takes `idempotency_key=`. Each class that calls the server has a twin
for asyncio, such as `AsyncSandbox` and `AsyncProcess`, with the same calls and fields.
A duration is seconds, a `timedelta`, or text such as `30m`. `...` stands for the default or present value.

{sdk}
## Command line

Times are written as `90`, `30m` or `2h`, and sizes as `512M` or `2GiB`. An error is one line on stderr
and exit code 1. `torpor --install-completion` sets up the shell.

{commands}
## Settings

Each is an environment variable, or a key without `TORPOR_` in `~/.config/torpor/config.toml`; the variable
wins. The daemon reads them as it starts, so run `torpor daemon stop` after a change. An unknown key in the
file is refused. A size needs its unit, as in `memory_reserve = "512M"`, or `B` for bytes. A duration
with none is in seconds. The defaults below are in seconds and bytes. `TORPOR_HOST_NAME` defaults to the
machine's.

{settings}
## Errors

Every error is a `TorporError` with `code`, `retryable` and, where there is one, `sandbox_id`.

{codes}"""


def reference():
    return _REFERENCE.format(
        **{part.__name__: "\n".join(part()) for part in (sdk, commands, settings, codes)}
    )


FILES = {"openapi.json": openapi, "reference.md": reference}

if __name__ == "__main__":
    blocking_sdk.TARGET.write_text(blocking_sdk.source())  # first, since the reference describes it
    for name, make in FILES.items():
        (ROOT / "docs" / name).write_text(make())
