"""An emulated Debian machine with systemd, cgroup v2, an ordinary user and no network device.

`tests/packages/host.sh` builds its image. The code under test comes on a second disk, made at each start.
"""

import compileall
import contextlib
import json
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import torpor
from support import counter, gvisor
from support.emulated.cache import copy_cache

USER = "user"

_SECONDS = 600  # for a boot or a command
# For speed. Emulated string instructions move a byte at a time, every clock but the TSC is a slow device,
# and code is translated anew at each address.
_CPU = "max,erms=off,fsrm=off,la57=off"
_QUICK = "tsc=reliable norandmaps mitigations=off init_on_alloc=0 cryptomgr.notests"
_SET_UP = """
mkdir -p .config/torpor .cache/torpor/artifacts && cat > .config/torpor/config.toml && cd .cache/torpor &&
cp -r /opt/torpor/cache/records . && ln -s /opt/torpor/cache/artifacts/* artifacts && sync
"""
_SKIP_SELF_TEST = """
from torpor import config
from torpor.toolchain.runsc import choice
choice.choose(config.cache(), lambda build: {"interrupts": False, "untested": ""}, print)
"""
_PRELUDE = Path(__file__).with_name("prelude.py")
_LOGS = "tail .local/share/torpor/daemon.log; journalctl -n 60 -o cat; ps -u $(id -u) -o cgroup:90,comm"


class EmulatedHost:
    """Inside `with`, the machine is on. Each has a disk of its own, which begins as the image."""

    def __init__(self, cpus=2, memory_mb=3072, *, python_only=False, microvm=False, settings="", files=None):
        """`python_only` gives sandboxes a small image, which saves time, and `microvm` adds QEMU.

        `settings` are lines of config.toml. `files` has files and folders by their paths under /opt/torpor.
        """
        self._image = Path(os.environ["TORPOR_TEST_TOOLS"], "host")
        self._size = ["-smp", str(cpus), "-m", str(memory_mb)]
        self._cached, self._qemu = {"python_only": python_only, "microvm": microvm}, None
        self._settings = f'runsc = "/opt/torpor/gvisor/runsc"\n{settings}'
        self._files = {"gvisor": gvisor.artifact().path, **(files or {})}

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="torpor-test-")))
            stack.callback(self.cut_power)
            self._make_disks()
            self.power_on()
            self.set_up()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def set_up(self, *, root=False, self_test=False):
        """Give the user, or root, the cache and the settings.

        Without `self_test`, gVisor counts as tested, since that takes minutes here and has passed outside.
        """
        self.run(_SET_UP, root=root, input=self._settings)
        if not self_test:
            self.run("python3 && sync", root=root, input=_SKIP_SELF_TEST)

    def evaluate(self, expression, first="", *, root=False, timeout=_SECONDS):
        """The value of a Python expression, after `prelude.py` and the statements in `first`."""
        prelude = "\n".join(path.read_text() for path in (Path(counter.__file__), _PRELUDE))
        script = f"{prelude}\n{first}\nprint(json.dumps({expression}))"
        done = self.run("python3", root=root, input=script, check=False, timeout=timeout)
        assert done.returncode == 0, done.stderr + self.run(_LOGS, root=root, check=False).stdout
        return json.loads(done.stdout.splitlines()[-1])

    def run(self, script, *, root=False, input="", check=True, timeout=_SECONDS):
        """Run a shell script as the user, in a new login session, or as root."""
        as_root = ["sh", "-c", f"export HOME=/root; cd; {script}"]
        argv = as_root if root else ["runuser", "--login", USER, "--command", script]
        self._port.sendall(json.dumps({"argv": argv, "input": input}).encode() + b"\n")
        done = subprocess.CompletedProcess(script, **self._receive(timeout))
        assert not check or done.returncode == 0, done
        return done

    def reboot(self):
        """A real `systemctl reboot`. Returns once the machine takes commands again."""
        self._port.sendall(json.dumps({"argv": ["systemctl", "reboot"], "input": ""}).encode() + b"\n")
        assert self._qemu.wait(_SECONDS) == 0, self.console()
        self.cut_power()
        self.power_on()

    def cut_power(self):
        """Kill the emulator. Whatever the machine's kernel has not written to its disk is lost."""
        if self._qemu is not None:
            self._qemu.kill()
            self._qemu.wait()
            self._answers.close()
            self._port.close()
            self._qemu = None

    def power_on(self):
        self._port, theirs = socket.socketpair()
        self._answers = self._port.makefile("rb")
        argv = [
            *("qemu-system-x86_64", "-nodefaults", "-no-user-config", "-display", "none", "-no-reboot"),
            *("-accel", "tcg,thread=multi", "-cpu", _CPU, *self._size, "-nic", "none"),
            *("-kernel", self._image / "kernel", "-initrd", self._image / "initrd"),
            *("-append", f"root=/dev/vda rw console=ttyS0 quiet panic=-1 {_QUICK}"),
            # Like a real disk's, this cache is volatile and obeys a flush: a new block is in QEMU's own
            # tables alone until then. `writethrough` would hide a missing flush, and `unsafe` ignores all.
            *("-drive", "file=disk,format=qcow2,if=virtio,cache=writeback"),
            *("-drive", "file=code,format=raw,if=virtio,readonly=on"),
            *("-chardev", "file,id=console,path=console,append=on", "-serial", "chardev:console"),
            *("-chardev", f"socket,id=commands,fd={theirs.fileno()}", "-device", "virtio-serial-pci"),
            *("-device", "virtserialport,chardev=commands,name=commands"),
        ]
        with theirs:
            self._qemu = subprocess.Popen(
                argv, cwd=self._folder, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]
            )
        assert self._receive(_SECONDS) == {"ready": True}

    def console(self):
        """The end of what the machine has written to its serial port."""
        return (self._folder / "console").read_text(errors="replace")[-4000:]

    def _receive(self, seconds):
        self._port.settimeout(seconds)
        with contextlib.suppress(TimeoutError):
            if line := self._answers.readline():
                return json.loads(line)
        raise AssertionError(f"the machine gave no answer; its console says:\n{self.console()}")

    def _make_disks(self):
        tree = self._folder / "tree"
        shutil.copytree(Path(torpor.__file__).parent, tree / "src/torpor")
        compileall.compile_dir(tree / "src", quiet=1)
        copy_cache(tree / "cache", **self._cached)
        for name, source in self._files.items():
            (tree / name).parent.mkdir(exist_ok=True)
            (shutil.copytree if source.is_dir() else shutil.copy)(source, tree / name)
        for argv in (
            ["chmod", "-R", "a+rX", tree],
            ["mkfs.erofs", "--quiet", "--all-root", "code", tree],
            ["qemu-img", "create", "-q", "-f", "qcow2", "-F", "raw", "-b", self._image / "disk", "disk"],
        ):
            subprocess.run(argv, cwd=self._folder, check=True)
        shutil.rmtree(tree)
