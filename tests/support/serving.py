"""`torpor serve --listen` on a loopback port, for a test's home."""

import contextlib
import os
import signal
import ssl
import threading
from unittest import mock

import httpx

from support import forkserver
from support.waiting import until


class Server:
    def __init__(self, home, url, log_path, ca_file):
        self.home, self.url, self.log_path, self.ca_file = home, url, log_path, ca_file
        self.local = httpx.Client(
            transport=httpx.HTTPTransport(uds=str(home.path / "daemon.sock")),
            base_url="http://x",
            timeout=120,
        )

    def key(self, role="admin", **fields):
        return self.local.post("/v1/keys", json={"role": role, **fields}).raise_for_status().json()["key"]

    def acting_as(self, key):
        """Inside `with`, the SDK and the command line call this server with the key."""
        env = {"TORPOR_URL": self.url, "TORPOR_API_KEY": key, "TORPOR_CA_FILE": self.ca_file}
        return mock.patch.dict(os.environ, {name: str(value or "") for name, value in env.items()})

    def http(self, key=None):
        return httpx.Client(
            base_url=self.url,
            headers={"authorization": f"Bearer {key}"} if key else {},
            verify=ssl.create_default_context(cafile=self.ca_file) if self.ca_file else False,
            trust_env=False,
            timeout=120,
        )


@contextlib.contextmanager
def serve(home, *options, ca_file=None):
    log_path, network = home.root / "serve.log", f"/proc/{threading.get_native_id()}/ns/net"
    if "--tls-self-signed" in options:
        ca_file = home.path / "ca.pem"
    with log_path.open("w") as log:
        command = ["serve", "--listen", "127.0.0.1:0", *map(str, options)]
        process = forkserver.Process(command, env=dict(os.environ), log=log, network=network)
    try:
        until(lambda: home.pid == process.pid or process.poll() is not None, 120)
        assert process.poll() is None
        server = Server(home, None, log_path, ca_file)
        with server.local:
            server.url = server.local.get("/v1/daemon").json()["url"]
            yield server
    finally:
        process.send_signal(signal.SIGINT)
        process.wait(120)
        print(f"serve.log:\n{log_path.read_text()[-4000:]}")  # shown when the test fails
