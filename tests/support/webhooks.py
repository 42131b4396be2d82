"""A webhook's receiver on loopback. A conftest imports the fixture."""

import base64
import http.server
import json
import threading
import time

import pytest

KEY = bytes(range(32))
SECRET = f"whsec_{base64.b64encode(KEY).decode()}"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body, status = self.rfile.read(int(self.headers["content-length"])), self.server.status
        retry_after = self.server.retry_after()
        self.server.times.append(time.time())
        self.server.seen.append((status, self.headers, body))
        self.send_response(status)
        if retry_after:
            self.send_header("Retry-After", retry_after)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def receiver():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.status, server.url = [], 200, f"http://127.0.0.1:{server.server_port}/hook"
        server.times, server.retry_after = [], lambda: None
        server.taken = lambda: [json.loads(body) for status, _, body in server.seen if status == 200]
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()
