"""A real S3 server, and a proxy in front of it that misbehaves on request."""

import contextlib
import http.client
import http.server
import json
import socket
import subprocess
import threading
import time
from pathlib import Path

from obstore.store import S3Store

ACCESS_KEY, SECRET_KEY, BUCKET = "torpor-test", "not-a-real-secret", "checkpoints"


def credentials(port):
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_REGION": "us-east-1",
    }


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


@contextlib.contextmanager
def seaweedfs(weed, folder):
    """Yields the S3 port of a SeaweedFS that holds one empty bucket."""
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    keys = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
    identity = {"name": "torpor", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    argv = [weed, "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3", "-filer"]
    argv += [f"-s3.config={folder}/s3.json", "-s3.port.iceberg=0", "-master.telemetry=false"]
    argv += [
        "-master.peers=none",
        "-master.volumeSizeLimitMB=4096",
        "-volume.max=32",
        "-volume.minFreeSpace=0",
    ]
    argv += [f"-{name}={port}" for name, port in ports.items()]
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(argv, stdout=log, stderr=log, cwd=folder, env={"HOME": str(folder)})
    try:
        store = S3Store(
            BUCKET,
            endpoint=f"http://127.0.0.1:{ports['s3.port']}",
            access_key_id=ACCESS_KEY,
            secret_access_key=SECRET_KEY,
            client_options={"allow_http": True, "timeout": "20s"},
            retry_config={"max_retries": 0},
        )
        deadline = time.monotonic() + 120
        while True:
            try:
                # A folder under /buckets on the filer is a bucket.
                with contextlib.closing(
                    http.client.HTTPConnection("127.0.0.1", ports["filer.port"], 20)
                ) as filer:
                    filer.request("POST", f"/buckets/{BUCKET}/")
                    filer.getresponse().read()
                store.put("ready", bytes(100_000))
                break
            except Exception:
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(
                        f"SeaweedFS did not start:\n{(folder / 'log').read_text()[-3000:]}"
                    ) from None
                time.sleep(0.2)
        yield ports["s3.port"]
    finally:
        server.kill()
        server.wait()
        for port in ports.values():
            for left in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                left.unlink()


class Proxy(http.server.ThreadingHTTPServer):
    """`behave(method, path)` is None to pass a request on, or 501, 503, drop, cut, slow or hang, as text."""

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.port = upstream, self.server_address[1]
        self.behave = lambda method, path: None
        self.passed = []
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *exception):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """Clients hang up on purpose."""


class _Handler(http.server.BaseHTTPRequestHandler):
    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.behave(self.command, self.path)
        if fault in ("501", "503"):
            return self.send_error(int(fault))
        if fault in ("slow", "hang"):
            self.server.closing.wait(0.1 if fault == "slow" else 60)
        if fault in ("drop", "hang"):
            return None
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", self.server.upstream, 60)
        ) as upstream:
            upstream.request(self.command, self.path, body, dict(self.headers))
            answer = upstream.getresponse()
            content = answer.read()
        self.server.passed.append((self.command, self.path, len(body) + len(content)))
        self.send_response_only(answer.status)
        for name, value in answer.getheaders():
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[: len(content) // 2] if fault == "cut" else content)

    do_GET = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *arguments):
        pass
