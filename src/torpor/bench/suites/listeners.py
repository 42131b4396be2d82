"""What a listener adds to a request, awake and asleep; and reading a long event log."""

from __future__ import annotations

import contextlib
import http.client
import sqlite3
from collections.abc import Iterator
from statistics import median
from urllib.parse import urlsplit

from torpor import Sandbox, Tier
from torpor.bench.measure import Bench, Row, timed

_REQUESTS = 200
_SERVER = """
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
class Hello(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    def do_GET(self):
        self.wfile.write(b"HTTP/1.1 200 OK\\r\\nContent-Length: 2\\r\\n\\r\\nhi")
ThreadingHTTPServer(("127.0.0.1", 3000), Hello).serve_forever(None)
"""
# The same requests from inside the guest, with no listener in between.
_DIRECT = f"""
import http.client, statistics, time
for anew in (False, True):
    connection, times = http.client.HTTPConnection("127.0.0.1", 3000), []
    for _ in range({_REQUESTS}):
        began = time.perf_counter()
        connection.request("GET", "/")
        connection.getresponse().read()
        if anew:
            connection.close()
        times.append(time.perf_counter() - began)
    print(statistics.median(times) * 1000)
"""


def run(bench: Bench) -> Iterator[Row]:
    with Sandbox.create_service(["python3", "-c", _SERVER], ports=[3000]) as sandbox:
        yield from _requests(bench, sandbox)
    yield _event_pages(bench)


def _requests(bench: Bench, sandbox: Sandbox) -> Iterator[Row]:
    web = sandbox.listener(3000)
    connection = http.client.HTTPConnection(urlsplit(web.url).netloc, timeout=60)

    def get(anew: bool = True) -> None:
        connection.request("GET", "/", headers=web.headers)
        if (body := connection.getresponse().read()) != b"hi":
            raise RuntimeError(f"the listener answered {body!r}")
        if anew:
            connection.close()

    def adding(name: str, samples: list[float], baseline: float, most: int, to: str) -> Row:
        return Row(name, samples, baseline=baseline, target=f"{to} + {most} ms", limit=baseline + most)

    bench.wait_for_pool()
    kept, fresh = map(float, sandbox.exec(["python3", "-c", _DIRECT], check=True).stdout.split())
    samples = [timed(lambda: get(anew=False)) for _ in range(_REQUESTS)]
    yield adding("request through a listener", samples, kept, 3, "from inside")
    awake = [timed(get) for _ in range(_REQUESTS)]
    yield adding("request through a listener, new connection", awake, fresh, 3, "from inside")

    def after_sleep(tier: Tier, *, resume: bool = False) -> float:
        sandbox.sleep(tier)
        bench.wait_for_pool()
        return timed(sandbox.resume if resume else get)

    samples = [after_sleep("memory") for _ in range(bench.rounds)]
    yield adding("request that wakes from memory", samples, median(awake), 15, "awake")
    pairs = [(after_sleep("disk"), after_sleep("disk", resume=True)) for _ in range(bench.rounds)]
    resumed = median(pair[1] for pair in pairs)
    yield adding("request that wakes from disk", [pair[0] for pair in pairs], resumed, 30, "a resume")


def _event_pages(bench: Bench) -> Row:
    count = 10_000 if bench.quick else 100_000
    with contextlib.closing(sqlite3.connect(bench.home / "records.db", timeout=30)) as records, records:
        records.executemany(
            "INSERT INTO events (project_id, sandbox_id, at, kind, actor, data)"
            " VALUES ('default', ?, 0, 'exec', 'local', '{\"command\": \"make test\"}')",
            ([f"s{number % 2000}"] for number in range(count)),
        )

    def page(after: int) -> float:
        return timed(lambda: bench.request("GET", "/events", params={"after": after}))

    return Row(f"a page of 1,000 out of {count:,} events", [page(after) for after in range(0, count, 1000)])
