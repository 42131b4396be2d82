"""Owners for files on volumes, in a user namespace that has only one uid.

There the kernel refuses every chown, and so a guest's ordinary user could not even create a file. A
seccomp filter hands the runtime's `fchownat` and `fstat` to a process that keeps the owner in an
extended attribute instead. The launcher loads this file, so it imports nothing of Torpor's.
"""

import _socket
import contextlib
import ctypes
import errno
import fcntl
import os
import struct

_ATTRIBUTE = "user.torpor.owner"
# The audit architecture, the numbers of seccomp, fstat and fchownat, and `struct stat`'s size and st_uid.
_MACHINES = {"x86_64": (0xC000003E, 317, 5, 260, 144, 28), "aarch64": (0xC00000B7, 277, 80, 54, 128, 24)}
_ARCH, _SECCOMP, _FSTAT, _FCHOWNAT, _STAT_SIZE, _STAT_UID = _MACHINES[os.uname().machine]
_LOAD, _IF_EQUAL, _IF_SET, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _NOTIFY, _ERRNO = 0x7FFF0000, 0x7FC00000, 0x50000
_SET_FILTER, _NEW_LISTENER, _CONTINUE = 1, 8, 1
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_EMPTY_PATH, _UNCHANGED = 0x1000, 0xFFFFFFFF

_FILTER = (
    (_LOAD, 0, 0, 4),
    (_IF_EQUAL, 0, 8, _ARCH),
    (_LOAD, 0, 0, 0),
    (_IF_EQUAL, 5, 0, _FSTAT),
    (_IF_EQUAL, 4, 0, _FCHOWNAT),
    (_IF_EQUAL, 0, 4, _SECCOMP),
    (_LOAD, 0, 0, 24),
    (_IF_SET, 0, 2, _NEW_LISTENER),
    (_RETURN, 0, 0, _ERRNO | errno.EINVAL),  # there can be only one listener; runsc does without its own
    (_RETURN, 0, 0, _NOTIFY),
    (_RETURN, 0, 0, _ALLOW),
)

_libc = ctypes.CDLL(None, use_errno=True)


def needed() -> bool:
    with open("/proc/self/uid_map") as file:
        return sum(int(line.split()[2]) for line in file) == 1


def start() -> None:
    """Serve this process and all that it starts from now on."""
    ours, theirs = _socket.socketpair()
    if not os.fork():
        try:
            ours.close()
            listener = int.from_bytes(theirs.recvmsg(1, _socket.CMSG_SPACE(4))[1][0][2], "little")
            os.closerange(0, listener)
            os.closerange(listener + 1, 64)
            _serve(listener)
        finally:
            os._exit(1)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in _FILTER))
    program = struct.pack("HP", len(_FILTER), ctypes.addressof(code))
    if (listener := _libc.syscall(_SECCOMP, _SET_FILTER, _NEW_LISTENER, program)) < 0:
        raise OSError(f"a seccomp listener for volumes: {os.strerror(ctypes.get_errno())}")
    ours.sendmsg([b"L"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, listener.to_bytes(4, "little"))])
    os.close(listener)


def _serve(listener: int) -> None:
    while True:
        with contextlib.suppress(FileNotFoundError, InterruptedError):  # the caller was interrupted, or died
            fcntl.ioctl(listener, _RECEIVE, notice := bytearray(80))
            token, thread, _, call, _, _, descriptor, address, uid, gid, flags, _ = struct.unpack(
                "QIIiIQ6Q", notice
            )
            path = f"/proc/{thread}/fd/{descriptor & 0xFFFFFFFF}"
            try:
                if call == _FSTAT:
                    done = _stat(path, thread, address)
                else:
                    done = bool(flags & _EMPTY_PATH) and _chown(path, uid & _UNCHANGED, gid & _UNCHANGED)
                answer = (0, 0 if done else _CONTINUE)
            except OSError as error:
                answer = (-(error.errno or errno.EIO), 0)
            fcntl.ioctl(listener, _SEND, struct.pack("QqiI", token, 0, *answer))


def _owner(path: str) -> bytes | None:
    try:
        return struct.pack("II", *map(int, os.getxattr(path, _ATTRIBUTE).split(b":")))
    except (OSError, ValueError, struct.error):
        return None


def stored(path: str) -> tuple[int, int]:
    uid, gid = struct.unpack("II", _owner(path) or bytes(8))
    return uid, gid


def store(path: str, uid: int, gid: int) -> None:
    os.setxattr(path, _ATTRIBUTE, f"{uid}:{gid}".encode())


def _stat(path: str, thread: int, address: int) -> bool:
    status = ctypes.create_string_buffer(_STAT_SIZE)
    if (owner := _owner(path)) is None or _libc.stat(path.encode(), status):
        return False
    ctypes.memmove(ctypes.addressof(status) + _STAT_UID, owner, len(owner))
    here, there = (struct.pack("PN", each, _STAT_SIZE) for each in (ctypes.addressof(status), address))
    one, none = ctypes.c_ulong(1), ctypes.c_ulong(0)
    return bool(_libc.process_vm_writev(thread, here, one, there, one, none) == _STAT_SIZE)


def _chown(path: str, uid: int, gid: int) -> bool:
    if "/.torpor/volumes/" not in os.readlink(path):
        return False
    if os.path.isfile(path) or os.path.isdir(path):  # a symbolic link cannot have the attribute
        old_uid, old_gid = stored(path)
        store(path, old_uid if uid == _UNCHANGED else uid, old_gid if gid == _UNCHANGED else gid)
    return True
