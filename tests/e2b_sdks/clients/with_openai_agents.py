"""An agent whose scripted model runs a command. Its session is then paused and resumed."""

import asyncio
from pathlib import Path

from agents import RunConfig, Runner
from agents.extensions.sandbox.e2b import E2BSandboxClient, E2BSandboxClientOptions
from agents.sandbox import Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.capabilities import Shell
from agents.sandbox.entries import File
from agents.testing.model import ScriptedModel, assistant_message, function_call


async def main():
    command = function_call("exec_command", {"cmd": "echo $(($(cat number) * 7)) | tee answer"}, call_id="1")
    model = ScriptedModel([[command], [assistant_message("done")]])
    client = E2BSandboxClient()
    session = await client.create(
        manifest=Manifest(entries={"number": File(content=b"6")}),
        options=E2BSandboxClientOptions("e2b", pause_on_exit=True),
    )
    async with session:
        agent = SandboxAgent(name="worker", model=model, capabilities=[Shell()])
        config = RunConfig(sandbox=SandboxRunConfig(session=session), tracing_disabled=True)
        result = await Runner.run(agent, "multiply", run_config=config)
    print(model.last_call.input[-1]["output"].split()[-1] == "42")
    print(result.final_output)
    async with await client.resume(session.state) as resumed:
        print((await resumed.read(Path("answer"))).read().decode().strip())


asyncio.run(main())
