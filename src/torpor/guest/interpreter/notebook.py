"""Running cells with the image's IPython: magics, shell escapes, `display` and inline figures."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
import types
from collections.abc import Callable
from typing import Any

from . import formats


def start(module: types.ModuleType, send: Callable[[dict[str, Any]], None]) -> Callable[[str], None]:
    import subprocess  # here, since the plain interpreter starts sooner without it

    core: Any = importlib.import_module("IPython.core.interactiveshell")
    if importlib.util.find_spec("matplotlib_inline") is not None:
        os.environ.setdefault("MPLBACKEND", "module://matplotlib_inline.backend_inline")

    class Hook(core.DisplayHook):  # type: ignore[misc]
        def write_output_prompt(self) -> None:
            pass

        def compute_format_data(self, result: object) -> Any:
            self.value = result
            return super().compute_format_data(result)

        def write_format_data(self, format_dict: dict[str, Any], md_dict: object = None) -> None:
            send(formats.result(format_dict, self.__dict__.pop("value", None), is_main=True))

        def finish_displayhook(self) -> None:
            self._is_active = False

    class Publisher(core.DisplayPublisher):  # type: ignore[misc]
        def publish(self, data: dict[str, Any], *_: object, **__: object) -> None:
            send(formats.result(data, is_main=False))

        def clear_output(self, wait: bool = False) -> None:
            pass

    class Shell(core.InteractiveShell):  # type: ignore[misc]
        def showtraceback(self, *_: object, **__: object) -> None:
            if (raised := sys.exc_info()[1]) is not None and not isinstance(raised, SystemExit):
                self.shown = raised

        showsyntaxerror = showindentationerror = showtraceback

        def enable_gui(self, gui: object = None) -> None:
            pass

        def enable_matplotlib(self, gui: object = None) -> Any:
            """Flush open figures first: before 3.8, matplotlib discards them when a backend is chosen."""
            if inline := sys.modules.get("matplotlib_inline.backend_inline"):
                inline.flush_figures()
            return super().enable_matplotlib(gui)

        def ask_exit(self) -> None:
            raise SystemExit

        def system(self, cmd: str) -> None:
            """Run a shell escape on the interpreter's own descriptors, so that an interrupt ends the cell."""
            command = self.var_expand(cmd, depth=1)
            sys.stdout.flush()
            program = "/bin/bash" if os.path.exists("/bin/bash") else None
            self.user_ns["_exit_code"] = subprocess.call(command, shell=True, executable=program)

    config = importlib.import_module("traitlets.config").Config()
    config.HistoryManager.enabled = False
    config.InteractiveShell.colors = "nocolor"
    shell = Shell.instance(
        config=config, user_module=module, displayhook_class=Hook, display_pub_class=Publisher
    )
    shell.display_formatter.active_types = shell.display_formatter.format_types
    importlib.import_module("warnings").filterwarnings("ignore", "To exit: use")

    def run(source: str) -> None:
        shell.shown = None
        outcome = shell.run_cell(source, store_history=True)
        getattr(shell.history_manager, "outputs", {}).clear()  # IPython 9 keeps a copy of all that is printed
        for raised in (outcome.error_before_exec, outcome.error_in_exec, shell.shown):
            if raised is not None:
                return send(formats.error(raised))

    return run
