"""Running a program that outlasts a shutdown's signals: `python -IS signals.py PROGRAM [ARGUMENT…]`.

A host that shuts down signals all processes at once, and a guest must live until the daemon has saved it.
Ignoring the signals is not enough, since runsc and QEMU install handlers of their own, and end or tell the
guest. So a seccomp filter makes those installations succeed and do nothing. The launcher loads this file,
so it imports nothing of Torpor's.
"""

import _signal  # type: ignore[import-not-found]  # `signal` imports `enum`, and this runs for every guest
import ctypes
import os
import struct
import sys

SIGNALS = (_signal.SIGTERM, _signal.SIGHUP)

# The audit architecture, and the number of rt_sigaction.
_ARCH, _SIGACTION = {"x86_64": (0xC000003E, 13), "aarch64": (0xC00000B7, 134)}[os.uname().machine]
_LOAD, _IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _SUCCEED = 0x7FFF0000, 0x50000
_SET_SECCOMP, _FILTER_MODE, _NO_NEW_PRIVILEGES = 22, 2, 38

# A guest's own calls are not touched: gVisor traps them, which takes precedence.
_FILTER = (
    (_LOAD, 0, 0, 4),
    (_IF_EQUAL, 0, 10, _ARCH),
    (_LOAD, 0, 0, 0),
    (_IF_EQUAL, 0, 8, _SIGACTION),
    (_LOAD, 0, 0, 16),
    (_IF_EQUAL, 1, 0, SIGNALS[0]),
    (_IF_EQUAL, 0, 5, SIGNALS[1]),
    (_LOAD, 0, 0, 24),  # the two halves of the new action's address; with none, the call only asks
    (_IF_EQUAL, 0, 2, 0),
    (_LOAD, 0, 0, 28),
    (_IF_EQUAL, 1, 0, 0),
    (_RETURN, 0, 0, _SUCCEED),
    (_RETURN, 0, 0, _ALLOW),
)


def ignore() -> None:
    for number in SIGNALS:
        _signal.signal(number, _signal.SIG_IGN)


def restore() -> None:
    for number in SIGNALS:
        _signal.signal(number, _signal.SIG_DFL)


def ignore_for_good() -> None:
    """Ignore the signals in this process and all that it starts, whatever handlers they install."""
    ignore()
    libc = ctypes.CDLL(None, use_errno=True)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in _FILTER))
    program = struct.pack("HP", len(_FILTER), ctypes.addressof(code))
    if libc.prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0) or libc.prctl(_SET_SECCOMP, _FILTER_MODE, program, 0, 0):
        raise OSError(f"a seccomp filter for signals: {os.strerror(ctypes.get_errno())}")


if __name__ == "__main__":
    ignore_for_good()
    os.execve(sys.argv[1], sys.argv[1:], {})
