"""Starting a program as a user, and finding everything that it has started.

The guest agent finds the program and checks the folder as the user, and `spawner` starts it.

A descendant may leave its session, lose its parent and clear its environment, but it keeps its
resource limits. RLIMIT_RSS is enforced by no kernel, so a huge value in it marks a process's family.
"""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import errno
import itertools
import os
import resource
import signal
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from . import shells
from .agent import BIN, agent
from .profiles.evaluation import BASH, login_environment
from .spawner_client import program_pids, spawner
from .streams import CallError
from .terminal import tty_descriptor
from .users import User, working_folder

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
COMMAND_PATH = "TORPOR_PATH"  # a PATH given to one command, for a login shell to restore
FIRST_MARK = 1 << 52
marks = itertools.count(FIRST_MARK)

# The C library's wrappers change every thread, and other threads are at work as root.
_SETGROUPS, _SETRESUID, _SETRESGID = (159, 147, 149) if os.uname().machine == "aarch64" else (116, 117, 119)
_libc = ctypes.CDLL(None, use_errno=True)


def _syscall(number: int, *arguments: object) -> None:
    if _libc.syscall(number, *(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments)):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@contextlib.contextmanager
def acting_as(user: User) -> Iterator[None]:
    """Act as `user` in this thread. Never await inside."""
    try:
        _syscall(_SETGROUPS, len(user.groups), (ctypes.c_uint * len(user.groups))(*user.groups))
        _syscall(_SETRESGID, user.gid, user.gid, 0)
        _syscall(_SETRESUID, user.uid, user.uid, 0)
        yield
    finally:
        _syscall(_SETRESUID, 0, 0, 0)
        _syscall(_SETRESGID, 0, 0, 0)
        _syscall(_SETGROUPS, 0, None)


def sandbox_path() -> str:
    path: str = agent.config.get("env", {}).get("PATH", DEFAULT_PATH)
    return path if BIN in path.split(":") else f"{BIN}:{path}"  # first: an image's sudo may need setuid


def environment(user: User, extra: Mapping[str, str]) -> dict[str, str]:
    env = {"HOME": user.home, "USER": user.name, "LOGNAME": user.name, "SHELL": user.shell}
    env |= {"LANG": "C.UTF-8", **agent.config.get("env", {}), "PATH": sandbox_path()}
    if "PATH" in extra:
        env[COMMAND_PATH] = extra["PATH"]
    return env | dict(extra)


def folder_for(user: User, cwd: str | None) -> str:
    """A working directory as an absolute path."""
    cwd = cwd or ""
    if cwd == "~" or cwd.startswith("~/"):
        cwd = user.home + cwd[1:]
    return os.path.join(working_folder(user), cwd).rstrip("/") or "/"


def enter(folder: str) -> None:
    try:
        os.chdir(folder)
    except NotADirectoryError:
        raise CallError("cwd_not_a_folder", f"the working directory {folder!r} is not a folder") from None
    except PermissionError:
        message = f"this user may not enter {folder!r}; choose another working directory or user"
        raise CallError("permission_denied", message, "ForbiddenError") from None
    except OSError:
        message = f"the working directory {folder!r} does not exist; create it first"
        raise CallError("cwd_not_found", message, "NotFoundError") from None


def locate(program: str, path: str) -> str:
    if "/" in program:
        return program
    files = [os.path.join(folder, program) for folder in path.split(":")]
    for file in files:
        if os.access(file, os.X_OK) and not os.path.isdir(file):
            return file
    code = errno.EACCES if any(map(os.path.isfile, files)) else errno.ENOENT
    raise OSError(code, os.strerror(code))


def start_error(program: str, error: OSError) -> CallError:
    name = repr(program[:200])
    if error.errno in (errno.ENOENT, errno.ENOTDIR):
        message = f"{name} or its interpreter was not found; install it, or check the name and the PATH"
        return CallError("command_not_found", message, "NotFoundError")
    if error.errno in (errno.EAGAIN, errno.EMFILE, errno.ENFILE):
        message = "the sandbox is at its limit of processes; kill some, or run this one as root"
        return CallError("too_many_processes", message, "LimitError")
    if error.errno in (errno.E2BIG, errno.ENAMETOOLONG):  # gVisor gives the second for both
        message = "the program's name is too long, or one of its arguments is over 128 KiB; use stdin"
        return CallError("command_too_large", message, "LimitError")
    return CallError("command_not_executable", f"{name} cannot be run: {error.strerror}")


def launch(
    command: str | Sequence[str],
    *,
    user: User,
    cwd: str,
    env: Mapping[str, str],
    stdio: Sequence[int],
    mark: int,
    terminal: str | None = None,
    entering: User | None = None,
) -> int:
    """Start a script or an argv in a session of its own and return its pid. `terminal` will control it.

    `cwd` must be open to the user, or to `entering` if that is given.
    """
    actions: list[tuple[object, ...]] = []
    if terminal:
        actions.append((os.POSIX_SPAWN_OPEN, 3, terminal, os.O_RDWR, 0))
        if descriptor := tty_descriptor():
            actions.append((os.POSIX_SPAWN_DUP2, 3, descriptor))
        actions.append((os.POSIX_SPAWN_CLOSE, 3))
    limits = {resource.RLIMIT_RSS: (mark, resource.RLIM_INFINITY)}
    if cap := agent.config.get("max_processes"):
        limits[resource.RLIMIT_NPROC] = cap, cap

    def spawn(argv: Sequence[str], env: Mapping[str, str], *, has_shell: bool = False) -> int:
        with acting_as(user):
            file = locate(argv[0], env.get("PATH", DEFAULT_PATH))
        variables = {_encoded(name): _encoded(value) for name, value in env.items()}
        if not argv[0] or any(not name or b"=" in name for name in variables):
            raise ValueError("a name is empty, or that of a variable has '=' in it")
        request = _encoded(file), list(map(_encoded, shells.within_limit(argv))), variables, _encoded(cwd)
        try:
            return spawner.spawn((*request, user[:3], limits, actions), stdio, lambda: _unwatched(mark))
        except OSError as error:
            if error.errno != errno.ENOEXEC or has_shell or _is_binary(file) or file == "/bin/sh":
                raise
            return spawn(["/bin/sh", file, *argv[1:]], env)  # a script with no #! line

    def run(script: str, shell: Sequence[str], env: Mapping[str, str]) -> int:
        # As make does, spare the shell when it would only split words. Any failure is left to it.
        if words := shells.plain_words(script, env):
            with contextlib.suppress(OSError):
                return spawn(words, env, has_shell=True)
        return spawn([*shell, script], env)

    try:
        with acting_as(entering or user):
            enter(cwd)
        if isinstance(command, str):
            return run(command, [BASH if os.access(BASH, os.X_OK) else "/bin/sh", "-c", "--"], env)
        if list(command[:-1]) == [BASH, "-l", "-c"] and not terminal:  # as E2B's SDKs run every command
            with acting_as(user):
                after_login = login_environment(env, user.uid)
            if after_login is not None:
                return run(command[-1], [BASH, "--noprofile", "-l", "-c"], after_login)
        return spawn(command, env)
    except OSError as error:
        raise start_error("/bin/sh" if isinstance(command, str) else command[0], error) from None
    except ValueError as error:
        raise CallError("invalid_argument", f"the command or its environment is malformed: {error}") from None
    finally:
        os.chdir("/")


def _encoded(text: str) -> bytes:
    if "\0" in text:
        raise ValueError("embedded null byte")
    return os.fsencode(text)


def _unwatched(mark: int) -> int | None:
    """Find the newest command with this mark that PID 1 has inherited and is not watching, even a zombie."""
    found = (
        one
        for one in list_processes(zombies=True)
        if (one.mark, one.parent, one.session) == (mark, 1, one.pid)
    )
    return max((one.pid for one in found if not agent.is_watched(one.pid)), default=None)


def _is_binary(file: str) -> bool:
    with open(file, "rb") as opened:
        return b"\0" in opened.read(128)


def exit_code(status: int) -> int:
    """Turn a wait status into a shell's exit code: 128 + n for death by signal n."""
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code


class ProcessStat(NamedTuple):
    pid: int
    parent: int
    session: int
    mark: int


def list_processes(*, zombies: bool = False) -> Iterator[ProcessStat]:
    for pid in program_pids():
        try:
            with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
                fields = file.read(4096).rpartition(b") ")[2].split()
            if zombies or fields[0] != b"Z" or int(fields[17]) > 1:  # a zombie leader may have living threads
                yield ProcessStat(pid, int(fields[1]), int(fields[3]), int(fields[22]))
        except (OSError, IndexError):
            continue


def family(mark: int, leader: int | None) -> set[int]:
    """The marked processes, the session of `leader`, and the children of either."""
    everyone = list(list_processes())
    found = {one.pid for one in everyone if one.mark == mark or one.session == leader}
    return with_descendants(found, everyone)


def with_descendants(pids: set[int], everyone: Sequence[ProcessStat]) -> set[int]:
    found = set(pids)
    while children := {one.pid for one in everyone if one.parent in found} - found:
        found |= children
    return found


def send_signal(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


def signal_session(leader: int, number: int) -> None:
    for one in list_processes():
        if one.session == leader:
            send_signal(one.pid, number)


async def kill_family(mark: int, leader: int | None) -> None:
    """Kill until none is left, since a member may fork between the search and the signal."""
    for attempt in range(100):
        if not (members := family(mark, leader)):
            return
        for pid in members:
            send_signal(-pid, signal.SIGKILL)  # a whole group dies at once, which a fork cannot outrun
            send_signal(pid, signal.SIGKILL)
        await asyncio.sleep(0.001 * (attempt + 1))
