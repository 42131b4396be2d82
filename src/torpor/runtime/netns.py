"""Runs a program of the host in a network namespace whose every connection ends at the daemon.

    netns.py SOCKET IP NFT PROGRAM [ARGUMENT...]

Over the descriptor SOCKET, the daemon is sent a listener that takes all TCP to 127.0.0.0/8. No other address
leads anywhere.
"""

import os
import socket
import sys

_RULES = """\
table ip torpor {
  chain program {
    type nat hook output priority -100;
    meta l4proto tcp redirect to :%d
  }
}
"""


def main(daemon: str, ip: str, nft: str, *argv: str) -> None:
    launcher = __import__("launcher")
    uid, gid = os.geteuid(), os.getegid()
    if uid:
        launcher.become(0, 0)
    launcher.unshare_network()
    launcher.run([ip, "-batch", "-"], "link set lo up\n", "raising the link")
    listener = socket.create_server(("127.0.0.1", 0))
    launcher.run([nft, "-f", "-"], _RULES % listener.getsockname()[1], "loading the nftables rules")
    with socket.socket(fileno=int(daemon)) as link:
        socket.send_fds(link, [b"L"], [listener.fileno()])
    if uid:
        launcher.become(uid, gid)  # a program may find its user's files by their id
    os.execv(argv[0], argv)


if __name__ == "__main__":
    sys.path.append(os.path.dirname(__file__))
    try:
        main(*sys.argv[1:])
    except OSError as error:
        sys.exit(f"cannot isolate its network ({error}); run `torpor doctor` for the fix")
