"""Evals on real sandboxes. `test_inspect.py` runs this file where Inspect is installed."""

import asyncio
import os
import re
import signal
import traceback
from pathlib import Path

import anyio
import httpx
import inspect_ai
import pytest
from inspect_ai import Task
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.solver import solver
from inspect_ai.tool import text_editor
from inspect_ai.util import ComposeConfig, SandboxUnavailableError, override_sandbox_output_limit, sandbox
from inspect_ai.util._sandbox import self_check
from support.frameworks import leaving_nothing, write

from torpor import AsyncGroup, Group
from torpor.integrations import inspect as backend
from torpor.integrations.inspect import TorporSandboxEnvironment


@pytest.fixture(autouse=True)
def leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with leaving_nothing():
        yield


def evaluate(step, config=None, samples=None, **options):
    """Run `step(state)` for each sample, and return the log."""

    @solver
    def steps():
        async def solve(state, generate):
            await step(state)
            return state

        return solve

    task = Task(dataset=samples or [Sample("go")], solver=steps(), sandbox=("torpor", config))
    return next(iter(inspect_ai.eval(task, model="mockllm/model", **options)), None)


def succeeds(*arguments, **options):
    log = evaluate(*arguments, **options)
    assert log.status == "success", log.error and log.error.traceback
    return log


def native(name=None):
    return sandbox(name).as_type(TorporSandboxEnvironment)


async def says(script, name=None, **options):
    result = await sandbox(name).exec(["sh", "-c", script], **options)
    assert result.success, result
    return result.stdout.strip()


def test_every_case_of_the_self_check(tmp_path):
    write(tmp_path, {"Dockerfile": "FROM base"})
    waiting = [name for name in self_check.__all__ if "timeout" in name]  # they mostly sleep
    passed = []

    async def check(names):
        for name in names:
            try:
                await getattr(self_check, name)(native())
                passed.append(name)
            except Exception:
                traceback.print_exc()

    async def step(state):
        others = [name for name in self_check.__all__ if name not in waiting]
        await asyncio.gather(check(others), *(check([name]) for name in waiting))

    succeeds(step, "Dockerfile")
    assert set(passed) == set(self_check.__all__) and len(passed) >= 50


def test_the_example_with_the_mock_model(tmp_path):
    page = (Path(__file__).parents[2] / "docs/inspect.md").read_text()
    write(tmp_path, dict(re.findall(r"```\w+\n# (\S+)\n(.*?)```", page, re.S)))

    def answer(messages, *_):
        if messages[-1].role == "tool":
            output = ModelOutput.from_content("mockllm", messages[-1].text)
        else:
            output = ModelOutput.for_tool_call("mockllm", "bash", {"command": "curl -s wiki:8000/capital"})
        output.usage = ModelUsage()  # or the mock would download a tokenizer to count
        return output

    (log,) = inspect_ai.eval("task.py", model=get_model("mockllm/model", custom_outputs=answer))
    assert log.status == "success", log.error.traceback
    assert log.results.scores[0].metrics["accuracy"].value == 1


def test_samples_are_forks_of_one_set_up_for_each_value_of_their_metadata(tmp_path, monkeypatch):
    compose = """
    services:
      store:
        image: base
        command: sh -c "mktemp -u > seed; exec python3 -m http.server 8000"
        healthcheck: {test: curl -fs localhost:8000/seed}
        environment: {KIND: "${SAMPLE_METADATA_THE_KIND}"}
        ports: ["8000"]
        mem_limit: 512m
        cpus: 0.5
        x-default: true
    """
    (tmp_path / "compose.yaml").write_text(compose, encoding="utf-8-sig", newline="\r\n")
    seeds, prepared = {}, []

    async def step(state):
        assert await says("ls") == "own\nseed"  # and nothing of an earlier sample
        assert await says("echo $KIND; touch used") == state.metadata["the kind"]
        info = await native().sandbox.info()
        assert (info.cpus, info.memory_mb, info.labels["inspect.sample"]) == (0.5, 512, str(state.sample_id))
        (port,) = (await sandbox().connection()).ports
        async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port.mappings[0].host_port}") as web:
            assert (await web.get("/own")).text == f"{state.input}\n"
            seeds[state.input] = (await web.get("/seed")).text
        prepared.append(len(await AsyncGroup.list({"inspect.role": "prepared"})))

    monkeypatch.setattr(backend, "MAX_PREPARED", 1)
    samples = [
        Sample(name, metadata={"the kind": name[0], "unused": name}, setup=f"echo {name} > own")
        for name in ("a1", "a2", "a3", "b1")
    ]
    succeeds(step, "compose.yaml", samples, max_samples=2)
    assert seeds["a1"] == seeds["a2"] == seeds["a3"] != seeds["b1"]
    succeeds(step, "compose.yaml", samples[2:], max_samples=1)
    assert prepared[-2:] == [1, 1]


def test_commands_and_files_without_a_configuration():
    async def step(state):
        assert (await native().sandbox.info()).egress == []
        assert "may not use sudo" in (await sandbox().exec(["sudo", "true"])).stderr
        assert await says("pwd; id -u", user="root") == "/home/user\n0"
        for command, cwd, code in ((["absent"], None, 127), (["true"], "absent", 126)):
            result = await sandbox().exec(command, cwd=cwd)
            assert result.returncode == code and "absent" in result.stderr
        assert await says("echo unread", input=bytes(5 << 20)) == "unread"
        assert len(await says("cat", input="x" * (3 << 20))) == 3 << 20
        with override_sandbox_output_limit(7):
            assert await says("seq 100000") == "100000"
        words = ["it's $HOME `id` \\\n é" * 5000] * 4  # more than one call of the API takes
        assert (await sandbox().exec(["printf", "%s", *words])).stdout == "".join(words)
        assert ".torpor-" not in await says("ls -a /tmp; mkfifo pipe")
        with pytest.raises(OSError, match="Invalid argument"):
            await sandbox().read_file("pipe")
        await sandbox().write_file("~/-a $b", "\ufeffone\r\n")
        assert await sandbox().read_file("/home/user/~/-a $b") == "\ufeffone\r\n"
        with pytest.raises(TimeoutError) as caught:
            await sandbox().exec(["sh", "-c", "echo begun; sleep 600"], timeout=1)
        assert caught.value.reason == "command"

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(says, "echo $$ > pid; exec sleep 600")
            await says("until [ -s pid ]; do sleep 0.05; done", timeout=60)
            tasks.cancel_scope.cancel()
        await says("while kill -0 $(cat pid); do sleep 0.05; done", timeout=60)

        assert "one" in await text_editor()("view", "/home/user/~/-a $b")  # a program that Inspect injects
        await native().sandbox.stop()
        with pytest.raises(SandboxUnavailableError):
            await sandbox().exec(["true"])

    succeeds(step)


@pytest.mark.parametrize(
    ("services", "said"),
    [
        ({"default": {"image": "base", "privileged": True}}, "`privileged`"),
        ({"default": {"image": "base", "volumes": ["./shared:/data"]}}, "shared /data"),
        ({"other": {"image": "base"}}, "x-default"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(services, said):
    log = evaluate(lambda state: says("true"), ComposeConfig(services=services))
    assert log.status == "error" and said in log.error.message


def test_a_failed_set_up_leaves_nothing():
    log = evaluate(lambda state: says("true"), samples=[Sample("go", setup="echo broken >&2; exit 1")])
    assert log.status == "error" and "broken" in log.error.message


@pytest.mark.parametrize("during", ["from_compose", "fork", "sample"])
def test_an_interrupt_leaves_nothing(monkeypatch, during):
    interrupts = []

    def interrupt():
        interrupts.append(during)
        os.kill(os.getpid(), signal.SIGINT)

    async def step(state):
        interrupt()
        await says("sleep 600")

    if during != "sample":
        real = getattr(AsyncGroup, during)

        def interrupted(*arguments, **options):
            asyncio.get_running_loop().call_later(0.03, interrupt)
            return real(*arguments, **options)

        monkeypatch.setattr(AsyncGroup, during, interrupted)
        step = lambda state: says("sleep 600")  # noqa: E731
    log = evaluate(step)
    assert interrupts == [during] and (log is None or log.status == "cancelled")


def test_samples_can_be_kept_and_removed_later(capsys):
    succeeds(lambda state: says("echo kept > note"), sandbox_cleanup=False)
    (group,) = Group.list(backend.LABELS)
    assert group.id in capsys.readouterr().out and group["default"].files.read_text("note") == "kept\n"
    with Group.create() as other:
        with pytest.raises(Exception, match="Inspect has no group"):
            asyncio.run(TorporSandboxEnvironment.cli_cleanup(other.id))
        asyncio.run(TorporSandboxEnvironment.cli_cleanup(None))
        assert other.info().state == "running"
