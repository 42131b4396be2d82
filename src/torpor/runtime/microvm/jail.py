"""Starts a microVM's two processes in its enclosure, and exits: `python -IS jail.py FOLDER ACCELERATOR`.

The helper carries the guest's packets and serves its volumes. Its child waits for a line on FOLDER/start,
since QEMU cannot begin before it knows its memory, and then becomes QEMU: with no capability, no network,
and a read-only root that holds its own program and little else. This imports nothing of Torpor's.
"""

import _socket
import _thread
import contextlib
import ctypes
import fcntl
import json
import os
import stat
import struct
import sys
from typing import Any, NoReturn

# The descriptors that QEMU is given. Its disks follow.
NETWORK, FILES, CONSOLE, FIRST_DISK = 40, 41, 42, 43
MTU = 32000  # each packet costs the helper the same, whatever its size

_NEWNS, _NEWUTS, _NEWIPC, _NEWNET = 0x20000, 0x4000000, 0x8000000, 0x40000000
_RDONLY, _REMOUNT, _BIND = 1, 32, 4096
_SET_ADDRESS, _SET_MTU, _ETHTOOL, _SET_TX_CHECKSUM = 0x8916, 0x8922, 0x8946, 0x17
_ALL_PROTOCOLS = 3
_DROP_BOUND, _NO_NEW_PRIVILEGES, _NO_HUGE_PAGES = 24, 38, 41
_FILE_CAPABILITIES = 0b11011  # CHOWN, DAC_OVERRIDE, FOWNER and FSETID
_NOBODY = 65534

_libc = ctypes.CDLL(None, use_errno=True)


def _set_link(link: bytes, request: int, value: bytes) -> None:
    with contextlib.closing(_socket.socket()) as any_socket:
        fcntl.ioctl(any_socket.fileno(), request, struct.pack("16s24s", link, value))


def _open_link() -> _socket.socket:
    """A packet socket on the guest's end of the link.

    A tap would need /dev/net/tun, which hosts may withhold.
    """
    # With this off, the kernel sends whole packets: cut to size, and with their checksums.
    setting = ctypes.create_string_buffer(struct.pack("II", _SET_TX_CHECKSUM, 0))
    _set_link(b"gateway", _ETHTOOL, struct.pack("P", ctypes.addressof(setting)))
    _set_link(b"gateway", _SET_MTU, struct.pack("i", MTU))
    launcher.checked(_libc.setns(9, _NEWNET), "entering the guest's network")
    _set_link(b"eth0", _SET_MTU, struct.pack("i", MTU))
    _set_link(b"eth0", _SET_ADDRESS, struct.pack("H", _socket.AF_INET))  # the address is the guest's now
    link = _socket.socket(_socket.AF_PACKET, _socket.SOCK_RAW)
    link.setsockopt(_socket.SOL_SOCKET, _socket.SO_RCVBUF, 4 << 20)
    link.bind(("eth0", _ALL_PROTOCOLS))
    return link


def _carry(source: _socket.socket, target: _socket.socket) -> None:
    while True:
        with contextlib.suppress(OSError):  # a lost packet is the guest's to send again
            target.send(source.recv(65536))


def _keep_only(capabilities: int, user: int | None = None) -> None:
    for number in range(64):
        _libc.prctl(_DROP_BOUND, number, 0, 0, 0)
    if user is not None:
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    header, sets = struct.pack("Ii", 0x20080522, 0), struct.pack("6I", capabilities, capabilities, 0, 0, 0, 0)
    launcher.checked(_libc.capset(ctypes.create_string_buffer(header), sets), "dropping capabilities")
    launcher.checked(_libc.prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0), "giving up new privileges")


def _make_root(kvm: bool, user: int | None) -> None:
    launcher.checked(_libc.unshare(_NEWNS | _NEWUTS | _NEWIPC | _NEWNET), "QEMU's namespaces")
    launcher.mount("tmpfs", "root", "tmpfs", 0)
    os.chmod("root", 0o755)
    for name in ("program", "run", "dev"):
        os.mkdir(f"root/{name}")
    for name in ("program", "run"):
        launcher.bind(name, f"root/{name}", False)
    for name in ("lib", "lib64"):
        os.symlink("program/lib", f"root/{name}")
    for device in ("/dev/null", "/dev/urandom", *["/dev/kvm"] * kvm):
        if user is not None and device == "/dev/kvm":  # the host's own is closed to that user
            os.mknod(f"root{device}", stat.S_IFCHR | 0o600, os.stat(device).st_rdev)
            os.chown(f"root{device}", user, user)
        else:
            os.mknod(f"root{device}")
            launcher.bind(device, f"root{device}", True)
    launcher.mount("none", "root", None, _BIND | _REMOUNT | _RDONLY)


def _become_qemu(start: int, kvm: bool, user: int | None) -> NoReturn:
    _make_root(kvm, user)
    with open(start, "rb") as pipe:
        order = json.loads(pipe.readline())
    os.dup2(os.open("log", os.O_WRONLY | os.O_NONBLOCK), CONSOLE)
    for number, (path, writable) in enumerate(order["disks"], FIRST_DISK):
        os.dup2(os.open(path, os.O_RDWR if writable else os.O_RDONLY), number)
    os.chroot("root")
    os.chdir("/")
    _keep_only(0, user)
    _libc.prctl(_NO_HUGE_PAGES, 1, 0, 0, 0)  # they round up what each fork costs
    os.execve(order["argv"][0], order["argv"], {})


def _run_helper(
    link: _socket.socket, network: _socket.socket, port: _socket.socket, real_owners: bool
) -> None:
    with open("ledgers.json") as file:
        ledgers = json.load(file)
    server = __import__("file_server").FileServer(
        real_owners, __import__("quota"), __import__("shares"), ledgers
    )
    os.closerange(0, 2)  # the channel's end must mean that QEMU has ended
    os.chroot("volumes")
    os.chdir("/")
    os.umask(0)
    _keep_only(_FILE_CAPABILITIES)
    _thread.start_new_thread(_carry, (link, network))
    _thread.start_new_thread(_carry, (network, link))
    with contextlib.suppress(OSError):
        server.serve(open(port.fileno(), "rb"), open(port.fileno(), "wb"))  # noqa: SIM115


def main(folder: str, accelerator: str) -> None:
    os.chdir(folder)
    os.umask(0o022)
    real_owners = not __import__("owners").needed()
    link = _open_link()
    os.close(9)
    # Open from now until QEMU ends, so that the daemon finds a reader and sees the end.
    held = [os.open(f"run/{name}", os.O_RDWR) for name in os.listdir("run") if name.endswith((".in", ".out"))]
    start = os.open("start", os.O_RDWR)
    network, port = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_DGRAM), _socket.socketpair()
    waiting, begun = os.pipe()
    if os.fork():
        os.close(begun)
        os.read(waiting, 1)  # until both processes exist, since the daemon looks for them next
        return
    child = os.fork()
    os.close(begun)
    if not child:
        os.dup2(network[1].fileno(), NETWORK)
        os.dup2(port[1].fileno(), FILES)
        for descriptor in held:
            os.set_inheritable(descriptor, True)
        _become_qemu(start, accelerator == "kvm", _NOBODY if real_owners else None)
    for descriptor in (*held, start, network[1].detach(), port[1].detach()):
        os.close(descriptor)
    _run_helper(link, network[0], port[0], real_owners)


if __name__ == "__main__":
    sys.path += [os.path.dirname(__file__), os.path.dirname(os.path.dirname(__file__))]
    launcher: Any = __import__("launcher")
    try:
        main(*sys.argv[1:])
    except OSError as error:
        os.write(2, f"{error}\n".encode())
        os._exit(1)
    os._exit(0)
