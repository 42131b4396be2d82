"""A web server for a guest, and clients for it."""

import contextlib
import socket
from pathlib import Path
from urllib.parse import urlsplit

import httpx
from websockets.sync.client import connect

from torpor import Sandbox

PORT, RAW_PORT = 3000, 3001
SERVER = ["python3", "-c", (Path(__file__).parent / "site_server.py").read_text()]


def serving(**options):
    """A sandbox that runs `site_server.py`, and its private listener."""
    sandbox = Sandbox.create_service(SERVER, ports=[PORT], **options)
    return sandbox, sandbox.listener(PORT)


def client(listener, **options):
    options = {"headers": listener.headers, "timeout": 60, "trust_env": False, "verify": False, **options}
    return httpx.Client(base_url=listener.url, **options)


def get(listener, path="/", **options):
    with client(listener, **options) as web:
        return web.get(path)


def websocket(listener, **options):
    options = {"additional_headers": listener.headers, "ping_interval": None, "open_timeout": 60, **options}
    return connect(listener.url.replace("http", "ws", 1) + "/ws", proxy=None, **options)


def dial(listener):
    url = urlsplit(listener.url)
    return socket.create_connection((url.hostname, url.port), timeout=60)


def head(listener, line="GET / HTTP/1.1", *more):
    lines = [line, f"Host: {urlsplit(listener.url).netloc}", f"Torpor-Token: {listener.token}", *more]
    return "".join(f"{each}\r\n" for each in [*lines, ""]).encode("latin-1")


def read_all(connection):
    data = b""
    with contextlib.suppress(ConnectionResetError):
        while piece := connection.recv(1 << 16):
            data += piece
    return data


def kinds(sandbox, kind):
    return [event for event in sandbox.events() if event.kind == kind]
