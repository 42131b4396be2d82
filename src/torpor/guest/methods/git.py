"""Lets git find a clean tree clean after its files have got new inode numbers.

That happens at a start, and on a volume at each restore. Most of git's commands then compare the contents.
The few that trust the index, such as `apply --index`, get a refresh of it first. Telling git to ignore inode
numbers instead would make it miss a file that is replaced by one of the same size and date.
"""

from __future__ import annotations

import os
from typing import Any

from .. import spawning
from ..agent import BIN, STATE, agent

_PATH = f"{STATE}/git"  # where `git` in `BIN` leads. Until this exists, a search of PATH passes over that.
_SCRIPT = f"""\
#!/bin/sh
git= rest=$PATH:
while [ -n "$rest" ] && [ -z "$git" ]; do
    one=${{rest%%:*}}/git rest=${{rest#*:}}
    if [ -f "$one" ] && [ -x "$one" ] && ! [ "$one" -ef {_PATH} ]; then git=$one; fi
done
if [ -z "$git" ]; then echo "git: not found" >&2; exit 127; fi
refresh() (
    left=$#
    while [ "$left" -gt 0 ]; do
        case $1 in
            -C | -c | --git-dir | --work-tree | --namespace) [ "$left" -gt 1 ] || exit
                set -- "$@" "$1" "$2"; shift 2; left=$((left - 2)) ;;
            -*) set -- "$@" "$1"; shift; left=$((left - 1)) ;;
            apply | checkout-index | diff-files | diff-index | read-tree | reset)
                shift "$left"; exec "$git" "$@" update-index -q --unmerged --refresh ;;
            *) exit ;;
        esac
    done
)
case "$GIT_OPTIONAL_LOCKS: $* " in
    0:*) ;;
    *" apply "* | *" checkout-index "* | *" diff-files "* | *" diff-index "* | *" read-tree "* | *" reset "*)
        refresh "$@" < /dev/null > /dev/null 2>&1 ;;
esac
exec "$git" "$@"
"""


def install() -> None:
    """Put the script in front of git, if the sandbox has git."""
    folders = [each for each in spawning.sandbox_path().split(":") if each != BIN]
    has_git = any(os.path.isfile(f"{folder}/git") for folder in folders)
    if has_git and os.path.exists("/bin/sh") and not os.path.exists(_PATH):
        with open(os.open(_PATH, os.O_WRONLY | os.O_CREAT, 0o755), "w") as file:
            file.write(_SCRIPT)


@agent.on_config
def install_for_volumes(former: dict[str, Any]) -> None:
    if agent.config.get("volumes"):
        install()
