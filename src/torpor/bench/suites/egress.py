"""Downloads through the proxy."""

from __future__ import annotations

import contextlib
import http.server
import threading
from collections.abc import Iterator
from pathlib import Path

from torpor import Sandbox
from torpor.bench.measure import Bench, Row

_HOST = "host.torpor.internal"
_BLOCK = bytes(1 << 20)
# curl reads and writes in small pieces, and in a guest each system call is dear. This reads large ones.
_READER = """
import sys, time, urllib.request
buffer, total, began = bytearray(1 << 20), 0, time.perf_counter()
with urllib.request.urlopen(sys.argv[1]) as reply:
    while count := reply.readinto(buffer):
        total += count
print(total / (time.perf_counter() - began) / (1 << 20))
"""


class _Handler(http.server.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_: object) -> None:
        pass

    def _head(self, length: int) -> None:
        self.send_response(200)
        self.send_header("Content-Length", str(length))
        self.end_headers()

    def do_GET(self) -> None:
        if not self.path[1:].isdecimal():
            return super().do_GET()
        self._head(int(self.path[1:]) * len(_BLOCK))
        for _ in range(int(self.path[1:])):
            self.wfile.write(_BLOCK)


@contextlib.contextmanager
def server(folder: Path) -> Iterator[int]:
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), lambda *args: _Handler(*args, directory=str(folder))
    ) as listening:
        threading.Thread(target=listening.serve_forever, daemon=True).start()
        try:
            yield listening.server_port
        finally:
            listening.shutdown()


def _download(sandbox: Sandbox, url: str, *options: str) -> float:
    argv = ["curl", "-fsS", "-o", "/dev/null", "-w", "%{speed_download}", *options, url]
    return float(sandbox.exec(argv, check=True).stdout) / (1 << 20)


def run(bench: Bench) -> Iterator[Row]:
    size = 64 if bench.quick else 512
    with (
        server(bench.scratch) as port,
        Sandbox.create(egress=[f"{_HOST}:{port}", f"127.0.0.1:{port}"]) as sandbox,
    ):
        url = f"http://{_HOST}:{port}"
        bench.wait_for_pool()
        for name, options in (("plain HTTP", []), ("a CONNECT tunnel", ["--proxytunnel"])):
            speeds = [_download(sandbox, f"{url}/{size}", *options) for _ in range(min(bench.rounds, 5))]
            target = "at least 100 MiB/s"
            yield Row(f"download by proxy, {name}", speeds, "MiB/s", target=target, limit=100, at_least=True)
        reader = ["python3", "-c", _READER, f"{url}/{size}"]
        speeds = [float(sandbox.exec(reader, check=True).stdout) for _ in range(min(bench.rounds, 5))]
        yield Row("download by proxy, to Python", speeds, "MiB/s", target=target, limit=100, at_least=True)
        yield Row(
            "download without the proxy", [_download(sandbox, f"{url}/{size}", "--noproxy", "*")], "MiB/s"
        )
