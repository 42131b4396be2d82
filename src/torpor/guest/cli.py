"""The `torpor` command inside a guest. Each module in `commands` is a subcommand."""

from __future__ import annotations

import importlib
import os
import sys

from .local import LocalError


def main(argv: list[str]) -> int:
    folder = os.path.join(os.path.dirname(__file__), "commands")
    names = sorted(name[:-3] for name in os.listdir(folder) if name.endswith(".py") and name[0] != "_")

    if not argv or argv[0] not in names:
        asked = bool(argv) and argv[0] in ("-h", "--help")
        lines = ["usage: torpor COMMAND", ""]
        for name in names:
            summary = importlib.import_module(f"{__package__}.commands.{name}").__doc__ or ""
            lines.append(f"  {name:12}{summary.splitlines()[0]}")
        print("\n".join(lines), file=sys.stdout if asked else sys.stderr)
        return 0 if asked else 2
    try:
        return int(importlib.import_module(f"{__package__}.commands.{argv[0]}").main(argv[1:]))
    except LocalError as error:
        print(f"torpor: {error} [{error.code}]", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
