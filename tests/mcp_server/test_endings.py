"""What a model, and a user of the SDK, are told when Torpor ends a process."""

import asyncio

import pytest
from support.mcp_client import in_process
from support.waiting import until

from torpor import CommandError, Sandbox

HOLD = "import time; held = [b'x' * 2**20 for _ in range(200)]; time.sleep(90)"
HOG = f'python3 -c "{HOLD}"'


async def test_a_kill_for_memory_is_explained_and_the_advice_works(home):
    sandbox = Sandbox.create(memory_mb=128)
    async with in_process(sandbox=sandbox.id) as model:
        said = await model("exec", command=HOG)
        assert said.startswith("exit code 137\n[The sandbox ran out of its 128 MiB of memory")
        assert "'python3'" in said and "update the sandbox to a larger memory_mb" in said
        said = await model("exec", command=f"{HOG} | cat; echo went on")
        assert said.startswith("exit code 0\n[The sandbox ran out") and said.endswith("went on\n")
        assert await model("exec", command="kill -9 $$") == (
            "exit code 137\n[137 usually means SIGKILL, but Torpor has no record of sending it.]\n"
        )

        await model("start_process", name="hog", command=f"until [ -e go ]; do sleep 0.1; done; exec {HOG}")
        waits = f"touch go; while kill -0 {sandbox.process('hog').pid}; do sleep 0.1; done 2>&-; exit 7"
        assert (await model("exec", command=waits)).startswith("exit code 7\n[Meanwhile the sandbox ran out")
        assert "128 MiB of memory" in await model("read_output", process="hog", wait=60)
        assert "128 MiB of memory" in (await model("list_processes"))["processes"][0]["reason"]

        assert "128 MiB of memory" in await model("run_code", code=HOLD)
        assert (await model("update", memory_mb=512))["applied"] == ["memory_mb"]
        assert await model("exec", command=HOG.replace("90", "0")) == "exit code 0\n"


def test_the_sdk_and_the_command_line_give_the_reason(home):
    sandbox = Sandbox.create(memory_mb=128)
    with pytest.raises(CommandError, match="128 MiB of memory") as raised:
        sandbox.exec(f"sudo {HOG}", check=True)
    assert raised.value.result.killed_for == "memory"
    assert (
        "128 MiB of memory" in home.cli("exec", sandbox.id, "--", "python3", "-c", HOLD, check=False).stderr
    )
    assert sandbox.exec("sleep 60", timeout=0.1).killed_for == "timeout"
    for script in ("true", "exit 137", "kill $$"):
        done = sandbox.exec(script)
        assert (done.killed_for, done.reason) == (None, None)

    service = sandbox.spawn(f"[ -e once ] && exec sleep 90; touch once; {HOG}", service=True)
    assert until(lambda: (info := service.info()).restarts and info).killed_for == "memory"
    service.kill("TERM")
    assert (done := service.wait(60)).killed_for == "signal" and "memory" not in done.reason

    tidy = sandbox.spawn("trap 'exit 0' TERM; echo; while :; do sleep 0.1; done")
    next(tidy.output())
    tidy.kill("TERM")
    assert tidy.wait(60).killed_for is None


async def test_a_timeout_a_kill_a_full_disk_and_dropped_output_are_explained(home):
    async with in_process() as model:
        sandbox = Sandbox.get((await model("create_sandbox", disk_mb=16))["id"])
    async with in_process(sandbox=sandbox.id) as model:
        said = await model("exec", command="sleep 60", timeout=0.1)
        assert "timeout of 0.1 s" in said and "start_process" in said
        await model("start_process", name="nap", command="sleep 60")
        await model("kill_process", process="nap")
        assert "A call to kill it sent signal 9" in await model("read_output", process="nap")

        await model("start_process", name="loud", command="head -c 70M /dev/zero")
        until(lambda: sandbox.process("loud").last_info.state == "exited")
        assert "is no longer kept" in await model("read_output", process="loud")

        fill = "head -c 20M /dev/zero > big"
        assert "The disk was full when it ended" in await model("exec", command=fill)
        assert "disk_mb and then restart" in await model.error("write_file", path="more", content="x" * 99999)
        assert (await model("update", disk_mb=64))["pending"] == ["disk_mb"]
        assert "pending" not in await model("restart")
        assert await model("exec", command=fill) == "exit code 0\n"
        assert "was started afresh at" in await model.error("read_output", process="nap")


async def test_a_command_that_ends_with_its_sandbox_is_explained(home):
    async with in_process() as model:
        sandbox = Sandbox.get((await model("create_sandbox", name="ending"))["id"])
        point = sandbox.checkpoint()

        async def interrupted_by(action):
            call = asyncio.create_task(model.error("exec", sandbox="ending", command="echo so far; sleep 90"))
            await asyncio.to_thread(
                until, lambda: any(each.last_info.output_end for each in sandbox.processes())
            )
            await asyncio.to_thread(action)
            said = await call
            assert "The command was ended before it finished" in said and said.endswith("so far\n")
            return said

        await model("start_process", sandbox="ending", name="nap", command="sleep 90")
        assert f"checkpoint {point.id}" in await interrupted_by(lambda: sandbox.rollback(point))
        assert "was rolled back at" in await model.error("kill_process", sandbox="ending", process="nap")

        said = await interrupted_by(lambda: home.kill_guest(sandbox))
        assert "its sandbox failed" in said and "Call restart" in said
        assert "it had failed" in (await model("restart", sandbox="ending"))["warning"]

        assert "its sandbox was stopped" in await interrupted_by(sandbox.stop)
        assert "Ask the user" in await model.error("restart", sandbox="ending")
        sandbox.start()

        assert "its ttl ran out" in await interrupted_by(lambda: sandbox.update(ttl=0.01))
        said = await model.error("exec", sandbox="ending", command="true")
        assert "was terminated (its ttl ran out)" in said and "create_sandbox" in said
