"""Gets a script to its shell, and spares the shell where that changes nothing."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence

_MAX_ARGUMENT = (128 << 10) - 1  # the kernel's limit, in bytes
_PIECE = _MAX_ARGUMENT // 4  # in characters
_SHELLS = ("bash", "sh", "dash")
_OPTION = re.compile(r"[-+][A-Za-z]+|--[a-z]*|pipefail")
_PLAIN_WORDS = re.compile(r"[\w./-]+( [\w./:@%+,=-]+)*", re.ASCII)
_ALSO_IN_THE_SHELL = re.compile(r"(echo|printf|pwd|test|kill|time|cd|command|type|read|wait|umask|ulimit)\b")


def plain_words(script: str, env: Mapping[str, str]) -> list[str] | None:
    """The argv that a script stands for, if a shell would only split its words."""
    if len(script) > _PIECE or "BASH_ENV" in env or _ALSO_IN_THE_SHELL.match(script):
        return None
    return script.split() if _PLAIN_WORDS.fullmatch(script) else None


def within_limit(argv: Sequence[str]) -> Sequence[str]:
    """Rewrite `sh -c SCRIPT` if the script is too long for one argument. The shell joins it from several."""
    if os.path.basename(argv[0]) not in _SHELLS:
        return argv
    at = next((at for at in range(1, len(argv)) if not _OPTION.fullmatch(argv[at])), 0)
    script, has_c = argv[at], any(re.match(r"-[A-Za-z]*c", option) for option in argv[1:at])
    if not has_c or len(os.fsencode(script)) <= _MAX_ARGUMENT:
        return argv
    pieces = [script[start : start + _PIECE] for start in range(0, len(script), _PIECE)]
    joined = "".join(f"${{{number}}}" for number in range(1, len(pieces) + 1))
    name, *arguments = argv[at + 1 :] or argv[:1]
    return [*argv[:at], f'eval "shift {len(pieces)}; {joined}"', name, *pieces, *arguments]
