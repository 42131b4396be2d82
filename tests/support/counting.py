"""A server on loopback that remembers every request."""

import http.server
import threading

EGRESS = ["host.torpor.internal", "127.0.0.1"]


class CountingServer(http.server.ThreadingHTTPServer):
    """It answers with the request's number. A path with `hold` in it waits for `release`."""

    def __init__(self, address=None):
        super().__init__((address or "127.0.0.1", 0), _Handler)
        self.url = f"http://{address or 'host.torpor.internal'}:{self.server_address[1]}"
        self.seen, self.keys = [], []
        self.padding = b""  # follows each reply
        self.release = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.release.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """Clients are killed on purpose."""


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.keys.append(self.headers.get("Idempotency-Key"))
        self.server.seen.append(body.decode())
        reply = b"reply %d\n" % len(self.server.seen) + self.server.padding
        if "hold" in self.path:
            self.server.release.wait(120)
        self.send_response(200)
        if "stream" not in self.path:
            self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *arguments):
        pass
