"""The interpreter's main loop, which takes cells from the guest agent one at a time."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import json
import os
import signal
import site
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

from . import formats, notebook, plain

_CONTROL = 3


class AgentPipe:
    """The socket to the guest agent. An interrupt that comes while a message is being sent is deferred."""

    def __init__(self) -> None:
        self.in_cell = False
        self._sending = self._interrupted = False
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._descriptor = os.dup(_CONTROL)  # not inherited
        os.close(_CONTROL)
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)

    def requests(self) -> Iterator[dict[str, Any]]:
        with open(self._descriptor, "rb", closefd=False) as lines:
            for line in lines:
                yield json.loads(line)
                if os.getpid() != self._pid:  # a cell forked, and this is the child
                    os._exit(0)

    def interrupt(self, *_: object) -> None:
        if self._sending:
            self._interrupted = True
        elif self.in_cell:
            raise KeyboardInterrupt

    def send(self, message: dict[str, Any]) -> None:
        for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
            with contextlib.suppress(Exception):  # a cell may have closed or replaced it
                stream.flush()  # type: ignore[union-attr]
        if os.getpid() != self._pid:
            return
        data = memoryview(formats.encode(message))
        with self._lock:
            self._sending = threading.current_thread() is threading.main_thread()
            try:
                while data:
                    data = data[os.write(self._descriptor, data) :]
            finally:
                self._sending = False
        if self._interrupted:
            self._interrupted = False
            self.interrupt()


def _reseed() -> None:
    for name in ("random", "numpy.random"):
        with contextlib.suppress(Exception):  # not imported, or a module of the user's own
            sys.modules[name].seed()


def _set_variables(values: dict[str, str | None]) -> dict[str, str | None]:
    """Set or unset environment variables, and return their former values."""
    former = {name: os.environ.get(name) for name in values}
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    return former


def _engine(link: AgentPipe) -> Callable[[str], None]:
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    if importlib.util.find_spec("IPython") is not None:
        try:
            return notebook.start(module, link.send)
        except Exception as error:
            print(f"torpor: IPython does not start, so this is plain Python: {error!r}", file=sys.stderr)
    return plain.Engine(module, link.send).run


def main() -> None:
    del sys.path[0]
    for name in [name for name in sys.modules if name.partition(".")[0] == "guest"]:
        del sys.modules[name]  # the user may have a module of that name
    sys.argv = [""]
    sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")  # type: ignore[union-attr]
    if site.ENABLE_USER_SITE and site.getusersitepackages() not in sys.path:  # pip may yet create it
        packages = [index for index, path in enumerate(sys.path) if path.endswith("-packages")]
        sys.path.insert(min(packages, default=len(sys.path)), site.getusersitepackages())
    link = AgentPipe()
    run = _engine(link)
    if "" not in sys.path:
        sys.path.insert(0, "")
    for request in link.requests():
        signal.signal(signal.SIGINT, link.interrupt)
        if request["reseed"]:
            _reseed()
        _set_variables(request["lasting_env"])
        former = _set_variables(request["env"])
        importlib.invalidate_caches()
        link.send({"type": "started"})
        try:
            try:
                link.in_cell = True
                run(request["code"])
            finally:
                link.in_cell = False
        except BaseException as error:
            link.send(formats.error(error))
        _set_variables(former)
        link.send({"type": "end"})
