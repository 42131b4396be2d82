"""Hands chosen system calls of a process tree to a supervisor process, through a seccomp listener.

The launcher loads this file, so it imports nothing of Torpor's.
"""

import _socket
import contextlib
import ctypes
import errno
import fcntl
import os
import struct
from collections.abc import Callable, Mapping, Sequence

# Takes the calling thread, the call's name and its arguments. True if it has done the call's work, False
# to let the kernel do that. An OSError fails the call.
Handler = Callable[[int, str, Sequence[int]], bool]

_COLUMN = ("x86_64", "aarch64").index(os.uname().machine)
_ARCH = (0xC000003E, 0xC00000B7)[_COLUMN]
_NUMBERS = {
    name: numbers[_COLUMN]
    for name, numbers in {
        "fallocate": (285, 47),
        "fchownat": (260, 54),
        "fsetxattr": (190, 7),
        "fstat": (5, 80),
        "ftruncate": (77, 46),
        "linkat": (265, 37),
        "mkdirat": (258, 34),
        "mknodat": (259, 33),
        "openat": (257, 56),
        "pwrite64": (18, 68),
        "pwritev": (296, 70),
        "pwritev2": (328, 287),
        "renameat": (264, 38),
        "renameat2": (316, 276),
        "seccomp": (317, 277),
        "symlinkat": (266, 36),
    }.items()
}
_ONLY_WITH_FLAG = {"openat": (2, os.O_CREAT)}  # the argument's position, and the flag
_LOAD, _IF_EQUAL, _IF_SET, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _NOTIFY, _ERRNO = 0x7FFF0000, 0x7FC00000, 0x50000
_SET_FILTER, _NEW_LISTENER, _CONTINUE = 1, 8, 1
_RECEIVE, _SEND, _SET_FLAGS, _SAME_CPU = 0xC0502100, 0xC0182101, 0x40082104, 1

_libc = ctypes.CDLL(None, use_errno=True)


def _rule(call: str, action: int, flag: tuple[int, int] | None) -> list[tuple[int, int, int, int]]:
    steps = [(_RETURN, 0, 0, action)]
    if flag:
        steps = [(_LOAD, 0, 0, 16 + 8 * flag[0]), (_IF_SET, 0, 1, flag[1]), *steps, (_RETURN, 0, 0, _ALLOW)]
    return [(_IF_EQUAL, 0, len(steps), _NUMBERS[call]), *steps]


def supervise(handlers: Mapping[str, Handler], prepare: Callable[[], None]) -> None:
    """Serve this process and all that it starts from now on. `prepare` runs in the supervisor first."""
    ours, theirs = _socket.socketpair()
    if not os.fork():
        try:
            ours.close()
            listener = int.from_bytes(theirs.recvmsg(1, _socket.CMSG_SPACE(4))[1][0][2], "little")
            os.closerange(0, listener)
            os.closerange(listener + 1, 64)
            prepare()
            _serve(listener, handlers)
        finally:
            os._exit(1)
    steps = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, _ARCH), (_RETURN, 0, 0, _ALLOW), (_LOAD, 0, 0, 0)]
    # There can be only one listener, and runsc does without its own.
    steps += _rule("seccomp", _ERRNO | errno.EINVAL, (1, _NEW_LISTENER))
    for call in handlers:
        steps += _rule(call, _NOTIFY, _ONLY_WITH_FLAG.get(call))
    steps.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    if (listener := _libc.syscall(_NUMBERS["seccomp"], _SET_FILTER, _NEW_LISTENER, program)) < 0:
        raise OSError(f"a seccomp listener for volumes: {os.strerror(ctypes.get_errno())}")
    ours.sendmsg([b"L"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, listener.to_bytes(4, "little"))])
    os.close(listener)


def _serve(listener: int, handlers: Mapping[str, Handler]) -> None:
    names = {_NUMBERS[name]: name for name in handlers}
    with contextlib.suppress(OSError):  # Linux 6.6 and later switch between the two faster with it
        fcntl.ioctl(listener, _SET_FLAGS, _SAME_CPU)
    while True:
        with contextlib.suppress(FileNotFoundError, InterruptedError):  # the caller was interrupted, or died
            fcntl.ioctl(listener, _RECEIVE, notice := bytearray(80))
            token, thread, _, call, _, _, *arguments = struct.unpack("QIIiIQ6Q", notice)
            try:
                answer = (0, 0 if handlers[names[call]](thread, names[call], arguments) else _CONTINUE)
            except OSError as error:
                answer = (-(error.errno or errno.EIO), 0)
            fcntl.ioctl(listener, _SEND, struct.pack("QqiI", token, 0, *answer))
