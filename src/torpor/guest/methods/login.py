"""Gives a login shell back the sandbox's PATH, which /etc/profile sets afresh in many images."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
from typing import Any

from .. import spawning
from ..agent import BIN, STATE, agent

# First, so that the image's own scripts add to what it restores; last, in case one of them resets it again.
LINKS = ("/etc/profile.d/00-torpor.sh", "/etc/profile.d/zz-torpor.sh")

_PROFILE = "/etc/profile"
_SCRIPT = f"{STATE}/profile.sh"
_HOOK = f"\nif [ -r {_SCRIPT} ]; then . {_SCRIPT}; fi\n".encode()
_RESET = re.compile(rb"^[^#\n]*\bPATH=(?!.*\$\{?PATH\b)", re.MULTILINE)
_MAX_PROFILE = 1 << 20

# A PATH with `BIN` in it has not been reset. Folders that only the profile names are kept: in
# front if it put them before all of the sandbox's and the system's, and otherwise behind.
_RESTORE = """\
case ":$PATH:" in *:{bin}:*) ;; *)
    _torpor_path={path}
    _torpor_path=${{{variable}:-$_torpor_path}} _torpor_rest=$PATH: _torpor_first= _torpor_met=
    while [ -n "$_torpor_rest" ]; do
        _torpor_one=${{_torpor_rest%%:*}} _torpor_rest=${{_torpor_rest#*:}}
        case "::$_torpor_path:" in
            *:"$_torpor_one":*) _torpor_met=1 ;;
            *) case :{system}: in *:"$_torpor_one":*) _torpor_met=1 ;; esac
               if [ -n "$_torpor_met" ]; then _torpor_path=$_torpor_path:$_torpor_one
               else _torpor_first=$_torpor_first$_torpor_one:; fi ;;
        esac
    done
    PATH=$_torpor_first$_torpor_path
    case ":$PATH:" in *:{bin}:*) ;; *) PATH={bin}:$PATH ;; esac
    export PATH
    unset _torpor_path _torpor_rest _torpor_first _torpor_met _torpor_one
esac
"""


@agent.on_config
def write_script(former: dict[str, Any]) -> None:
    """Write the script with the PATH in it, since `su -` and sshd pass on none of the caller's variables."""
    if not former or former.get("env", {}).get("PATH") != agent.config.get("env", {}).get("PATH"):
        path = shlex.quote(spawning.sandbox_path())
        with open(f"{_SCRIPT}.new", "w", errors="surrogateescape") as file:
            file.write(
                _RESTORE.format(
                    bin=BIN, path=path, variable=spawning.COMMAND_PATH, system=spawning.DEFAULT_PATH
                )
            )
        os.replace(f"{_SCRIPT}.new", _SCRIPT)


@agent.on_boot
async def install() -> None:
    for link in LINKS:
        with contextlib.suppress(OSError):
            os.makedirs(os.path.dirname(link), exist_ok=True)
            os.symlink(_SCRIPT, link)
    # A profile that sets the PATH after reading that folder, or never reads it, needs a line of its own.
    with contextlib.suppress(OSError), open(os.open(_PROFILE, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        text = re.sub(rb"(?m)^[ \t]*#.*", b"", file.read(_MAX_PROFILE) or b"")
        if _HOOK not in text and _RESET.search(text.rpartition(b"profile.d")[2]):
            with open(_PROFILE, "ab") as profile:
                profile.write(_HOOK)
