"""The options that lead OpenSSH to a sandbox, and their place in the user's `~/.ssh/config`."""

from __future__ import annotations

import codecs
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from torpor.errors import InvalidError

SUFFIX = ".torpor"
DEFAULT_USER = "default"  # ssh must send a name, and this one stands for the image's user

_BEGIN = "# Begin of Torpor's block. `torpor ssh-config --install` replaces it."
_END = "# End of Torpor's block."
_MARKS = re.compile(rb"(?im)^[ \t]*# (begin|end) of Torpor's block\b.*\n?")
_MAX_BYTES = 16 << 20


def options() -> dict[str, str]:
    return {
        "ProxyCommand": _proxy_command(),
        "User": DEFAULT_USER,
        # The server is ssh's own child, with a new key each time. It is TLS that vouches for a remote daemon.
        "StrictHostKeyChecking": "no",
        "UserKnownHostsFile": os.devnull,
        "IdentityFile": "none",
        "CanonicalizeHostname": "no",
        "LogLevel": "ERROR",
    }


def _proxy_command() -> str:
    """Name this very Python, since an editor may have another PATH. `-P` keeps the working folder's out."""
    words = [sys.executable.replace("%", "%%"), "-P", "-m", "torpor", "ssh-proxy", "--"]
    # `%n` is the host as it was typed. `%h` is in lower case, which a sandbox's name need not be.
    if sys.platform == "win32":
        return f'{subprocess.list2cmdline(words)} "%n"'
    return f"{shlex.join(words)} '%n'"


def block() -> str:
    # Before 9.6, ssh would hand the shell a name with a quote in it, such as one from a git submodule.
    hosts = f"""Host *{SUFFIX} "!*'*"\n"""
    return hosts + "".join(f"    {name} {value}\n" for name, value in options().items())


def user_file() -> Path:
    return Path.home() / ".ssh" / "config"


def install(path: Path) -> bool:
    """Put the block in the file, and leave the rest as it is. Returns whether the file changed."""
    path = Path(os.path.realpath(path))  # a link into a folder of dotfiles stays a link
    try:
        with path.open("rb") as file:
            former = file.read(_MAX_BYTES + 1)
    except FileNotFoundError:
        former = b""
    if (text := _with_block(former, path)) == former:
        return False
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, staged = tempfile.mkstemp(dir=path.parent)
    try:
        with open(descriptor, "wb") as new:
            new.write(text)
            new.flush()
            os.fsync(descriptor)
        if path.exists():
            shutil.copymode(path, staged)
        os.replace(staged, path)
    finally:
        Path(staged).unlink(missing_ok=True)
    return True


def _with_block(text: bytes, path: Path) -> bytes:
    """Replace the block where it stands. A new one goes first, since ssh takes an option's first value."""
    if len(text) > _MAX_BYTES or b"\0" in text:
        message = f"{path} is over 16 MiB or is not UTF-8, and was left alone; save it as UTF-8"
        raise InvalidError(message, code="ssh_config_invalid")
    text = text.removeprefix(codecs.BOM_UTF8)  # ssh takes it for part of an option's name
    newline = "\r\n" if b"\r\n" in text else "\n"
    # After `Host *`, the options at the top of the user's file apply to every host again.
    ours = os.fsencode(f"{_BEGIN}\n{block()}Host *\n{_END}\n".replace("\n", newline))
    if not (marks := list(_MARKS.finditer(text))):
        return ours + text
    if [mark[1].lower() for mark in marks] != [b"begin", b"end"]:
        line = text.count(b"\n", 0, marks[-1].start()) + 1
        raise InvalidError(
            f"{path}, line {line}: Torpor's block must have one first and one last line, so the file was "
            "left alone; remove what remains of the block, and repeat the command",
            code="ssh_config_invalid",
        )
    return text[: marks[0].start()] + ours + text[marks[1].end() :]
