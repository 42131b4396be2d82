import asyncio
import gc
import inspect
import subprocess
import sys
from unittest import mock

import pytest
from support.waiting import refused

import torpor
from torpor import AsyncSandbox, Sandbox


def test_both_forms_have_the_same_calls():
    names = [name for name in dir(Sandbox) if not name.startswith("_")]
    assert names == [name for name in dir(AsyncSandbox) if not name.startswith("_")]
    for name in ("create", "exec", "pause", "fork"):
        blocking, awaited = getattr(Sandbox, name), getattr(AsyncSandbox, name)
        assert inspect.signature(blocking) == inspect.signature(awaited)
        assert "idempotency_key" in inspect.signature(blocking).parameters
        assert (inspect.iscoroutinefunction(blocking), inspect.iscoroutinefunction(awaited)) == (False, True)


def test_importing_loads_nothing_of_the_server():
    program = "import sys; from torpor import *; print(*sys.modules)"
    loaded = {
        name.split(".")[0]
        for name in subprocess.check_output([sys.executable, "-c", program], text=True).split()
    }
    assert not loaded & {
        "fastapi",
        "starlette",
        "uvicorn",
        "uvloop",
        "sqlalchemy",
        "alembic",
        "pydantic",
        "obstore",
    }


async def test_the_asynchronous_form(home):
    async with await AsyncSandbox.create(name="async") as sandbox:
        waiting = await sandbox.spawn("read -r word; echo $word")
        checkpoint = await sandbox.checkpoint()
        await sandbox.pause(tier="disk")
        await (await AsyncSandbox.get("async")).resume()
        forks = await sandbox.fork(2)
        said = await asyncio.gather(*(each.exec("torpor id") for each in forks))
        assert [each.stdout.strip() for each in said] == [each.id for each in forks]
        await waiting.write("hello\n")
        assert [chunk.data async for chunk in waiting.output()] == [b"hello\n"]
        assert await AsyncSandbox.list() == [sandbox, *forks]
        await checkpoint.delete()
        with refused("checkpoint_not_found"):
            await sandbox.rollback(checkpoint)
        assert Sandbox.get(sandbox.id).exec("echo blocking").stdout == "blocking\n"
    events = await sandbox.events()
    assert [event async for event in sandbox.events(follow=True)] == events
    assert (events[0].kind, events[-1].kind) == ("created", "terminated")
    assert await sandbox.events(after=events[-2].id) == events[-1:]


def test_each_event_loop_gets_its_own_connections(home):
    assert [asyncio.run(AsyncSandbox.list()) for _ in range(3)] == [[]] * 3


def test_a_block_terminates_its_sandbox_even_on_an_error(home):
    with pytest.raises(torpor.TorporError) as caught, Sandbox.create() as sandbox:
        sandbox.exec("echo why >&2; exit 3", check=True)
    assert (caught.value.code, caught.value.result.exit_code) == ("command_failed", 3)
    assert "why" in str(caught.value)
    assert sandbox.info().state == "terminated"


def test_a_handle_keeps_its_fields_when_its_twin_is_collected():
    """A retried call leaves the twin in a reference cycle, by way of the error's traceback."""
    twin = torpor.AsyncImage.base()
    # Only some releases of Python lose the fields, so check the cause too: fields stored inside the object.
    held = gc.get_referents(twin)
    assert any(each is vars(twin) for each in held)
    handle, cycle = twin._as(torpor.Image), [twin]
    cycle.append(cycle)
    del twin, cycle
    gc.collect()
    assert repr(handle) == "<Image from image, 0 steps>"


def test_a_call_can_be_wrapped_on_a_handle():
    recipe = torpor.Image.base()
    with mock.patch.object(recipe, "apt", wraps=recipe.apt) as spy:
        assert repr(recipe.apt("git")) == "<Image from image, 1 steps>"
    spy.assert_called_once_with("git")
