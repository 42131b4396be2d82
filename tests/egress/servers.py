"""Servers on loopback that stand in for the internet, and for a company's proxy."""

import contextlib
import gzip
import hashlib
import http.server
import selectors
import socket
import socketserver
import ssl
import threading
from dataclasses import dataclass
from email.message import Message
from urllib.parse import parse_qs, urlsplit

from torpor.network.authority import Authority

WEB_CA = Authority(b"the authority of the test servers")
NAMES = ("api.test", "other.test", "git.test", "pkg.test", "host.torpor.internal", "127.0.0.1")
BLOCK = bytes(range(256)) * 4096
GZIPPED = gzip.compress(b"torpor " * 1000, mtime=0)
WAIT = 300
PAUSE = object()  # in `Web.script`: wait for `proceed`


@dataclass
class Seen:
    method: str
    path: str
    headers: Message
    client_port: int


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.port = self.server_address[1]
        self.seen = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Tests cut connections on purpose."""


class Web(_Server):
    """Speaks HTTP and, on the same port, HTTPS. Paths that it does not know are files under `folder`."""

    def __init__(self, authority=WEB_CA, folder=None):
        super().__init__(lambda *args: _WebHandler(*args, directory=folder or "/nonexistent"))
        self.context = authority.context(*NAMES)
        self.context.num_tickets = 2
        self.proceed = threading.Semaphore(0)
        self.password = None
        self.script = []  # the bytes that /script answers with, head and all

    def url(self, path="/", host="api.test", scheme="https"):
        return f"{scheme}://{host}:{self.port}{path}"

    def finish_request(self, request, client_address):
        request.settimeout(WAIT)
        if request.recv(1, socket.MSG_PEEK) == b"\x16":
            request = self.context.wrap_socket(request, server_side=True)
        with request:
            super().finish_request(request, client_address)


class _WebHandler(http.server.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def reply(self, body=b"", status=200, length=None, **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body) if length is None else length, **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def pieces(self):
        left = int(self.headers.get("Content-Length", 0))
        while left and (data := self.rfile.read1(min(left, 1 << 20))):
            left -= len(data)
            yield data
        while self.headers.get("Transfer-Encoding"):
            size = int(self.rfile.readline(), 16)
            yield self.rfile.read(size + 2)[:-2]
            if not size:
                break

    def do_GET(self):
        self.server.seen.append(Seen(self.command, self.path, self.headers, self.client_address[1]))
        url = urlsplit(self.path)
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        if self.server.password and self.headers["Authorization"] != self.server.password:
            return self.reply(status=401, WWW_Authenticate='Basic realm="test"')
        match url.path:
            case "/":
                self.reply(b"hello")
            case "/slow":
                assert self.server.proceed.acquire(timeout=WAIT)
                self.reply(b"at last")
            case "/digest":
                digest = hashlib.sha256()
                for piece in self.pieces():
                    digest.update(piece)
                self.reply(digest.hexdigest().encode())
            case "/blocks":
                self.reply(length=int(query["count"]) * len(BLOCK))
                for _ in range(int(query["count"])):
                    self.wfile.write(BLOCK)
            case "/gzip":
                self.reply(GZIPPED, Content_Encoding="gzip", x_MiXed="case")
            case "/redirect":
                token = self.headers.get("Authorization", "").rpartition(" ")[2]
                self.reply(status=302, Location=query["to"].replace("TOKEN", token))
            case "/events":
                self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n")
                self.wfile.write(b"Transfer-Encoding: chunked\r\n\r\n9\r\ndata: 1\n\n\r\n")
                assert self.server.proceed.acquire(timeout=WAIT)
                self.wfile.write(b"9\r\ndata: 2\n\n\r\n0\r\n\r\n")
            case "/forever":
                self.reply(b"begun", length=100)
                self.rfile.read(1)
                self.close_connection = True
            case "/upgrade":
                self.wfile.write(b"HTTP/1.1 101 Yes\r\nConnection: Upgrade\r\nUpgrade: shout\r\n\r\nready\n")
                self.wfile.write(self.rfile.readline().upper())
                self.close_connection = True
            case "/echo":
                body = f"bad token: {self.headers['Authorization']}\n".encode()
                packed = {"Content_Encoding": "gzip"} if "gzip" in query else {}
                self.reply(gzip.compress(body) if packed else body, **packed)
            case "/script":
                for piece in self.server.script:
                    if piece is PAUSE:
                        assert self.server.proceed.acquire(timeout=WAIT)
                    else:
                        self.wfile.write(piece)
                self.close_connection = True
            case "/hang-up":
                self.reply(b"bye")
                self.close_connection = True
            case "/cut-off":
                self.reply(b"half", length=8)
                self.close_connection = True
            case _:
                super().do_GET()

    do_POST = do_HEAD = do_TRACE = do_GET


class Echo(_Server):
    """Speaks first, as SSH does, then repeats what it gets and says goodbye after the client's end."""

    def __init__(self):
        super().__init__(None)

    def finish_request(self, request, client_address):
        self.seen.append(client_address)
        request.settimeout(WAIT)
        request.sendall(b"hi\n")
        while data := request.recv(65536):
            request.sendall(data)
        request.sendall(b"bye\n")


class CompanyProxy(_Server):
    """Sends everything to the same port on loopback, whatever the name."""

    def __init__(self, login):
        super().__init__(None)
        self.login = login

    def finish_request(self, request, client_address):
        request.settimeout(WAIT)
        head = request.recv(65536)
        method, where, _ = head.decode().split(" ", 2)
        self.seen.append(f"{method} {where}")
        if self.login not in head:
            return request.sendall(b"HTTP/1.1 407 Who?\r\nContent-Length: 0\r\n\r\n")
        port = urlsplit(where if "//" in where else f"//{where}").port
        with socket.create_connection(("127.0.0.1", port)) as server, selectors.DefaultSelector() as selector:
            if method == "CONNECT":
                request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            else:
                server.sendall(head)
            selector.register(request, selectors.EVENT_READ, server)
            selector.register(server, selectors.EVENT_READ, request)
            while (ready := selector.select(WAIT)) and (data := ready[0][0].fileobj.recv(65536)):
                ready[0][0].data.sendall(data)


def trusting(*authorities):
    return ssl.create_default_context(cadata="".join(each.certificate.decode() for each in authorities))


@contextlib.contextmanager
def dead_port():
    """A port that is ours, and on which nothing listens."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]
