"""A `TORPOR_HOME` that a test owns, with its daemon."""

import contextlib
import itertools
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from support import forkserver
from support.gvisor import RUNSC
from torpor import config, wire
from torpor.sdk.local import ensure_daemon, stop_daemon

TORPOR = [sys.executable, "-m", "torpor"]


class Home:
    """Inside `with`, the SDK and the command line use this home. On exit, all that ran in it is ended."""

    def __init__(self, name="home", like=None, **env):
        """`like` is a home whose image and booted checkpoints this one begins with, to save seconds."""
        self.root = Path(tempfile.mkdtemp(prefix="torpor-test-"))
        self.path, self.faults = self.root / name, self.root / "faults"
        self.faults.mkdir()
        self.env = {
            "TORPOR_HOME": str(self.path),
            "TORPOR_CACHE": str(config.cache()),
            "TORPOR_RUNSC": RUNSC,
            "TORPOR_FAULTS": str(self.faults),
            "XDG_CONFIG_HOME": str(self.root / "config"),
            **env,
        }
        if like is not None:
            self.path.mkdir(parents=True)
            for part in ("artifacts", "booted"):
                ignore = shutil.ignore_patterns(".staged-*")
                shutil.copytree(like.path / part, self.path / part, True, ignore, copy_function=os.link)

    def __enter__(self):
        self._outer = {name: value for name, value in os.environ.items() if self._sets(name)}
        self._apply(self.env)
        return self

    def __exit__(self, *_):
        try:
            self.wipe_processes()
            with contextlib.suppress(OSError):
                print(f"daemon.log:\n{self.log()[-6000:]}")  # shown when the test fails
            shutil.rmtree(self.root, ignore_errors=True)
        finally:
            self._apply(self._outer)

    def _sets(self, name):
        return name in self.env or (name.startswith("TORPOR_") and not name.startswith("TORPOR_TEST_"))

    def _apply(self, env):
        for name in [name for name in os.environ if self._sets(name)]:
            del os.environ[name]
        os.environ.update(env)

    def cli(self, *arguments, check=True, **options):
        options = {"capture_output": True, "text": True, "timeout": 120, **options}
        if "input" not in options:
            options.setdefault("stdin", subprocess.DEVNULL)
        done = forkserver.run([*TORPOR, *map(str, arguments)], **options)
        assert not check or done.returncode == 0, done.stderr
        return done

    def json(self, *arguments):
        return json.loads(self.cli(*arguments, "--json").stdout)

    def log(self):
        return (self.path / "daemon.log").read_text(errors="replace")

    @property
    def pid(self):
        return wire.daemon_pid(self.path)

    def start_daemon(self):
        ensure_daemon(self.path)

    def stop_daemon(self):
        stop_daemon(self.path)

    def kill_daemon(self):
        if pid := self.pid:
            kill(pid)

    def crash_at(self, point):
        """The daemon dies, once, when it next reaches `faults.point(point)`."""
        (self.faults / point).touch()

    def has_crashed(self):
        return not any(self.faults.iterdir())

    def keepers(self):
        """The first process of each guest, pooled ones too, by instance id."""
        found = {}
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError, ValueError):
                *_, marker, folder, _ = (entry / "cmdline").read_bytes().split(b"\0")
                if marker == b"torpor-keeper" and Path(os.fsdecode(folder)).is_relative_to(self.path):
                    found[Path(os.fsdecode(folder)).name] = int(entry.name)
        return found

    def kill_guest(self, sandbox):
        kill(self.keepers()[sandbox.info().instance_id])

    def signal_processes(self, *, daemon=True):
        """Signal the guests' host processes, and the daemon with its workers, as systemd stops a session."""
        roots = {*self.keepers().values(), *([self.pid] if daemon and self.pid else [])}
        pids = roots.union(*map(descendants, roots))
        for numbers in ((signal.SIGTERM, signal.SIGCONT), (signal.SIGHUP,)):
            for pid, number in itertools.product(sorted(pids), numbers):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)

    def shut_down(self, seconds=120):
        """A planned shutdown: signal every process, wait for the daemon to exit, and kill the rest.

        Returns the instance ids of the guests that were left to be killed.
        """
        daemon = os.pidfd_open(self.pid)
        try:
            self.signal_processes()
            wait_for_end(daemon, seconds)
        finally:
            os.close(daemon)
        left = set(self.keepers())
        self.wipe_processes()
        return left

    def wipe_processes(self):
        """What a power cut does to them."""
        self.kill_daemon()
        for pid in self.keepers().values():
            kill(pid)


def descendants(root):
    """The name of each process below `root`, by pid. Zombies count."""
    children = {}
    for entry in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            head, _, rest = entry.read_text(errors="replace").rpartition(")")
            pid, _, name = head.partition(" (")
            children.setdefault(int(rest.split()[1]), {})[int(pid)] = name
    found, parents = {}, [root]
    while parents:
        found |= (below := children.pop(parents.pop(), {}))
        parents += below
    return found


def wait_for_end(process, seconds):
    assert select.select([process], [], [], seconds)[0], "the process did not end"


def kill(pid):
    with contextlib.suppress(ProcessLookupError):
        process = os.pidfd_open(pid)
        try:
            signal.pidfd_send_signal(process, signal.SIGKILL)
            wait_for_end(process, 30)
        finally:
            os.close(process)
