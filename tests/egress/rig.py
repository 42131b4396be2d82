"""The network layer with no sandbox: its proxy on a loopback port, and a resolver that asks nobody."""

import asyncio
import contextlib
import socket
from ipaddress import ip_address

import httpx
from egress.servers import WEB_CA, trusting

from torpor.errors import TorporError
from torpor.network.authority import Authority
from torpor.network.credentials import Credential
from torpor.network.dialer import Dialer
from torpor.network.flows import EgressHooks
from torpor.network.host_proxy import HostProxy
from torpor.network.outbound import Outbound
from torpor.network.pipes import SocketPipe, readable, stop
from torpor.network.proxy import serve_direct, serve_proxy
from torpor.network.rules import Policy, parse_rules
from torpor.network.trust import Trust

TORPOR_CA = Authority(b"k" * 32)
VALUE = "s3cr3t-value-0123456789"


class Rig:
    def __init__(self, upstream=None):
        self.names = {name: ["127.0.0.1"] for name in ("api.test", "other.test", "unlisted.test")}
        self.looked_up, self.denied, self.secrets, self.daemon_ports = [], [], [], set()
        self.hooks = EgressHooks(
            credentials=self._credentials, denied=lambda _, to, why: self.denied.append(str(to))
        )
        trust = Trust("", WEB_CA.certificate.decode())
        dialer = Dialer(upstream or HostProxy(), trust, (), self._look_up, self.daemon_ports.__contains__)
        self.outbound = Outbound(
            "sb", Policy(parse_rules(["api.test", "other.test", "127.0.0.1"])), dialer, self.hooks
        )
        self._tasks, self._listeners = [], []

    async def __aenter__(self):
        self.port = self.listen()
        return self

    async def __aexit__(self, *_):
        crashes = [task.exception() for task in self._tasks if task.done() and task.exception()]
        await stop(*self._tasks)
        for listener in self._listeners:
            listener.close()
        assert not crashes

    def listen(self, target=None):
        """A port for the proxy or, given a target, one that acts as the gateway does for it."""
        listener = socket.create_server(("127.0.0.1", 0))
        self._listeners.append(listener)

        async def serve(pipe):
            try:
                with contextlib.suppress(OSError, TorporError):
                    if target is None:
                        await serve_proxy(self.outbound, TORPOR_CA.context, pipe)
                    else:
                        await serve_direct(self.outbound, TORPOR_CA.context, pipe, target)
                    pipe.close()
            finally:
                pipe.close(reset=True)

        async def accept():
            while True:
                await readable(listener)
                self._tasks.append(asyncio.create_task(serve(SocketPipe(listener.accept()[0]))))

        self._tasks.append(asyncio.create_task(accept()))
        return listener.getsockname()[1]

    async def allow(self, *rules, unlisted="deny"):
        await self.outbound.apply(Policy(parse_rules(rules), unlisted))

    def add_secret(
        self, value=VALUE, header="Authorization", placeholder="held", hosts=("api.test",), **more
    ):
        self.secrets.append(
            Credential(parse_rules(hosts), header.encode(), placeholder.encode(), value.encode(), **more)
        )

    def client(self, *authorities, **options):
        verify = trusting(*authorities or (WEB_CA, TORPOR_CA))
        return httpx.AsyncClient(
            proxy=f"http://127.0.0.1:{self.port}", verify=verify, trust_env=False, timeout=30, **options
        )

    async def get(self, url, **options):
        async with self.client() as client:
            return await client.get(url, **options)

    async def raw(self, data, port=None):
        """Send bytes, end, and return the whole answer."""
        reader, writer = await asyncio.open_connection("127.0.0.1", port or self.port)
        with contextlib.closing(writer):
            writer.write(data)
            writer.write_eof()
            return await reader.read()

    async def tunnel(self, where):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        writer.write(f"CONNECT {where} HTTP/1.1\r\nHost: {where}\r\n\r\n".encode())
        assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200")
        return reader, writer

    async def _credentials(self, sandbox_id):
        return self.secrets

    def _look_up(self, name):
        self.looked_up.append(name)
        if name not in self.names:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return tuple(map(ip_address, self.names[name]))


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)
