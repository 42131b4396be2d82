"""What test_openai_agents.py runs in the frameworks' environment."""

import asyncio
import io
import json
from pathlib import Path

import httpx
import pytest
from agents import Agent, RunConfig, Runner, RunState
from agents.sandbox import (
    ExecTimeoutError,
    LocalSnapshotSpec,
    Manifest,
    SandboxAgent,
    SandboxPathGrant,
    SandboxRunConfig,
    WorkspaceArchiveReadError,
    WorkspaceArchiveWriteError,
    WorkspaceReadNotFoundError,
    errors,
)
from agents.sandbox.capabilities import Filesystem, Shell
from agents.sandbox.entries import File, LocalDir, LocalFile
from agents.sandbox.manifest import Environment
from agents.testing import ScriptedModel, assistant_message, function_call
from openai.types.responses import ResponseCustomToolCall

from torpor import (
    AsyncApproval,
    AsyncSandbox,
    ConflictError,
    InvalidError,
    NotFoundError,
    WaitTimeoutError,
)
from torpor.integrations.openai_agents import TorporSandboxClient

DONE = [assistant_message("done")]


def command(text, call_id="call"):
    return function_call("exec_command", {"cmd": text, "yield_time_ms": 30000}, call_id=call_id)


def patch(path, line, call_id):
    text = f"*** Begin Patch\n*** Add File: {path}\n+{line}\n*** End Patch\n"
    return ResponseCustomToolCall(type="custom_tool_call", name="apply_patch", input=text, call_id=call_id)


def careful_agent(*calls):
    """An agent that makes the calls in one turn, each of which needs approval."""
    capabilities = [
        Shell(configure_tools=lambda tools: setattr(tools.exec_command, "needs_approval", True)),
        Filesystem(configure_tools=lambda tools: setattr(tools.apply_patch, "needs_approval", True)),
    ]
    return SandboxAgent(name="careful", model=ScriptedModel([list(calls), DONE]), capabilities=capabilities)


def told(agent):
    """What the model got for each call."""
    return {each["call_id"]: each["output"] for each in agent.model.last_call.input if "output" in each}


async def go(agent, run="go", **sandbox):
    config = RunConfig(sandbox=SandboxRunConfig(**sandbox))
    return (await Runner.run(agent, run, run_config=config)).to_state()


async def reloaded(agent, run):
    return await RunState.from_string(agent, run.to_string())


async def names(sandbox):
    return [each.name for each in await sandbox.files.list("/workspace")]


async def output(session, text, **options):
    return (await session.exec(text, **options)).stdout.decode()


async def test_each_call_has_its_own_decision_and_none_is_asked_twice():
    calls = command("touch yes", "1"), command("touch no", "2"), patch("patched", "é", "3")
    agent, client = careful_agent(*calls, patch("huge", "x" * 70_000, "4")), TorporSandboxClient()
    run = await go(agent, client=client)
    asked, raced = await asyncio.gather(client.ask(run), client.ask(await reloaded(agent, run)))
    assert asked == raced and [each.action["call_id"] for each in asked] == ["1", "2", "3"]
    assert asked[2].action["input"] == calls[2].input
    await asked[0].approve()
    with pytest.raises(WaitTimeoutError):
        await client.wait(run, timeout=0.1)

    run = await go(agent, await reloaded(agent, run), client=client)  # too early, so it stops again
    sandbox = (await client.sandboxes(run))["careful"]
    assert sandbox.last_info.expires_at is None and await names(sandbox) == []
    await asked[1].deny("not on a Friday")
    await asked[2].approve()
    run = await reloaded(agent, run)
    assert set(await client.wait(run)) == set(asked)
    assert (await sandbox.info()).expires_at is not None
    await go(agent, run, client=client)
    assert await names(sandbox) == ["patched", "yes"]
    assert "denied. not on a Friday" in told(agent)["2"] and "64 KiB" in told(agent)["4"]
    assert await AsyncApproval.list(None, sandbox) == asked


async def test_a_yes_is_given_out_once(monkeypatch):
    agent, client = careful_agent(command("true")), TorporSandboxClient(labels={"mine": "kept"})
    run = await go(agent, client=client)
    [approval] = await client.ask(run)
    copies = [await reloaded(agent, run) for _ in range(2)]
    await approval.approve()
    both = asyncio.Barrier(2)  # each has found the approval before either takes it
    monkeypatch.setattr(AsyncApproval, "wait", lambda *_: asyncio.wait_for(both.wait(), 60))
    outcomes = await asyncio.gather(*map(client.wait, copies), return_exceptions=True)
    assert {type(each) for each in outcomes} == {ConflictError, list}
    [again] = await client.ask(run)
    assert (
        again.status == "pending" and f"may already have run, under approval {approval.id}" in again.question
    )
    assert await client.ask(run) == [again]
    assert (await client.sandboxes(run))["careful"].last_info.labels["mine"] == "kept"


async def test_expiry_in_a_session_of_the_callers_own():
    agent, client = careful_agent(command("touch late")), TorporSandboxClient(expires_in=0.5, keep_for=0)
    async with await client.create() as session:
        run = await go(agent, session=session)
        with pytest.raises(InvalidError, match="session"):
            await client.ask(run)
        [approval] = await client.wait(run, session=session, timeout=60)
        assert await client.ask(run, session=session) == [approval]
        await go(agent, run, session=session)
        assert "expired" in told(agent)["call"] and await output(session, "ls") == ""
    assert (await AsyncSandbox.get(approval.sandbox_id)).last_info.state == "terminated"


async def test_an_agent_that_is_a_tool():
    inner, client = careful_agent(command("touch nested")), TorporSandboxClient()
    tool = inner.as_tool("delegate", "", run_config=RunConfig(sandbox=SandboxRunConfig(client=client)))
    model = ScriptedModel([[function_call("delegate", {"input": "go"}, call_id="outer")], DONE])
    outer = Agent(name="outer", tools=[tool], model=model)
    run = await reloaded(outer, (await Runner.run(outer, "go")).to_state())
    sandbox = (await client.sandboxes(run))["careful"]
    await (await client.ask(run))[0].approve()
    await client.wait(run)
    assert (await Runner.run(outer, run)).final_output == "done"
    assert await names(sandbox) == ["nested"]


async def test_only_its_own_approval_counts_and_only_while_the_sandbox_lives():
    agent, client = careful_agent(command("touch ran")), TorporSandboxClient()
    run = await go(agent, client=client)
    sandbox = (await client.sandboxes(run))["careful"]
    [approval] = await client.ask(run)
    await sandbox.exec(
        ["torpor", "ask", "Hello?", "--no-wait", "--key", "k", "--action", json.dumps(approval.action)]
    )
    assert [each.action for each in await AsyncApproval.list(sandbox=sandbox)] == [approval.action] * 2
    assert await client.ask(run) == [approval]
    await approval.approve()
    await sandbox.terminate()
    await client.wait(run)
    run = await go(agent, run, client=client)
    assert "terminated" in told(agent)["call"]
    assert await names((await client.sandboxes(run))["careful"]) == []


async def test_a_resume_never_puts_older_files_back(tmp_path):
    (shared := tmp_path / "shared").mkdir()
    (shared / "host").write_text("old")
    client = TorporSandboxClient(mounts={"/workspace/shared": f"{shared}:rw"})
    manifest = Manifest(entries={"notes": File(content=b"first")})
    session = await client.create(manifest=manifest, snapshot=LocalSnapshotSpec(base_path=tmp_path))
    async with session:
        await session.exec("head -c 70M /dev/zero > big; ln -s /usr/bin/python3 python")
        sleeper = await session.pty_exec_start("sleep 1000", yield_time_s=0)

    async def resume():
        return await client.resume(
            client.deserialize_session_state(client.serialize_session_state(session.state))
        )

    sandbox = await AsyncSandbox.get(session.state.sandbox_id)
    await sandbox.files.write("/workspace/notes", "second")
    await sandbox.stop()
    await (session := await resume()).start()
    assert await output(session, "cat notes") == "second" and (await sandbox.info()).expires_at is None
    with pytest.raises(errors.PtySessionNotFoundError):
        await session.pty_write_stdin(session_id=sleeper.process_id, chars="")

    await sandbox.terminate()
    (shared / "host").write_text("new")
    await (session := await resume()).start()
    script = "cat notes shared/host; stat -c ' %s %U' big; readlink python"
    assert await output(session, script) == f"firstnew {70 << 20} user\n/usr/bin/python3\n"


async def test_a_workspace_that_is_a_mount_is_left_alone(tmp_path):
    (shared := tmp_path / "shared").mkdir()
    client = TorporSandboxClient(mounts={"/workspace": f"{shared}:rw"}, keep_for=0)
    async with await client.create(snapshot=LocalSnapshotSpec(base_path=tmp_path)) as session:
        await session.exec("touch old")
    (shared / "old").rename(shared / "new")
    async with await client.resume(session.state) as session:
        assert await output(session, "ls") == "new\n"


async def test_a_failed_start_leaves_nothing_and_a_lost_workspace_is_an_error():
    client = TorporSandboxClient()
    session = await client.create(manifest=Manifest(entries={"a": LocalFile(src=Path("missing"))}))
    with pytest.raises(errors.SandboxError):
        await session.start()
    await client.delete(session)
    assert (await AsyncSandbox.get(session.state.sandbox_id)).last_info.state == "terminated"
    with pytest.raises(NotFoundError, match="no snapshot"):
        await client.resume(session.state)


async def test_files_users_and_ports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tools").mkdir()
    Path("tools/greet").write_text("#!/bin/sh\necho $GREETING $(whoami) $PWD")
    Path("tools/greet").chmod(0o755)
    manifest = Manifest(
        entries={"tools": LocalDir(src=Path("tools"))},
        environment=Environment(value={"GREETING": "hello"}),
        users=[{"name": "guest"}, {"name": "user"}],
    )
    async with await TorporSandboxClient(exposed_ports=(8000,), keep_for=0).create(
        manifest=manifest
    ) as session:
        assert await output(session, "tools/greet") == "hello user /workspace\n"
        assert await output(session, "sh tools/greet", user="guest") == "hello guest /workspace\n"
        await session.write(Path("a b/c"), io.BytesIO(b"\xff"))
        await session.exec("chmod 600 'a b/c'; ln -s /etc/passwd outside")
        assert (await session.read(Path("a b/c"))).read() == b"\xff"
        for attempt, error in (
            (lambda: session.read(Path("missing")), WorkspaceReadNotFoundError),
            (lambda: session.read(Path("outside")), errors.InvalidManifestPathError),
            (lambda: session.read(Path("a b")), WorkspaceArchiveReadError),
            (lambda: session.read(Path("a b/c"), user="guest"), WorkspaceArchiveReadError),
            (lambda: session.write(Path("a b/c"), io.BytesIO(), user="guest"), WorkspaceArchiveWriteError),
            (lambda: session.exec("sleep 100", timeout=0.1), ExecTimeoutError),
        ):
            with pytest.raises(error):
                await attempt()

        await session.pty_exec_start("python3 -m http.server 8000", yield_time_s=0)
        await session.exec("until curl -s localhost:8000; do sleep 0.1; done", timeout=60)
        url = (await session.resolve_exposed_port(8000)).url_for("http")
        assert "tools/" in httpx.get(url, trust_env=False, timeout=60).text
        assert httpx.get(url.partition("?")[0], trust_env=False, timeout=60).status_code == 401


async def test_commands_that_go_on():
    async with await TorporSandboxClient(keep_for=0).create() as session:
        script = r"stty -echo; printf 'a\303'; touch begun; read -r _; printf '\251'; exit 3"
        first = await session.pty_exec_start(script, tty=True, yield_time_s=0)
        await session.exec("until [ -e begun ]; do sleep 0.1; done", timeout=60)
        second = await session.pty_write_stdin(session_id=first.process_id, chars=" ")
        last = await session.pty_write_stdin(session_id=first.process_id, chars="\n", yield_time_s=30)
        assert (first.output + second.output + last.output).decode() == "aé"
        assert (last.exit_code, last.process_id, session.state.commands) == (3, None, {})

        loud = await session.pty_exec_start("head -c 3M /dev/zero; echo end", yield_time_s=30)
        assert loud.output.startswith(b"[2097156 bytes") and loud.output.endswith(b"end\n")
        for text, shell, code in (
            ("true", ["fish", "-c"], 127),
            ("x" * 1_100_000, True, 126),
            ("\0", True, 126),
        ):
            assert (await session.pty_exec_start(text, shell=shell)).exit_code == code
            assert (await session.exec(text, shell=shell)).exit_code == code

        piped = await session.pty_exec_start("sleep 1000", yield_time_s=0)
        with pytest.raises(RuntimeError, match="stdin is not available"):
            await session.pty_write_stdin(session_id=piped.process_id, chars="a")
        process_id, _ = session.state.commands[piped.process_id]
        await session.pty_terminate_all()
        process = await (await AsyncSandbox.get(session.state.sandbox_id)).process(process_id)
        assert (await process.wait(60)).exit_code == 137


async def test_what_it_would_not_honour_is_refused(tmp_path):
    with pytest.raises(InvalidError, match="keep_for"):
        TorporSandboxClient(ttl="1h")
    with pytest.raises(InvalidError, match="options"):
        await TorporSandboxClient().create(options={"egress": []})
    grant = SandboxPathGrant(path="/data", host_path=str(tmp_path))
    with pytest.raises(InvalidError, match="mounts"):
        await TorporSandboxClient().create(manifest=Manifest(extra_path_grants=(grant,)))
