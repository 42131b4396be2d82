"""A call ends only what it made."""

import asyncio
import io

import pytest
from support.threads import Threads

from torpor import AsyncSandbox, Sandbox, TorporError

SERVE = "python3 -m http.server 3000"


def state(sandbox):
    return sandbox.info().state


def test_with_leaves_a_sandbox_that_was_found(home):
    sandbox = Sandbox.create(name="dev", labels={"kept": "yes"})
    sandbox.files.write("work", "hours")
    checkpoint = sandbox.checkpoint()
    for find in (
        lambda: Sandbox.get("dev"),
        lambda: Sandbox.create(name="dev", if_exists="get"),
        lambda: Sandbox.list(labels={"kept": "yes"})[0],
        lambda: sandbox.fork()[0].promote(),
    ):
        with find() as found:
            assert found == sandbox and not found.created
        with pytest.raises(ZeroDivisionError), find():
            raise ZeroDivisionError

    async def use():
        for found in (
            await AsyncSandbox.get("dev"),
            await AsyncSandbox.create(name="dev", if_exists="get"),
            *await AsyncSandbox.list(labels={"kept": "yes"}),
        ):
            async with found:
                pass

    asyncio.run(use())
    assert sandbox.exec("cat work").stdout == "hours"
    assert checkpoint.id in [each.id for each in sandbox.checkpoints()]


def test_with_terminates_a_sandbox_that_was_made(sandbox):
    sandbox.export(file := io.BytesIO())
    file.seek(0)
    for made in (Sandbox.create(name="new", if_exists="get"), sandbox.fork()[0], Sandbox.import_(file)):
        with made:
            assert made.created
        assert state(made) == "terminated"

    async def use():
        async with await AsyncSandbox.create(name="new", if_exists="get") as made:
            pass
        return (await made.info()).state

    assert asyncio.run(use()) == "terminated"


def test_one_of_the_callers_that_race_has_made_it_and_a_repeat_says_the_same(new_home):
    home = new_home()

    def create(key):
        return Sandbox.create(name="one", if_exists="get", idempotency_key=key)

    with Threads(4) as pool:
        first = list(pool.map(create, "abcd"))
    assert len(set(first)) == 1 and sum(each.created for each in first) == 1
    home.kill_daemon()
    assert [create(key).created for key in "abcd"] == [each.created for each in first]


def test_a_failed_service_leaves_the_sandbox_that_it_found_as_it_was(home):
    sandbox = Sandbox.create(name="dev")
    private = sandbox.listener(3000)
    options = {"name": "dev", "if_exists": "get", "idempotency_key": "deploy"}
    for command, ports in (("pythn3 -m http.server 3000", [3000, 3001]), (SERVE, [3000, 3001])):
        with pytest.raises(TorporError) as caught:
            Sandbox.create_service(command, ports, public=True, ready_timeout=1.5, **options)
        assert caught.value.code == "service_not_ready"
        assert {each.last_info.state for each in sandbox.processes()} == {"exited"}
        assert [(each.id, each.public) for each in sandbox.listeners()] == [(private.id, False)]

    with Sandbox.create_service(SERVE, [3000], **options):
        service = sandbox.process("service")
    with pytest.raises(TorporError):
        Sandbox.create_service(SERVE, [3001], ready_timeout=0.1, **options)
    assert service.info().state == "running"


def test_a_repeat_of_a_service_that_once_started_does_not_terminate_it(home):
    sandbox = Sandbox.create_service(f"test -e broken || {SERVE}", [3000], idempotency_key="broken-service")
    sandbox.files.write("broken", "")
    sandbox.process("service").kill()
    with pytest.raises(TorporError) as caught:
        Sandbox.create_service(
            f"test -e broken || {SERVE}", [3000], idempotency_key="broken-service", ready_timeout=0.5
        )
    assert (caught.value.code, state(sandbox)) == ("service_not_ready", "running")


def test_callers_that_race_share_one_service(home):
    with Threads(4) as pool:
        calls = [
            pool.submit(Sandbox.create_service, SERVE, [3000], name="web", if_exists="get") for _ in "abcd"
        ]
    (sandbox,) = {call.result() for call in calls}
    assert [each.last_info.state for each in sandbox.processes()] == ["running"]
    assert len(sandbox.listeners()) == 1
