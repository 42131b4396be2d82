"""Runs in a guest. HTTP and WebSocket on port 3000, and on 3001 an echo that counts the bytes at the end."""

import base64
import gzip
import hashlib
import itertools
import json
import socketserver
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

counter = itertools.count(1)


class Web(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def reply(self, body, *headers):
        self.send_response(200)
        for name, value in [("Content-Length", len(body)), *headers]:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def body(self):
        if self.headers["Transfer-Encoding"] is None:
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        data = b""
        while size := int(self.rfile.readline(), 16):
            data += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return data

    def serve(self):
        body, number = self.body(), next(counter)
        seen = {"target": self.requestline.split(" ")[1], "headers": self.headers.items(), "number": number}
        if self.path == "/ws":
            return self.websocket(seen)
        if self.path == "/echo":
            return self.reply(body)
        if self.path == "/gzip":
            return self.reply(gzip.compress(b"squeezed " * 999, mtime=0), ("Content-Encoding", "gzip"))
        if self.path == "/page":
            return self.reply(b"<h1>inside</h1>", ("Content-Type", "text/html"))
        if self.path == "/cookies":
            cookies = ["torpor_listener=forged", "wide=1; Domain=example.com; Path=/"]
            return self.reply(b"", *(("Set-Cookie", each) for each in cookies))
        if self.path in ("/garbage", "/stream"):
            self.close_connection = True
            self.wfile.write(
                b"\0what\r\n\r\n" if self.path == "/garbage" else b"HTTP/1.0 200 OK\r\n\r\nfirst"
            )
            return time.sleep(0 if self.path == "/garbage" else 300)
        if self.path.startswith("/slow/"):
            time.sleep(float(self.path[6:]))
        if self.path == "/nap":
            subprocess.run(["torpor", "sleep"], check=True)
        self.reply(json.dumps(seen).encode())

    do_GET = do_POST = do_HEAD = serve

    def websocket(self, seen):
        key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        self.send_response(101)
        self.send_header("Upgrade", "websocket")
        self.send_header("Connection", "Upgrade")
        self.send_header(
            "Sec-WebSocket-Accept", base64.b64encode(hashlib.sha1(key.encode()).digest()).decode()
        )
        self.end_headers()
        self.close_connection = True
        for count in itertools.count(1):
            start = self.rfile.read(6)
            if len(start) < 6 or start[0] == 0x88:
                return self.wfile.write(b"\x88\x02\x03\xe8")
            text = bytes(byte ^ start[2 + i % 4] for i, byte in enumerate(self.rfile.read(start[1] & 127)))
            answer = json.dumps(seen).encode() if text == b"seen" else b"%d %s" % (count, text)
            length = bytes([len(answer)]) if len(answer) < 126 else b"\x7e" + len(answer).to_bytes(2)
            self.wfile.write(b"\x81" + length + answer)

    def log_message(self, *_):
        pass


class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        total = 0
        while data := self.request.recv(1 << 16):
            total += len(data)
            self.request.sendall(data)
        self.request.sendall(b"[%d]" % total)


if __name__ == "__main__":
    socketserver.TCPServer.request_queue_size = 128
    socketserver.TCPServer.allow_reuse_address = True
    raw = socketserver.ThreadingTCPServer(("127.0.0.1", 3001), Echo)
    threading.Thread(target=raw.serve_forever, args=[None], daemon=True).start()
    ThreadingHTTPServer(("127.0.0.1", 3000), Web).serve_forever(None)
