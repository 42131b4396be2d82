import asyncio
import os

from support.homes import Home
from support.waiting import refused

from torpor import config
from torpor.core.lifecycle import calls, creating, resting
from torpor.core.lifecycle.startup import open_host
from torpor.features import registry
from torpor.features.processes import commands
from torpor.records.sandboxes import Tier

ECHO = """
import socket
server = socket.create_server(("127.0.0.1", 7000))
print(flush=True)
connection, _ = server.accept()
while data := connection.recv(65536):
    connection.sendall(data)
"""


async def test_a_tunnelled_connection_survives_a_pause_to_disk(shared_home):
    with Home(like=shared_home, TORPOR_POOL_SIZE="0") as home:
        async with open_host(home.path, config.cache(), registry.features()) as host:
            record = await creating.create(host, creating.CreateRequest("default"))
            with refused("port_closed"):
                await calls.connect(host, record.id, 7000)
            output = commands.run(host, record, commands.Command(command=["python3", "-c", ECHO]))
            await anext(output), await anext(output)
            await output.aclose()
            blob = os.urandom(8 << 20)
            with await calls.connect(host, record.id, 7000) as stream:
                sending = asyncio.ensure_future(stream.send(blob))
                received = await stream.receive_exactly(1 << 20)
                await resting.pause(host, record.id, tier=Tier.DISK)
                assert not home.keepers()
                await resting.resume(host, record.id)
                received += await stream.receive_exactly(7 << 20)
                await sending
                stream.end()
                assert (received == blob, await stream.receive()) == (True, b"")
