"""What a group adds to a query and takes from a stream, and a group's fork beside its members' in turn."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import median

from torpor import Group, Sandbox
from torpor.bench.measure import Bench, Row, timed

_QUERIES = 300
# Echoes on one port, and on the next swallows a stream and then answers.
_SERVER = """
import socket, threading
def serve(server, echoes):
    while True:
        with server.accept()[0] as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := connection.recv(1 << 18):
                if echoes:
                    connection.sendall(data)
for port in (7000, 7001):
    threading.Thread(target=serve, args=[socket.create_server(("", port)), port == 7000]).start()
print("ready", flush=True)
"""
_QUERY = f"""
import socket, sys, time
connection = socket.create_connection((sys.argv[1], 7000))
connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
for _ in range({_QUERIES}):
    began = time.perf_counter()
    connection.sendall(bytes(100))
    connection.recv(100, socket.MSG_WAITALL)
    print((time.perf_counter() - began) * 1000)
"""
_STREAM = """
import socket, sys, time
connection, piece, began = socket.create_connection((sys.argv[1], 7001)), bytes(1 << 20), time.perf_counter()
for _ in range(int(sys.argv[2])):
    connection.sendall(piece)
connection.shutdown(socket.SHUT_WR)
connection.recv(1)
print(int(sys.argv[2]) / (time.perf_counter() - began))
"""


def run(bench: Bench) -> Iterator[Row]:
    with Group.create() as group:
        db, app = (Sandbox.create(group=group, alias=alias, cpus=2) for alias in ("db", "app"))
        next(db.spawn(["python3", "-c", _SERVER]).output())
        bench.wait_for_pool()
        alone = median(_figures(db, _QUERY, "localhost"))
        yield Row(
            "query between members",
            _figures(app, _QUERY, "db"),
            baseline=alone,
            target="one within a sandbox + 2 ms",
            limit=alone + 2,
        )
        size, rounds = "16" if bench.quick else "512", range(min(bench.rounds, 5))
        yield Row(
            "stream between members",
            [_figures(app, _STREAM, "db", size)[0] for _ in rounds],
            "MiB/s",
            baseline=median(_figures(db, _STREAM, "localhost", size)[0] for _ in rounds),
            target="100 MiB/s or more",
            limit=100,
            at_least=True,
        )
    for mebibytes in (0,) if bench.quick else (0, 256):
        yield _forks(bench, mebibytes)


def _figures(sandbox: Sandbox, program: str, *arguments: str) -> list[float]:
    return list(map(float, sandbox.exec(["python3", "-c", program, *arguments], check=True).stdout.split()))


def _forks(bench: Bench, mebibytes: int) -> Row:
    with Group.create() as group:
        members = [bench.holding(mebibytes, group=group) for _ in range(3)]
        group.fork()[0].terminate()  # the first save stores everything, and later ones only what changed
        together, in_turn = list[float](), list[float]()
        for _ in range(min(bench.rounds, 5)):
            for times, fork in ((together, group.fork), (in_turn, lambda: [each.fork() for each in members])):
                bench.wait_for_pool()
                times.append(timed(fork))
                for each in set(Sandbox.list()) - set(members):
                    each.terminate()
    name, baseline = f"fork a group of 3, {mebibytes} MiB each", median(in_turn)
    return Row(name, together, baseline=baseline, target="its members' forks in turn", limit=baseline)
