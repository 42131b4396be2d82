"""Groups whose members talk, and checks that they still do."""

import contextlib
from pathlib import Path

from support.waiting import until
from torpor import Group, Sandbox

TALKERS = (Path(__file__).parent / "guest_programs/talkers.py").read_text()
# Says its host name and then echoes, on each connection.
ECHO = """
import socket, sys, threading
def serve(connection):
    with connection:
        connection.sendall(socket.gethostname().encode() + b"\\n")
        while data := connection.recv(65536):
            connection.sendall(data)
server = socket.socket()
server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, int(sys.argv[2]))
server.bind(("0.0.0.0", int(sys.argv[1])))
server.listen()
print("listening", flush=True)
while True:
    threading.Thread(target=serve, args=[server.accept()[0]]).start()
"""
_ASK = """
import socket, sys
try:
    print(socket.create_connection((sys.argv[1], int(sys.argv[2])), 60).makefile().readline().strip())
except OSError as error:
    print(type(error).__name__)
"""


def serve(sandbox, port, reuse_address=True):
    server = sandbox.spawn(["python3", "-c", ECHO, str(port), str(int(reuse_address))])
    next(server.output())
    return server


def who_answers(sandbox, host, port, **options):
    """The id of the sandbox that a connection reaches, or the name of its error."""
    return sandbox.exec(["python3", "-c", _ASK, host, str(port)], check=True, **options).stdout.strip()


def start_talking(group):
    next(group["db"].spawn(["python3", "-c", TALKERS, "serve", "7000"]).output())
    call(group["app"])


def call(sandbox):
    sandbox.exec("rm -f /tmp/talk", check=True)
    sandbox.spawn(["python3", "-c", TALKERS, "call", "db", "7000"])
    until(lambda: sandbox.files.exists("/tmp/talk"))


def talking_group(**options):
    """A group whose members `app` and `db` hold a busy connection."""
    group = Group.create()
    for alias in ("db", "app"):
        Sandbox.create(group=group, alias=alias, **options)
    start_talking(group)
    return group


def heard(sandbox):
    return sandbox.files.read_text("/tmp/talk") if sandbox.files.exists("/tmp/talk") else "0"


@contextlib.contextmanager
def hurrying(*ends):
    for end in ends:
        end.files.write("/tmp/hurry", "")
    yield
    for end in ends:
        end.files.remove("/tmp/hurry")


def goes_on(group):
    """Check that each end gets more right bytes than its own sockets can have held."""
    ends = [group["app"], group["db"]]
    counts = {end: int(heard(end)) for end in ends}
    with hurrying(*ends):
        until(lambda: all(int(heard(end)) > before + 3000 for end, before in counts.items()), every=0.1)
