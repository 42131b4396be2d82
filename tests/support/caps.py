"""Running work under caps, from a process outside them that outlives everything which the work starts."""

import contextlib
import ctypes
import os
import signal
import sys
import time
import traceback
from pathlib import Path

from support.homes import descendants, kill

_SET_CHILD_SUBREAPER = 36
_GRACE_SECONDS = 30
_LIMIT_FILES = {"memory": "memory.limit_in_bytes", "pids": "pids.max"}
_SUITE_MEMORY, _SUITE_PIDS, _SUITE_SECONDS = 12 << 30, 12_000, 4 * 3600


class NoCapsError(Exception):
    """This host or this user cannot apply caps."""


@contextlib.contextmanager
def groups(memory, pids):
    """New cgroup v1 groups with these caps. They lie below this process's own, whose limits still apply."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    own = {name: path for _, name, path in (line.split(":", 2) for line in lines)}
    with contextlib.ExitStack() as stack:
        made = []
        for name, cap in (("memory", memory), ("pids", pids)):
            try:
                folder = Path(f"/sys/fs/cgroup/{name}{own[name]}", f"capped-{os.getpid()}")
                folder.mkdir()
                stack.callback(_remove, folder)
                (folder / _LIMIT_FILES[name]).write_text(str(cap))
            except (KeyError, OSError) as error:
                raise NoCapsError(f"cannot cap {name} ({error!r}): that takes root and cgroup v1") from None
            made.append(folder)
        yield made


def _remove(folder):
    for group, _, _ in os.walk(folder, topdown=False):  # a killed daemon leaves its guests' empty groups
        os.rmdir(group)


def supervise(work, folders, seconds):
    """Run `work` in a child inside the groups, for at most `seconds`. Returns its exit code.

    Orphans fall to this process. So it can reap them as init would, and a census finds them all below it.
    """
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    if (child := os.fork()) == 0:
        _be_the_child(work, folders)

    def interrupt(*_):
        os.kill(child, signal.SIGINT)
        signal.signal(signal.SIGALRM, lambda *_: os.kill(child, signal.SIGKILL))
        signal.alarm(_GRACE_SECONDS)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM):
        signal.signal(number, interrupt)
    signal.alarm(max(1, round(seconds)))
    while (ended := os.wait())[0] != child:
        pass
    signal.alarm(0)
    _end_the_rest()
    return os.waitstatus_to_exitcode(ended[1])


def _be_the_child(work, folders):
    code = 1
    try:
        os.setpgid(0, 0)  # Ctrl-C reaches it once, through its parent
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for folder in folders:
            (folder / "cgroup.procs").write_text("0")
        work()
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(code)


def _end_the_rest():
    deadline = time.monotonic() + _GRACE_SECONDS
    with contextlib.suppress(ChildProcessError):
        while time.monotonic() < deadline:
            for pid in descendants(os.getpid()):
                kill(pid)
            os.waitpid(-1, os.WNOHANG)


def main(command):
    """Run a command under the suite's caps, where the host can apply them. Returns its exit code."""
    with contextlib.ExitStack() as stack:
        try:
            folders = stack.enter_context(groups(_SUITE_MEMORY, _SUITE_PIDS))
        except NoCapsError as error:
            print(f"running without caps: {error}", file=sys.stderr)
            folders = []
        return supervise(lambda: os.execvp(command[0], command), folders, _SUITE_SECONDS)
