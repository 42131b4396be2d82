"""The spawner: a small process that starts every command for the guest agent, and so is its parent.

A program whose parent is PID 1, the guest agent, takes itself for a daemon or an orphan: sshd stays in
the foreground, and others exit. `spawner_client` is the guest agent's side. The socket to it is descriptor 0.

Every guest pays for this file in memory, so it runs by itself and imports only modules that are written in C.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import _struct
import marshal
import posix
import resource
import select

LENGTH = _struct.Struct("I")  # before each request, which is marshalled and brings the command's descriptors
REPORT = _struct.Struct("iii")  # what happened, a pid, and a number
STARTED, FAILED, EXITED = range(3)  # the number is 0, an errno, or a wait status

_MAX_DESCRIPTORS = 8
_SIGNALS = _signal.valid_signals() - {_signal.SIGKILL, _signal.SIGSTOP}


def _spawn(
    descriptors: list[int],
    file: bytes,
    argv: list[bytes],
    env: dict[bytes, bytes],
    cwd: bytes,
    ids: tuple[int, int, tuple[int, ...]],
    limits: dict[int, tuple[int, int]],
    actions: list[tuple[object, ...]],
) -> int:
    """Start a command. posix_spawn cannot set the user, folder or limits, so this process sets its own."""
    uid, gid, groups = ids
    stdio = [(posix.POSIX_SPAWN_DUP2, descriptor, number) for number, descriptor in enumerate(descriptors)]
    try:
        for kind, limit in limits.items():
            resource.setrlimit(kind, limit)
        posix.chdir(cwd)
        posix.setgroups(groups)
        posix.setresgid(gid, gid, 0)
        posix.setresuid(uid, uid, 0)
        return posix.posix_spawn(
            file, argv, env, file_actions=[*stdio, *actions], setsid=True, setsigmask=(), setsigdef=_SIGNALS
        )
    finally:
        posix.setresuid(0, 0, 0)
        posix.setresgid(0, 0, 0)
        posix.chdir("/")


def _serve(agent: _socket.socket) -> None:
    space = _socket.CMSG_SPACE(4 * _MAX_DESCRIPTORS)
    head, attached, _, _ = agent.recvmsg(LENGTH.size, space, _socket.MSG_CMSG_CLOEXEC)
    descriptors = [descriptor for *_, data in attached for descriptor in memoryview(data).cast("i")]
    request, (size,) = b"", LENGTH.unpack(head)
    while len(request) < size:
        request += agent.recv(size - len(request))
    try:
        report = STARTED, _spawn(descriptors, *marshal.loads(request)), 0
    except OSError as error:
        report = FAILED, 0, error.errno or 0
    for descriptor in descriptors:
        posix.close(descriptor)
    agent.sendall(REPORT.pack(*report))


def _report_exits(agent: _socket.socket) -> None:
    """Report each exit before reaping it. If this process is killed, the guest agent inherits the rest."""
    try:
        while ended := posix.waitid(posix.P_ALL, 0, posix.WEXITED | posix.WNOHANG | posix.WNOWAIT):
            status = ended.si_status << 8 if ended.si_code == posix.CLD_EXITED else ended.si_status
            agent.sendall(REPORT.pack(EXITED, ended.si_pid, status))
            posix.waitpid(ended.si_pid, 0)
    except ChildProcessError:
        return


def main() -> None:
    agent = _socket.socket(fileno=0)
    woken, waking = posix.pipe2(posix.O_NONBLOCK | posix.O_CLOEXEC)
    _signal.set_wakeup_fd(waking, warn_on_full_buffer=False)
    _signal.signal(_signal.SIGCHLD, lambda *_: None)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, _SIGNALS - {_signal.SIGCHLD})
    while True:
        ready = select.select([woken, 0], [], [])[0]
        if woken in ready:
            posix.read(woken, 4096)
            _report_exits(agent)
        if 0 in ready:
            _serve(agent)


if __name__ == "__main__":
    main()
