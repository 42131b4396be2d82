"""Cached builds, a large image beside `base`, and a warm image beside a cold start. It needs no network."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator

from torpor import Image, Sandbox
from torpor.bench.measure import Bench, Row, timed

# A small database: it fills an in-memory SQLite table, and then answers each connection with a query.
_SERVER = """
import socket, sqlite3
db = sqlite3.connect(":memory:")
db.execute("create table t (n integer primary key, word text)")
db.executemany("insert into t values (?, ?)", ((n, f"word {n}") for n in range(200_000)))
db.execute("create index words on t (word)")
server = socket.create_server(("127.0.0.1", 7000))
while True:
    with server.accept()[0] as client:
        client.sendall(b"%d\\n" % db.execute("select n from t where word = 'word 77'").fetchone())
"""
_START = ["python3", "-c", _SERVER]
_QUERY = "read -r n < /dev/tcp/127.0.0.1/7000 && test $n = 77"
_WAIT = f"for _ in {{1..6000}}; do {_QUERY} && exit; sleep 0.01; done 2> /dev/null; exit 1"


def _first_answers(bench: Bench, image: str, ask: Callable[[Sandbox], object]) -> list[float]:
    samples = []
    for _ in range(1 + (2 if bench.quick else bench.rounds)):
        bench.wait_for_pool()
        samples.append(timed(lambda: ask(Sandbox.create(image=image))))
        bench.clear()
    return samples[1:]  # the first tells the pool what is wanted


def _cold(sandbox: Sandbox) -> None:
    sandbox.spawn(_START)
    sandbox.exec(_WAIT, check=True)


def run(bench: Bench) -> Iterator[Row]:
    size = 64 if bench.quick else 2048
    (source := bench.scratch / "source.txt").write_text("copied\n")
    recipe = Image.base().copy(source, "source.txt").run(f"head -c {size}M /dev/urandom > /opt/large")
    recipe.build("large")
    rebuilds = [timed(lambda: recipe.build("large")) for _ in range(bench.rounds)]
    yield Row("a fully cached build", rebuilds, target="under 1 s", limit=1000)

    base, large = (_first_answers(bench, name, lambda sb: sb.exec(["true"])) for name in ("base", "large"))
    usual = statistics.median(base)
    yield Row(f"create from a {size} MiB image", large, "ms", usual, "within 1.2 x of base", 1.2 * usual)

    Image.base().start(_START, ready=_QUERY).build("warm")
    cold = statistics.median(_first_answers(bench, "base", _cold))
    warm = _first_answers(bench, "warm", lambda sandbox: sandbox.exec(_WAIT, check=True))
    yield Row("a warm image's first answer", warm, "ms", cold, "3 x sooner than a cold start", cold / 3)
