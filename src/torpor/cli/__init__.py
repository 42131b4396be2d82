"""The `torpor` command. Each module in `commands` adds its own to `app.app`.

Those modules import the SDK inside their functions, so that help and completion stay quick. `checks` is
behind `doctor` and `setup`. `output`, `progress` and `transfer_progress` print, and `foreground` and
`terminal` join a process to this terminal. `forwarding` serves a sandbox's ports on this machine.
"""

from __future__ import annotations

import json
import os
import sys

from torpor import plugins
from torpor.errors import TorporError


def main() -> None:
    from torpor.cli.app import app

    plugins.modules("torpor.cli.commands")
    try:
        app(prog_name="torpor")
    except TorporError as error:
        _fail(error)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except OSError as error:
        _fail(TorporError(f"{error.filename or 'a file'}: {error.strerror or error}", code="local_file"))


def _fail(error: TorporError) -> None:
    from torpor.cli.output import printable

    arguments = sys.argv[: sys.argv.index("--")] if "--" in sys.argv else sys.argv
    if "--json" in arguments:
        print(json.dumps({"error": error.to_json()}))
    print(f"error: {printable(' '.join(str(error).split()))} [{error.code}]", file=sys.stderr)
    sys.exit(1)
