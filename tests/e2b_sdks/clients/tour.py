"""Prints what it sees. It uses only what every supported version of the SDK has."""

import asyncio
import os
import sys

from e2b import AsyncSandbox, CommandExitException, Sandbox, TimeoutException


async def tour(sandbox_id):
    sandbox = await AsyncSandbox.connect(sandbox_id)
    print((await sandbox.commands.run("printf $WORD")).stdout)
    try:
        await sandbox.commands.run("exit 3")
    except CommandExitException as error:
        print(error.exit_code)
    try:
        await sandbox.commands.run("sleep 600", timeout=1)
    except TimeoutException:
        print("timed out")
    events = asyncio.Queue()
    watch = await sandbox.files.watch_dir("/home/user", events.put_nowait)
    await sandbox.files.write("note", "text")
    print(await sandbox.files.read("note"))
    print((await asyncio.wait_for(events.get(), 60)).name)
    await watch.stop()
    await sandbox.pause()
    print((await sandbox.get_info()).state.value)
    await sandbox.connect()
    print(await sandbox.files.read("note"))
    await sandbox.kill()
    print("running" if await sandbox.is_running() else "gone")


first = Sandbox.create(envs={"WORD": "ran"})
first.files.write("word", "sync")
print(first.commands.run("cat word").stdout)
asyncio.run(tour(first.sandbox_id))
# The SDK's HTTP client has native threads, which abort Python if they still run while it shuts down.
sys.stdout.flush()
os._exit(0)
