"""Downloads through the proxy, and the meter while a program waits for its model."""

from __future__ import annotations

import contextlib
import http.server
import json
import shutil
import subprocess
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from torpor import Sandbox, TorporError
from torpor.bench import node
from torpor.bench.measure import Bench, Row

_HOST = "host.torpor.internal"
_BLOCK = bytes(1 << 20)
_METERED = "metered while {} waits 10 s a reply"
# curl reads and writes in small pieces, and in a guest each system call is dear. This reads large ones.
_READER = """
import sys, time, urllib.request
buffer, total, began = bytearray(1 << 20), 0, time.perf_counter()
with urllib.request.urlopen(sys.argv[1]) as reply:
    while count := reply.readinto(buffer):
        total += count
print(total / (time.perf_counter() - began) / (1 << 20))
"""
_PYTHON = """
import sys, urllib.request
for turn in range(int(sys.argv[2])):
    print(urllib.request.urlopen(sys.argv[1], str(turn).encode()).read().decode())
"""
_NODE = """
(async () => { for (let turn = 0; turn < +process.argv[2]; turn++)
  console.log(await (await fetch(process.argv[1], {method: "POST", body: `${turn}`})).text()) })()
"""


def _answer(prompt: str) -> str:
    return json.dumps({"completion": f"the answer to {prompt}"})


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

    def do_POST(self) -> None:
        reply = _answer(self.rfile.read(int(self.headers["Content-Length"])).decode()).encode()
        time.sleep(float(self.path[1:]))
        self._head(len(reply))
        self.wfile.write(reply)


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


def _metered(sandbox: Sandbox, name: str, argv: list[str], turns: int) -> Row:
    before, began = sandbox.usage().active_seconds, time.monotonic()
    replies = sandbox.exec([*argv, str(turns)], check=True).stdout.splitlines()
    share = (sandbox.usage().active_seconds - before) / (time.monotonic() - began)
    if replies != [_answer(str(turn)) for turn in range(turns)]:
        raise TorporError(f"the {name} client got other replies than were sent: {replies}")
    return Row(_METERED.format(name), [100 * share], "%", target="at most 15%", limit=15)


def _current_node() -> Path | None:
    """The host's Node, if it is new enough to know NODE_USE_ENV_PROXY."""
    if (found := shutil.which("node")) is None:
        return None
    usage = subprocess.run([found, "--help"], capture_output=True, text=True, check=False).stdout
    return Path(found) if "env-proxy" in usage else None


def run(bench: Bench) -> Iterator[Row]:
    size, turns = (64, 1) if bench.quick else (512, 3)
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
        yield _metered(sandbox, "Python", ["python3", "-c", _PYTHON, f"{url}/10"], turns)
        if program := _current_node():
            node.pack(program, bench.scratch / "node.tar")
            sandbox.exec(f"curl -fsS {url}/node.tar | tar -xC /tmp", check=True)
            yield _metered(sandbox, "Node", [node.NODE, "-e", _NODE, f"{url}/10"], turns)
        else:
            yield Row(_METERED.format("Node"), [], "%", target="needs Node 22.21 or later on PATH")
