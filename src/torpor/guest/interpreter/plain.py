"""Running cells with the standard library alone."""

from __future__ import annotations

import ast
import contextlib
import linecache
import types
from collections.abc import Callable
from typing import Any

from . import formats

_COROUTINE = 0x80  # inspect.CO_COROUTINE, without that module's import time


class Engine:
    def __init__(self, module: types.ModuleType, send: Callable[[dict[str, Any]], None]) -> None:
        self._names, self._send = vars(module), send
        self._count = 0
        self._loop: Any = None

    def run(self, source: str) -> None:
        self._count += 1
        name = f"<cell {self._count}>"
        linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
        tree = ast.parse(source, name)
        ends_in_value = bool(tree.body) and isinstance(tree.body[-1], ast.Expr)
        last: Any = tree.body.pop() if ends_in_value else None
        parts = [(tree, "exec"), *([(ast.Expression(last.value), "eval")] if last else [])]
        flags, value = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, None
        for code in [compile(part, name, mode, flags, dont_inherit=True) for part, mode in parts]:  # type: ignore[call-overload]
            value = eval(code, self._names)
            if code.co_flags & _COROUTINE:
                value = self._finish(value)
        if value is not None:
            self._names["_"] = value
            self._send(formats.result(_forms(value), value, is_main=True))

    def _finish(self, coroutine: Any) -> Any:
        import asyncio

        self._loop = self._loop or asyncio.new_event_loop()
        task = self._loop.create_task(coroutine)
        try:
            return self._loop.run_until_complete(task)
        finally:
            task.cancel()  # or an interrupted cell would go on during the next one


def _forms(value: object) -> dict[str, Any]:
    """The value's forms by media type, from Jupyter's `_repr_*_` methods."""
    bundle: dict[str, Any] = {"text/plain": repr(value)}
    for kind, name in formats.NAMES.items():
        with contextlib.suppress(Exception):
            form = getattr(type(value), f"_repr_{name}_")(value)
            if form is not None:
                bundle[kind] = form[0] if isinstance(form, tuple) else form
    return bundle
