"""The filter's exemptions, tried on a process of its own."""

import subprocess
import sys

PROGRAM = """
import ctypes, errno, os, sys
from torpor.runtime import seccomp

def refuse(*_): raise OSError(errno.ENOSPC, "")
def write(descriptor):
    try: return os.pwrite(descriptor, b"x", 0)
    except OSError as error: return errno.errorcode[error.errno]
def new(): return os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT)

assert ctypes.CDLL(None).prctl(38, 1, 0, 0, 0) == 0  # no new privileges, as a filter needs without root
first = new()
reserved = range(first, first + 1)
exempt = {"pwrite64": [seccomp.within(0, reserved)]}
seccomp.supervise({"pwrite64": refuse}, tuple, exempt, reserved)
print(write(first), write(new()))
os.close(first)
print(write(first), write(new()), flush=True)
os.kill(int(open(f"/proc/self/task/{os.getpid()}/children").read()), 9)
"""


def test_an_exempt_descriptor_is_not_given_out_again(tmp_path):
    argv = [sys.executable, "-c", PROGRAM, tmp_path / "file"]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=60)
    assert done.stdout.split() == ["1", "ENOSPC", "EBADF", "ENOSPC"], done.stderr
