"""Hands chosen system calls of a process tree to a supervisor process, through a seccomp listener.

The launcher loads this file, so it imports nothing of Torpor's.
"""

import _socket
import contextlib
import ctypes
import errno
import fcntl
import os
import re
import struct
from collections.abc import Callable, Mapping, Sequence

# Takes the calling thread, the call's name and its arguments. True if it has done the call's work, False
# to let the kernel do that. An OSError fails the call.
Handler = Callable[[int, str, Sequence[int]], bool]
# A test of 32 bits of a call's arguments: their offset, a jump, its operand, and the outcome that is wanted.
Test = tuple[int, int, int, bool]

_COLUMN = ("x86_64", "aarch64").index(os.uname().machine)
_ARCH = (0xC000003E, 0xC00000B7)[_COLUMN]
_NUMBERS = {
    name: numbers[_COLUMN]
    for name, numbers in {
        "close": (3, 57),
        "fallocate": (285, 47),
        "fchmod": (91, 52),
        "fchmodat": (268, 53),
        "fchmodat2": (452, 452),
        "fchownat": (260, 54),
        "fremovexattr": (199, 16),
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
        "statx": (332, 291),
        "symlinkat": (266, 36),
    }.items()
}
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_SET, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_ALLOW, _NOTIFY, _ERRNO = 0x7FFF0000, 0x7FC00000, 0x50000
_SET_FILTER, _NEW_LISTENER, _CONTINUE = 1, 8, 1
_RECEIVE, _SEND, _SET_FLAGS, _SAME_CPU = 0xC0502100, 0xC0182101, 0x40082104, 1
_ADD_DESCRIPTOR, _AT_NUMBER = 0x40182103, 1

_libc = ctypes.CDLL(None, use_errno=True)


def can_reserve() -> bool:
    """Whether this kernel lets a supervisor replace a descriptor."""
    return [int(number) for number in re.findall(r"\d+", os.uname().release)] >= [5, 9]


def flag(position: int, bit: int, *, on: bool) -> list[Test]:
    return [(8 * position, _IF_SET, bit, on)]


def within(position: int, numbers: range) -> list[Test]:
    return [
        (8 * position, _IF_AT_LEAST, numbers.start, True),
        (8 * position, _IF_AT_LEAST, numbers.stop, False),
    ]


def minus_one(position: int) -> list[Test]:
    return [(8 * position + half, _IF_EQUAL, 0xFFFFFFFF, True) for half in (0, 4)]


def _rule(
    call: str, cases: Sequence[list[Test]], action: int, otherwise: int
) -> list[tuple[int, int, int, int]]:
    """The steps that give `action` to a call that meets every test of one of the cases."""
    steps = []
    for tests in cases:
        for number, (offset, jump, operand, wanted) in enumerate(tests):
            rest = 2 * (len(tests) - number) - 1
            steps += [
                (_LOAD, 0, 0, 16 + offset),
                (jump, 0 if wanted else rest, rest if wanted else 0, operand),
            ]
        steps.append((_RETURN, 0, 0, action))
    steps.append((_RETURN, 0, 0, otherwise))
    return [(_IF_EQUAL, 0, len(steps), _NUMBERS[call]), *steps]


def _install(steps: Sequence[tuple[int, int, int, int]], flags: int) -> int:
    """Filter this process's calls by `steps`, and refuse it any further listener. runsc then does without."""
    head = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, _ARCH), (_RETURN, 0, 0, _ALLOW), (_LOAD, 0, 0, 0)]
    head += _rule("seccomp", [flag(1, _NEW_LISTENER, on=True)], _ERRNO | errno.EINVAL, _ALLOW)
    whole = [*head, *steps, (_RETURN, 0, 0, _ALLOW)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in whole))
    program = struct.pack("HP", len(whole), ctypes.addressof(code))
    if (result := int(_libc.syscall(_NUMBERS["seccomp"], _SET_FILTER, flags, program))) < 0:
        raise OSError(ctypes.get_errno(), f"a seccomp filter: {os.strerror(ctypes.get_errno())}")
    return result


def listener_is_taken() -> bool:
    """Whether this process has inherited a listener, and so can make none."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == errno.EBUSY
    try:
        _install([], _NEW_LISTENER)
    except OSError as error:
        os._exit(error.errno or 1)
    os._exit(0)


def refuse_listeners() -> None:
    """Make a request for a listener fail with EINVAL, which runsc takes well, and not with EBUSY."""
    _install([], 0)


def supervise(
    handlers: Mapping[str, Handler],
    prepare: Callable[[], object],
    exempt: Mapping[str, Sequence[list[Test]]],
    reserved: range,
) -> None:
    """Hand these calls to a new supervisor process, for this process and all that it starts from now on.

    `prepare` runs in the supervisor first.

    A call that meets one of its cases in `exempt` goes straight to the kernel. A descriptor in `reserved` is
    never given out twice: closing it leaves /dev/null in its place.
    """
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
    steps = _rule("close", [within(0, reserved)], _NOTIFY, _ALLOW)
    for call in handlers:
        steps += _rule(call, exempt.get(call, ()), _ALLOW, _NOTIFY)
    listener = _install(steps, _NEW_LISTENER)
    ours.sendmsg([b"L"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, listener.to_bytes(4, "little"))])
    os.closerange(listener, listener + 1)  # `close` would wait for ever if the supervisor had failed


def _serve(listener: int, handlers: Mapping[str, Handler]) -> None:
    names = {_NUMBERS[name]: name for name in handlers}
    null = os.open(os.devnull, os.O_RDONLY)
    with contextlib.suppress(OSError):  # Linux 6.6 and later switch between the two faster with it
        fcntl.ioctl(listener, _SET_FLAGS, _SAME_CPU)
    while True:
        with contextlib.suppress(FileNotFoundError, InterruptedError):  # the caller was interrupted, or died
            fcntl.ioctl(listener, _RECEIVE, notice := bytearray(80))
            token, thread, _, call, _, _, *arguments = struct.unpack("QIIiIQ6Q", notice)
            try:
                if call == _NUMBERS["close"]:
                    request = struct.pack("QIIII", token, _AT_NUMBER, null, arguments[0] & 0xFFFFFFFF, 0)
                    fcntl.ioctl(listener, _ADD_DESCRIPTOR, request)
                    answer = (0, 0)
                else:
                    answer = (0, 0 if handlers[names[call]](thread, names[call], arguments) else _CONTINUE)
            except OSError as error:
                answer = (-(error.errno or errno.EIO), 0)
            fcntl.ioctl(listener, _SEND, struct.pack("QqiI", token, 0, *answer))
