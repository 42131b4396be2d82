"""The supervisor that both the suite and the soak run under."""

import subprocess
import sys
from pathlib import Path

from support.generated import ROOT


def run(program):
    command = [sys.executable, "-c", f"import sys, time; from support import caps; {program}"]
    return subprocess.run(command, cwd=ROOT / "tests", capture_output=True, text=True, timeout=60)


def test_a_command_keeps_its_exit_code_and_leaves_no_process():
    done = run("sys.exit(caps.main(['sh', '-c', 'setsid sleep 120 > /dev/null 2>&1 & echo $!; exit 3']))")
    assert done.returncode == 3, done.stderr
    assert not Path("/proc", str(int(done.stdout))).exists()


def test_a_command_is_capped_or_told_that_it_is_not():
    done = run("sys.exit(caps.main(['sh', '-c', 'echo $PPID; cat /proc/self/cgroup']))")
    supervisor, *groups = done.stdout.splitlines()
    capped = {line.split(":")[1] for line in groups if line.endswith(f"/capped-{supervisor}")}
    assert capped == (set() if "without caps" in done.stderr else {"memory", "pids"})


def test_work_that_overstays_is_interrupted():
    done = run("sys.exit(caps.supervise(lambda: time.sleep(120), [], 1))")
    assert done.returncode == 1 and "KeyboardInterrupt" in done.stderr
