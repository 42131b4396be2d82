"""Writes the SDK's blocking classes from their `Async` twins. `scripts/generate` runs it.

Editors and type checkers read only what is spelled out, so each call is written with its signature and its
docstring. Its body runs the twin's coroutine on a blocking client.
"""

import ast
import importlib
import inspect
import re
import subprocess
import sys
import textwrap
from pathlib import Path

TARGET = Path(__file__).parents[2] / "src/torpor/sdk/blocking.py"

# Each class: the module of its twin, and its base. What the base defines is not generated.
CLASSES = {
    "Approval": ("approvals", "approvals.BaseApproval"),
    "Checkpoint": ("checkpoints", "checkpoints.BaseCheckpoint"),
    "Context": ("code", "code.BaseContext"),
    "Files": ("files", "base.Handle"),
    "Group": ("groups", "group_values.BaseGroup"),
    "Image": ("images", "images.BaseImage"),
    "Listener": ("listeners", "listeners.BaseListener"),
    "Process": ("processes", "processes.BaseProcess"),
    "Sandbox": ("sandbox", "events.BlockingEventCalls"),
    "Secret": ("secrets", "secrets.BlockingSecret"),
    "Volume": ("volumes", "volumes.BaseVolume"),
}

_HEADER = '''\
"""The blocking classes. `scripts/generate` writes this file from their `Async` twins: do not edit it.

Each call runs its twin's coroutine, through a private subclass of the twin that uses a blocking client.
"""

from __future__ import annotations

import builtins
from collections.abc import Generator
from torpor.sdk.transport import finish, iterate
from torpor.sdk.watches import Watch
'''


def _find(path):
    module, name = path.split(".")
    return getattr(importlib.import_module(f"torpor.sdk.{module}"), name)


def _blocking_words(source):
    """`AsyncProcess` becomes `Process`, `async with` becomes `with`, `__aexit__` becomes `__exit__`."""
    return re.sub(r"\bAsync(?!Iterable)(?=[A-Z])|\basync |\bawait |(?<=__)a(?=enter|exit)", "", source)


def _imports(function, node):
    """The import statements for the names in a function's signature."""
    module = inspect.getmodule(function)
    statements = {}
    for each in ast.parse(inspect.getsource(module)).body:
        if isinstance(each, ast.ImportFrom):
            statements |= {alias.name: f"from {each.module} import {alias.name}" for alias in each.names}
        elif isinstance(each, ast.Import):
            statements |= {alias.name: f"import {alias.name}" for alias in each.names}
    names = {
        each.id for each in (*ast.walk(node.args), *ast.walk(node.returns)) if isinstance(each, ast.Name)
    }
    return {
        statements.get(name, f"from {module.__name__} import {name}") for name in names & vars(module).keys()
    }


def _arguments(args):
    return [
        *(each.arg for each in (*args.posonlyargs, *args.args)[1:]),
        *([f"*{args.vararg.arg}"] if args.vararg else []),
        *(f"{each.arg}={each.arg}" for each in args.kwonlyargs),
        *([f"**{args.kwarg.arg}"] if args.kwarg else []),
    ]


def _converted(value, kind, owner, on_class):
    """The expression that turns `value`, the twin's result, into the blocking type `kind`."""
    if listed := re.fullmatch(r"builtins\.list\[(\w+)\]", kind):
        each = _converted("each", listed[1], owner, on_class)
        return value if each == "each" else f"[{each} for each in {value}]"
    if mapped := re.fullmatch(r"dict\[str, (\w+)\]", kind):
        each = _converted("each", mapped[1], owner, on_class)
        return value if each == "each" else f"{{key: {each} for key, each in {value}.items()}}"
    # A list says `S` or `G`, or names its class, since Jedi misreads `list[Self]`.
    if kind in ("Self", "S", "G", owner):
        return f"{value}._as(cls)" if on_class else f"self._adopt({value})"
    if kind == "Watch":
        return f"Watch({value})"
    return f"{value}._as({kind})" if kind in CLASSES else value


def _method(owner, member):
    """The source of one blocking member, and the imports that it needs."""
    function = getattr(member, "fget", None) or getattr(member, "__func__", member)
    source = textwrap.dedent(inspect.getsource(function))
    node = ast.parse(source).body[0]
    if node.name in ("__aenter__", "__aexit__"):  # copied, so that they use the blocking class's own calls
        return _blocking_words(source), _imports(function, node)
    if not function.__doc__:
        raise ValueError(f"{function.__qualname__} needs a docstring")

    on_class = isinstance(member, classmethod)
    view = [] if on_class else [f"self._as(_{owner})"]
    if isinstance(member, property):
        value = f"{view[0]}.{node.name}"
    else:  # through the class, since the view would also find a wrapper that was set on the handle
        value = f"_{owner}.{node.name}({', '.join([*view, *_arguments(node.args)])})"
    # Inside a class that has a call named `list`, the bare name means that call.
    returns = re.sub(r"(?<![.\w])list\[", "builtins.list[", _blocking_words(ast.unparse(node.returns)))
    if inspect.isasyncgenfunction(function):
        value, returns = f"iterate({value})", returns.removesuffix("]") + ", None]"
    elif inspect.iscoroutinefunction(function):
        value = f"finish({value})"
    lines = [
        *(f"@{ast.unparse(each)}" for each in node.decorator_list),
        f"def {node.name}({ast.unparse(node.args)}) -> {returns}:",
        f"    {ast.get_source_segment(source, node.body[0])}",
        f"    return {_converted(value, returns, owner, on_class)}",
    ]
    return "\n".join(lines), _imports(function, node)


def _ruff(*command, source):
    ruff = [sys.executable, "-m", "ruff", *command, "--quiet", "--stdin-filename", TARGET, "-"]
    return subprocess.check_output(ruff, input=source, text=True, cwd=TARGET.parents[3])


def source():
    imports, classes = set(), []
    for name, (module, base_path) in CLASSES.items():
        twin, base = _find(f"{module}.Async{name}"), _find(base_path)
        imports |= {f"from {each.__module__} import {each.__name__}" for each in (twin, base)}
        body = [f'"""{_blocking_words(inspect.getdoc(twin))}"""', "_blocking = True"]
        for attribute in dir(twin):
            public = not attribute.startswith("_") or attribute in ("__aenter__", "__aexit__", "__getitem__")
            if public and not hasattr(base, attribute):
                method, needed = _method(name, inspect.getattr_static(twin, attribute))
                body.append(method)
                imports |= needed
        classes += [
            f"class _{name}({twin.__name__}):\n    _blocking = True",
            f"class {name}({base.__name__}):\n" + textwrap.indent("\n\n".join(body), "    "),
        ]
    text = "\n".join([_HEADER, *sorted(imports), *classes])
    return _ruff("format", source=_ruff("check", "--select=I,F401,F811", "--fix", source=text))
