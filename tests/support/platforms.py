"""A Python that passes for one on macOS or Windows, to Torpor's own code."""

import sys

# Libraries choose their code by the platform as they load, so they load first.
_PRELUDE = """
import asyncio, os, select, signal, socket, sys
import anyio, httpcore, httpx, rich.console, typer, websockets.sync.client
sys.platform = {platform!r}
absent = {{os: "O_PATH pidfd_open memfd_create sched_getaffinity", select: "epoll", socket: "SO_PEERCRED"}}
modules = ["uvloop", "httptools"]
if sys.platform == "win32":
    absent[os] += " fork geteuid getuid O_NOFOLLOW O_DIRECTORY O_NONBLOCK O_CLOEXEC"
    absent[socket] += " AF_UNIX"
    socket.socketpair.__defaults__ = (socket.AF_UNIX, socket.SOCK_STREAM, 0)  # Windows has one, made with TCP
    absent[signal] = "SIGKILL SIGWINCH SIGHUP SIGPIPE"
    modules += ["fcntl", "termios", "tty", "pty", "pwd", "grp", "resource"]
for module, names in absent.items():
    for name in names.split():
        delattr(module, name)
sys.modules.update(dict.fromkeys(modules))
"""


def python_on(platform, code):
    return [sys.executable, "-c", _PRELUDE.format(platform=platform) + code]
