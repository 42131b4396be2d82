"""How the interpreter of each language is started, and how a cell is put to it."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
from collections.abc import Iterator
from typing import Any

from . import spawning
from .agent import STATE
from .streams import CallError
from .users import User

_OWN_PYTHON = "/.torpor/python/bin/python3"
# It replaces the working folder in the path, where a json.py of the user's would break the start.
_START_PYTHON = (
    "import sys; sys.path[0] = '/.torpor/agent'; from guest.interpreter.serving import main; main()"
)
# Only the `require` and `import` of this line look for modules from the working folder.
_START_NODE = "require('/.torpor/agent/guest/interpreter/javascript.cjs')((a, b) => import(a, b))"
# Only an interactive shell outlives SIGINT and errors such as `${unset?}`. It reads its commands from the
# socket, and shows its prompts to nobody. Descriptor 251 is the cells' stderr.
_START_BASH = 'exec "$0" --norc --noediting +H +m +o history -i 251>&2 2>/dev/null <&3 3<&-'
_REPORT = '\\builtin printf \'{{"type":"{}","status":%d}}\\n\' "$?" >&0\n'


class Language:
    """A language whose interpreter takes each cell as a line of JSON."""

    signals_first_alone = True  # whether an interrupt first goes to the interpreter, sparing its children

    def command(self, path: str) -> list[str]:
        """The interpreter's argv. It raises if the sandbox has none on this PATH."""
        raise NotImplementedError

    @contextlib.contextmanager
    def request(self, message: dict[str, Any], user: User) -> Iterator[bytes]:
        """What to send for a cell. The block lasts until the cell has ended."""
        yield json.dumps(message).encode() + b"\n"


def _locate(program: str, path: str, package: str) -> str:
    try:
        return spawning.locate(program, path)
    except OSError:
        message = (
            f"this language needs `{program}`, which is not on the sandbox's PATH; install it "
            f"(the package {package}), or use the image code-interpreter"
        )
        raise CallError("language_not_installed", message) from None


class Python(Language):
    def command(self, path: str) -> list[str]:
        try:
            return [spawning.locate("python3", path), "-c", _START_PYTHON]
        except OSError:
            return [_OWN_PYTHON, "-c", _START_PYTHON]


class JavaScript(Language):
    def command(self, path: str) -> list[str]:
        return [_locate("node", path, "nodejs"), "-e", _START_NODE]


class Bash(Language):
    """Bash itself is the interpreter. It gets each cell as a file, since it reads a socket byte by byte."""

    signals_first_alone = False  # it waits for its child before it acts on a signal

    def command(self, path: str) -> list[str]:
        bash = _locate("bash", path, "bash")
        return [bash, "-c", _START_BASH, bash]

    @contextlib.contextmanager
    def request(self, message: dict[str, Any], user: User) -> Iterator[bytes]:
        lasting = [
            f"\\builtin unset {name}\n"
            if value is None
            else f"\\builtin export {name}={shlex.quote(value)}\n"
            for name, value in message["lasting_env"].items()
            if _is_name(name)
        ]
        if refused := next((name for name in message["env"] if not _is_name(name)), None):
            raise ValueError(f"bash cannot have a variable named {refused[:80]!r}")
        env = "".join(f"{name}={shlex.quote(value)} " for name, value in message["env"].items())
        seed = f"RANDOM={int.from_bytes(os.urandom(3))}\n" * message["reseed"]
        path = f"{STATE}/cell-{os.urandom(4).hex()}.sh"
        # An interrupt abandons one line, so the end is reported by the next.
        cell = f"{env}\\source {path} </dev/null 2>&251 251>&-\n"
        lines = [*lasting, seed, _REPORT.format("started")[:-1], "; ", cell, _REPORT.format("end")]
        try:
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o400), "wb") as file:
                os.fchown(file.fileno(), user.uid, user.gid)
                file.write(message["code"].encode(errors="replace"))
            yield os.fsencode("".join(lines))
        finally:
            with contextlib.suppress(OSError):
                os.unlink(path)


def _is_name(name: str) -> bool:
    return name.isascii() and name.isidentifier()


LANGUAGES: dict[str, Language] = {"python": Python(), "javascript": JavaScript(), "bash": Bash()}
