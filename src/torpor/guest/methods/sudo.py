"""The guest agent's half of `sudo`, which needs no setuid: it runs the command on the caller's stdio."""

from __future__ import annotations

import os
import re
import signal
import stat
from pathlib import Path
from typing import Any

from .. import spawning, users
from ..agent import Caller, agent
from ..streams import CallError

_STRICT = Path("/etc/torpor-strict-sudo")

_running: dict[str, int] = {}  # the caller's secret token -> pid


def _may_use(user: users.User) -> bool:
    if user.uid == 0 or users.is_administrator(user):
        return True
    if not _STRICT.exists():
        return users.is_default(user) or user.name == "user"
    rule = re.compile(rf"(?m)^{re.escape(user.name)}\s+ALL\s*=\s*(\(.*\))?\s*NOPASSWD:\s*ALL\s*$")
    files = (Path("/etc/sudoers"), *Path("/etc/sudoers.d").glob("*"))
    return any(rule.search(file.read_text(errors="replace")) for file in files if file.is_file())


def check_sudoer(proof: int) -> users.User:
    """Check that the owner of the pipe `proof` may use sudo. gVisor does not report a socket's peer."""
    status = os.fstat(proof)
    user = users.resolve(str(status.st_uid))
    if not stat.S_ISFIFO(status.st_mode) or not _may_use(user):
        message = f"{user.name} may not use sudo; add it to the group sudo"
        raise CallError("permission_denied", message, "ForbiddenError")
    return user


@agent.local_method("sudo.run")
async def run(params: dict[str, Any], caller: Caller) -> dict[str, Any]:
    *stdio, proof = caller.descriptors
    sudoer, user = check_sudoer(proof), users.resolve(params["user"])
    argv, env = params["argv"], spawning.environment(user, {})
    if params["login"]:
        argv = [user.shell, "-l", *argv]
    elif params["shell"]:
        argv = [user.shell, *argv]
    env |= {"HOME": user.home, "SUDO_USER": sudoer.name, "SUDO_COMMAND": " ".join(argv)[:4096]}
    env |= {"SUDO_UID": str(sudoer.uid), "SUDO_GID": str(sudoer.gid), **params["env"]}
    if params["terminal"]:
        os.fchown(next(fd for fd in stdio if os.isatty(fd)), user.uid, -1)
    pid = _running[params["token"]] = spawning.launch(
        argv,
        user=user,
        cwd=user.home if params["login"] and os.path.isdir(user.home) else params["cwd"],
        env=env,
        stdio=stdio,
        mark=params["mark"],  # the caller's, so that its timeout reaches this command too
        terminal=params["terminal"],
        entering=users.resolve("root"),  # a command keeps its caller's folder, open to its user or not
    )
    status = agent.watch_child(pid)
    while caller.descriptors:  # or a pipeline would not see the command close its end
        os.close(caller.descriptors.pop())
    try:
        return {"exit_code": spawning.exit_code(await status)}
    finally:
        del _running[params["token"]]


@agent.local_method("sudo.signal")
async def send_signal(params: dict[str, Any], caller: Caller) -> dict[str, Any]:
    if pid := _running.get(params["token"]):
        if params["signal"] == signal.SIGWINCH:
            spawning.signal_session(pid, signal.SIGWINCH)
        else:
            spawning.send_signal(-pid, params["signal"])
    return {"sent": bool(pid)}
