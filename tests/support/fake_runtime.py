"""A runtime with no processes, for tests of the lifecycle that assert nothing about a guest.

Its guests live on the test's event loop. They speak the real channel protocol, run no command and hold no
file. They need no image, no gVisor and no privilege.
"""

import contextlib
import os
import socket
from unittest import mock

from torpor import durable, toolchain
from torpor.core.ids import new_id
from torpor.guest.agent import Agent
from torpor.guest.host_pipe import HostPipe
from torpor.runtime.base import Gateway, Instance, Runtime, Usage

_ANSWERED_WITH_NOTHING = ("ping", "services.start", "volumes.check", "process.warm_up", "layer.export")


def _artifact(cache, name):
    (path := cache / name).write_text(name)
    return toolchain.Artifact(path, durable.digest(path))


@contextlib.contextmanager
def fake_toolchain():
    """Within the block, the base image and the interpreter are a few bytes each."""
    with mock.patch.multiple(
        toolchain,
        ensure_base=lambda cache, progress: _artifact(cache, "image"),
        ensure_interpreter=lambda cache, progress: _artifact(cache, "interpreter"),
    ):
        yield


def _agent():
    agent = Agent()

    async def nothing(stream):
        return {}

    @agent.method("configure")
    async def configure(stream):
        agent.configure(stream.params)

    @agent.method("layer.import")
    async def take_files(stream):
        while await stream.receive():
            pass

    agent.methods |= dict.fromkeys(_ANSWERED_WITH_NOTHING, nothing)
    return agent


class FakeInstance(Instance):
    """Freezing it changes only `frozen`, and it does not outlive its host."""

    def __init__(self):
        self.id, self.frozen = new_id("in"), False
        self._open = contextlib.ExitStack()
        (self.reader, theirs_out), (theirs_in, self.writer) = (os.pipe2(os.O_NONBLOCK) for _ in range(2))
        for descriptor in (self.reader, self.writer, theirs_in, theirs_out):
            self._open.callback(os.close, descriptor)
        self._open.callback(HostPipe(_agent(), theirs_in, theirs_out).pipe.close)
        tcp = self._open.enter_context(socket.create_server(("127.0.0.1", 0)))
        dns = self._open.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        for each in (tcp, dns):
            each.setblocking(False)
        self.gateway = Gateway(tcp, dns)

    async def boot(self):
        pass

    async def restore(self, folder, checked=None):
        if checked is not None:
            await checked
        assert (folder / "memory").read_text() == "saved"

    async def freeze(self):
        self.frozen = True

    async def thaw(self):
        self.frozen = False

    def suspend(self):
        pass

    def unsuspend(self):
        pass

    async def save(self, folder):
        assert self.frozen, "only a frozen guest can be saved"
        (folder / "memory").write_text("saved")

    async def disk_written(self):
        return False

    def keep(self):
        pass

    def release(self):
        self._open.close()

    async def kill(self):
        self.release()

    def usage(self):
        return Usage(cpu_seconds=0, memory_bytes=0)

    def last_words(self):
        return ""


class FakeRuntime(Runtime):
    name = "gvisor"  # so that it is the default

    def obtain(self, progress):
        return _artifact(self.cache, "runtime")

    async def prepare(self, launch):
        return FakeInstance()

    async def adopt(self):
        return []
