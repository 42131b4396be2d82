"""runsc alone, for the baselines: the `base` image, no network, and a few lines of Python as PID 1."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import json
import os
import select
import signal
import subprocess
from collections.abc import Iterator
from pathlib import Path

from torpor import config, durable, toolchain
from torpor.bench.measure import timed
from torpor.errors import TorporError
from torpor.runtime.gvisor import Gvisor
from torpor.runtime.gvisor.timer_slack import timer_slack
from torpor.toolchain.runsc import builds

_PR_SET_CHILD_SUBREAPER = 36
_SECONDS = 300
# Each line of input is an argv to start and read one line from, or null for a reply alone.
_AGENT = """
import json, subprocess, sys
kept = []
for line in sys.stdin:
    if argv := json.loads(line):
        kept.append(subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        kept[-1].stdout.readline()
    print("ok", flush=True)
"""


class BareGuest:
    def __init__(self, bare: BareRunsc, name: str, how: list[str | Path]) -> None:
        self._bare, self.name = bare, name
        theirs_in, self._input = os.pipe()
        self._output, theirs_out = os.pipe()
        pid_file = bare.folder / f"{name}.pid"
        try:
            argv = bare.argv(*how, "--detach", f"--bundle={bare.folder}", f"--pid-file={pid_file}", name)
            bare.run(argv, stdin=theirs_in, stdout=theirs_out)
        finally:
            os.close(theirs_in)
            os.close(theirs_out)
        self._pid = int(pid_file.read_text())
        self._pidfd = os.pidfd_open(self._pid)
        timer_slack.add(
            self._pid
        )  # a hundred with the usual timers would stall the host, and flatter the ratio

    def ask(self, argv: list[str] | None = None) -> None:
        os.write(self._input, json.dumps(argv).encode() + b"\n")
        if not select.select([self._output], [], [], _SECONDS)[0] or not os.read(self._output, 100):
            raise TorporError("a bare guest did not answer", code="bench_failed")

    def exec_argv(self, *command: str) -> list[str | Path]:
        return self._bare.argv("exec", self.name, *command)

    def checkpoint(self, folder: Path) -> float:
        """Milliseconds for writing one, with no flush."""
        os.sync()
        folder.mkdir()
        options = f"--image-path={folder}", "--compression=none", "--leave-running"
        return timed(lambda: self._bare.run(self._bare.argv("checkpoint", *options, self.name)))

    def durable_checkpoint(self, folder: Path) -> tuple[float, float]:
        """Milliseconds for writing and flushing one, and for hashing it."""
        written = self.checkpoint(folder)
        flushed = timed(lambda: list(map(durable.sync, (*folder.iterdir(), folder))))
        return written + flushed, timed(lambda: durable.digest(folder))

    def kill(self) -> None:
        os.close(self._input)
        os.close(self._output)
        timer_slack.remove(self._pid, for_good=True)
        with contextlib.suppress(OSError):  # reaped here, or `runsc delete` would wait for it
            signal.pidfd_send_signal(self._pidfd, signal.SIGKILL)
            os.waitid(os.P_PIDFD, self._pidfd, os.WEXITED)
        os.close(self._pidfd)
        self._bare.run(self._bare.argv("delete", "--force", self.name))


class BareRunsc:
    def __init__(self, folder: Path, enter: list[str | Path]) -> None:
        self.folder, self._enter = folder, enter
        build = Gvisor(folder / "self-test", config.cache()).obtain(None).path
        self._runsc = builds.executable(build)
        # Otherwise a recent build leaves a mount behind.
        known = builds.build_of(build).flags
        self._flags = ["--gofer-network-namespace=new"] if "gofer-network-namespace" in known else []
        self._names = (f"bare{number}" for number in itertools.count())
        self._guests: list[BareGuest] = []
        for name in ("root", "overlay"):
            (folder / name).mkdir(parents=True)
        root = {
            "source": toolchain.ensure_base(config.cache()).path,
            "type": "erofs",
            # Recent builds panic if an EROFS root has its overlay in a folder.
            "overlay": "memory"
            if builds.build_of(build).is_at_least("20260721")
            else f"dir={folder}/overlay",
        }
        spec = {
            "ociVersion": "1.0.2",
            "root": {"path": str(folder / "root")},
            "process": {"cwd": "/", "args": ["python3", "-c", _AGENT], "env": ["PATH=/usr/bin:/bin"]},
            "linux": {"namespaces": [{"type": kind} for kind in ("pid", "mount", "ipc", "uts", "network")]},
            "annotations": {f"dev.gvisor.spec.rootfs.{key}": str(value) for key, value in root.items()},
        }
        (folder / "config.json").write_text(json.dumps(spec))

    def argv(self, *arguments: str | Path) -> list[str | Path]:
        return [
            *self._enter,
            self._runsc,
            f"--root={self.folder}/state",
            "--ignore-cgroups",
            "--network=none",
            *self._flags,
            *arguments,
        ]

    def run(
        self, argv: list[str | Path], stdin: int = subprocess.DEVNULL, stdout: int = subprocess.DEVNULL
    ) -> None:
        with (self.folder / "log").open("w+") as log:
            if subprocess.run(argv, stdin=stdin, stdout=stdout, stderr=log, timeout=_SECONDS).returncode:
                log.seek(0)
                raise TorporError(f"bare runsc failed: {log.read()[-500:]}", code="bench_failed")

    def start(self, checkpoint: Path | None = None) -> BareGuest:
        """Boot, or restore, as far as the first reply."""
        how: list[str | Path] = ["restore", f"--image-path={checkpoint}"] if checkpoint else ["run"]
        self._guests.append(guest := BareGuest(self, next(self._names), how))
        guest.ask()
        return guest

    def clear(self) -> None:
        while self._guests:
            self._guests.pop().kill()


@contextlib.contextmanager
def open_bare(folder: Path) -> Iterator[BareRunsc]:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    with contextlib.ExitStack() as stack:
        enter: list[str | Path] = []
        if os.geteuid():  # runsc needs to be root somewhere, so it gets a user namespace that stays
            argv = ["unshare", "--map-root-user", "--mount", "--net", "sh", "-c", "echo; read -r _"]
            holder = stack.enter_context(
                subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            )
            assert holder.stdout is not None
            holder.stdout.readline()
            nsenter = toolchain.ensure_program(config.cache(), "nsenter")
            enter = [
                nsenter,
                f"--target={holder.pid}",
                "--user",
                "--mount",
                "--net",
                "--preserve-credentials",
            ]
        bare = BareRunsc(folder, enter)
        stack.callback(bare.clear)
        yield bare
