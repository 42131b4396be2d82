"""Builds an enclosure. It runs in a fresh interpreter, since a process with threads cannot unshare.

    launcher.py enter FOLDER      make the namespaces that FOLDER/plan.json asks for, and start the runtime
    launcher.py rejoin PID        open the gateway sockets of a living enclosure again

Standard input is a socket to the daemon. The first process of the new PID namespace is the keeper:
killing it ends every process of the guest, and with them its mounts and links.
"""

import _socket  # `socket` takes three times as long to import, and this runs for every guest
import ctypes
import json
import os
import sys

_NEWNS, _NEWUSER, _NEWPID, _NEWNET = 0x20000, 0x10000000, 0x20000000, 0x40000000
_RDONLY, _NOSUID, _NODEV, _NOEXEC, _REMOUNT, _BIND, _REC, _PRIVATE = 1, 2, 4, 8, 32, 4096, 16384, 1 << 18
_SHARED, _GET_SECCOMP = 1 << 20, 21
_ALL_PROTOCOLS, _SOL_PACKET, _PACKET_VNET_HDR, _SNDBUFFORCE, _RCVBUFFORCE = 3, 263, 15, 32, 33
_LINK_BUFFER = 4 << 20  # with the kernel's default, a fast download drops packets
_TCP_PORT, _DNS_PORT, _CLOSED_PORT = 15001, 15053, 9

# A folder that every host has, that can hold no home, and that no runtime needs. The stage covers it.
STAGE = "/dev/pts"
NO_VOLUMES = "sandboxes cannot have volumes on this host"

# Every guest has the same addresses, so that any checkpoint restores in any enclosure.
GUEST_MAC = "02:00:00:00:77:02"
_GATEWAY_LINK = f"""\
link add gateway address 02:00:00:00:77:01 type veth peer name eth0 address {GUEST_MAC} netns /proc/self/fd/9
link set gateway addrgenmode none
address add 169.254.77.1/30 dev gateway
link set gateway up
"""
_BARE_GUEST_LINK = """\
link set eth0 addrgenmode none
link set eth0 up
"""
_GUEST_LINK = f"""\
{_BARE_GUEST_LINK}link set lo up
address add 169.254.77.2/30 dev eth0
route add default via 169.254.77.1
"""
# Other UDP goes to a closed port, so that the sender gets an error at once.
_RULES = f"""\
table ip torpor {{
  chain guest {{
    type nat hook prerouting priority -100;
    meta l4proto tcp redirect to :{_TCP_PORT}
    udp dport 53 redirect to :{_DNS_PORT}
    meta l4proto udp redirect to :{_CLOSED_PORT}
  }}
}}
"""
# The first read ends with the daemon unless it says to keep the guest. The second ends only at a SIGTERM,
# which is passed on to the daemon. If there is none to save the guest, it does not hold up a shutdown.
_KEEPER = "read _ || exit; trap 'echo || { sleep 5; echo || exit; }' TERM; while :; do read _ <&9; done"

_libc = ctypes.CDLL(None, use_errno=True)


def checked(result: int, step: str) -> None:
    if result:
        raise OSError(f"{step}: {os.strerror(ctypes.get_errno())}")


def mount(source: str, target: str, kind: str | None, flags: int) -> None:
    encoded = os.fsencode(source), os.fsencode(target), kind and kind.encode()
    checked(_libc.mount(*encoded, ctypes.c_ulong(flags), None), f"mount {target}")


def _write(path: str, text: str) -> None:
    with open(path, "w") as file:
        file.write(text)


def _start(argv: list[str], text: str) -> int:
    reader, writer = os.pipe()
    os.write(writer, text.encode())
    os.close(writer)
    return os.posix_spawn(argv[0], argv, {}, file_actions=[(os.POSIX_SPAWN_DUP2, reader, 0)])


def _wait(pid: int, step: str) -> None:
    if os.waitpid(pid, 0)[1]:
        raise OSError(f"{step} failed")


def run(argv: list[str], text: str, step: str) -> None:
    _wait(_start(argv, text), step)


def become(uid: int, gid: int) -> None:
    """Enter a new user namespace, in which this process has these ids."""
    outer_uid, outer_gid = os.geteuid(), os.getegid()
    checked(_libc.unshare(_NEWUSER), "a user namespace")
    _write("/proc/self/setgroups", "deny")
    _write("/proc/self/uid_map", f"{uid} {outer_uid} 1")
    _write("/proc/self/gid_map", f"{gid} {outer_gid} 1")


def unshare_network() -> None:
    checked(_libc.unshare(_NEWNET), "a network namespace")


def _send_gateway(*others: _socket.socket) -> None:
    tcp, dns = _socket.socket(), _socket.socket(type=_socket.SOCK_DGRAM)
    tcp.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)
    tcp.bind(("169.254.77.1", _TCP_PORT))
    tcp.listen(512)
    dns.bind(("169.254.77.1", _DNS_PORT))
    numbers = b"".join(each.fileno().to_bytes(4, sys.byteorder) for each in (tcp, dns, *others))
    daemon = _socket.socket(fileno=os.dup(0))
    daemon.sendmsg([b"G"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, numbers)])


def _open_link() -> _socket.socket:
    link = _socket.socket(_socket.AF_PACKET, _socket.SOCK_RAW, 0)  # with no protocol yet, binding is quick
    link.bind(("eth0", _ALL_PROTOCOLS))
    link.setsockopt(_SOL_PACKET, _PACKET_VNET_HDR, 1)
    for forced, plain in ((_SNDBUFFORCE, _socket.SO_SNDBUF), (_RCVBUFFORCE, _socket.SO_RCVBUF)):
        try:
            link.setsockopt(_socket.SOL_SOCKET, forced, _LINK_BUFFER)
        except PermissionError:
            link.setsockopt(_socket.SOL_SOCKET, plain, _LINK_BUFFER)
    return link


def _make_network(ip: str, nft: str, hand_link: bool) -> list[_socket.socket]:
    """Leave this process in the gateway's namespace, with the guest's open as descriptor 9.

    With `hand_link`, the guest's link gets no address, and a packet socket on it is returned.
    """
    os.dup2(os.open("/proc/self/ns/net", os.O_RDONLY), 9)
    unshare_network()
    gateway = os.open("/proc/self/ns/net", os.O_RDONLY)
    rules = _start([nft, "-f", "-"], _RULES)
    run([ip, "-batch", "-"], _GATEWAY_LINK, "making a veth pair")
    checked(_libc.setns(9, _NEWNET), "entering the guest's network")
    run([ip, "-batch", "-"], _BARE_GUEST_LINK if hand_link else _GUEST_LINK, "raising the link")
    links = [_open_link()] if hand_link else []
    checked(_libc.setns(gateway, _NEWNET), "entering the gateway's network")
    _wait(rules, "loading the nftables rules")
    if os.access("/proc/sys/net/ipv4/icmp_ratemask", os.W_OK):
        _write("/proc/sys/net/ipv4/icmp_ratemask", "0")  # otherwise only the first few refusals would be sent
    return links


def bind(source: str, target: str, writable: bool) -> None:
    mount(source, target, None, _BIND)
    if not writable:
        # A user namespace may not drop the flags that the mount already has.
        kept = os.statvfs(target).f_flag & (_NOSUID | _NODEV | _NOEXEC)
        mount(source, target, None, _BIND | _REMOUNT | _RDONLY | kept)


def _bind_share(source: str, target: str, writable: bool, id_mapped: bool) -> None:
    """Mount one of the `shares`. Through an ID mapping, gVisor has the rights of its owner and no more."""
    shares, id_maps, advice = __import__("shares"), __import__("id_maps"), ""
    try:
        with shares.opened(source) as pinned:
            if id_mapped:
                advice = "; a root daemon needs Linux 5.15 and a file system with ID-mapped mounts"
                status = os.stat(pinned)
                id_maps.bind(id_maps.open_namespace((status.st_uid, status.st_gid)), pinned, target, writable)
            else:
                advice = "; without root, no other file system may be mounted inside it"
                shares.bind(pinned, target, writable)
    except OSError as error:
        raise OSError(f"{shares.UNAVAILABLE}: {source} ({error.strerror}){advice}") from None


def _bind_all(binds: list[tuple[str, str, bool]], id_mapped: list[str], shares: list[str]) -> None:
    id_maps = __import__("id_maps") if id_mapped else None
    namespace = id_maps.open_namespace() if id_maps else -1
    for source, target, writable in binds:
        if source in shares:
            _bind_share(source, target, writable, source in id_mapped)
            continue
        if not id_maps or source not in id_mapped:
            bind(source, target, writable)
            continue
        try:
            id_maps.bind(namespace, source, target, writable)
        except OSError as error:
            raise OSError(
                f"{NO_VOLUMES}: under a root daemon they need ID-mapped mounts ({error.strerror}); use Linux "
                "5.15 or later with TORPOR_HOME on ext4, XFS or Btrfs, or run the daemon as an ordinary user"
            ) from None


def _make_stage(paths: list[str]) -> None:
    """Mount these files and folders where a user who cannot enter the home can reach them."""
    mount("tmpfs", STAGE, "tmpfs", 0)
    for path in paths:
        target = f"{STAGE}/{os.path.basename(path)}"
        (os.mkdir if os.path.isdir(path) else os.mknod)(target)
        mount(path, target, None, _BIND | _REC)
    # A user namespace may mount a procfs only while another is mounted with nothing covering a part of it.
    os.mkdir(f"{STAGE}/.proc", 0o700)
    mount("proc", f"{STAGE}/.proc", "proc", _NOSUID | _NODEV | _NOEXEC)


def _filter_calls(supervised: bool) -> None:
    """A process may have one seccomp listener, and WSL's mirrored networking gives one to all of them."""
    taken = _libc.prctl(_GET_SECCOMP, 0, 0, 0, 0) != 0 and __import__("seccomp").listener_is_taken()
    if taken and supervised:
        raise OSError(
            f"{NO_VOLUMES}: they need a seccomp listener, and the daemon has inherited another program's; "
            "on WSL, remove networkingMode=mirrored from .wslconfig and run `wsl --shutdown`"
        )
    if taken:
        __import__("seccomp").refuse_listeners()
    elif supervised:
        __import__("supervisor").start()


def _start_runtime(command: list[str]) -> None:
    if pid := os.fork():
        return _wait(pid, "starting the runtime")
    __import__("signals").ignore_for_good()
    try:  # noqa: SIM105  # `contextlib` takes too long to import
        os.setgroups([])  # or root's groups would follow runsc into its user namespace
    except PermissionError:
        pass
    # Opened for both reading and writing, so that the guest sees no end when the daemon goes away.
    for number, name in enumerate(("in", "out", "log")):
        os.dup2(os.open(name, os.O_RDWR), number)
    os.execve(command[0], command, {})


def _become_keeper(folder: str) -> None:
    reader, writer = os.pipe()
    os.set_inheritable(writer, True)
    os.dup2(reader, 9)
    os.dup2(os.open("signalled", os.O_WRONLY | os.O_NONBLOCK), 1)
    __import__("signals").restore()  # for the trap; a namespace's first process is safe without
    os.execve("/bin/sh", ["sh", "-c", _KEEPER, "torpor-keeper", folder], {})


def enter(folder: str) -> None:
    os.chdir(folder)
    with open("plan.json") as file:
        plan = json.load(file)
    os.dup2(0, 9)  # reserved for `_make_network`
    for path in plan["cgroups"]:
        _write(path, "0")
    if os.geteuid():
        become(0, 0)
    checked(_libc.unshare(_NEWNS | _NEWNET | _NEWPID), "mount, network and PID namespaces")
    if keeper := os.fork():
        _write("keeper", str(keeper))
        os._exit(0)

    mount("none", "/", None, _REC | _PRIVATE)
    mount("proc", "/proc", "proc", _NOSUID | _NODEV | _NOEXEC)
    links = _make_network(plan["ip"], plan["nft"], plan["hand_link"])
    for path in plan["hide"]:
        mount("tmpfs", path, "tmpfs", _RDONLY)
    _bind_all(plan["binds"], plan["id_mapped"], plan["shares"])
    for path in plan["shared"]:
        mount("none", path, None, _REC | _SHARED)
    if plan["stage"]:
        _make_stage(plan["stage"])
    _filter_calls(plan["supervised"])

    os.sched_setaffinity(0, plan["cpus"])
    _start_runtime(plan["command"])
    _send_gateway(*links)
    _become_keeper(folder)


def rejoin(keeper: str) -> None:
    network = os.open(f"/proc/{keeper}/ns/net", os.O_RDONLY)
    if os.geteuid():
        checked(_libc.setns(os.open(f"/proc/{keeper}/ns/user", os.O_RDONLY), _NEWUSER), "the user namespace")
    checked(_libc.setns(network, _NEWNET), "entering the gateway's network")
    _send_gateway()


if __name__ == "__main__":
    sys.path.append(os.path.dirname(__file__))
    __import__("signals").ignore()
    try:
        os.dup2(0, 1)
        os.dup2(0, 2)
        {"enter": enter, "rejoin": rejoin}[sys.argv[1]](sys.argv[2])
    except OSError as error:
        print(error, flush=True)
        os._exit(1)
