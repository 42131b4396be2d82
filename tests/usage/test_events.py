import contextlib
import json
import sqlite3
import subprocess

from support.homes import TORPOR
from support.waiting import refused

from torpor import AsyncSandbox, Sandbox
from torpor.cli.app import request


def test_the_trail_is_in_order_and_outlives_the_sandbox(sandbox):
    sandbox.exec("echo $WORD", env={"WORD": "hush-hush"})
    sandbox.sleep()
    sandbox.exec("true")
    sandbox.terminate()
    events = sandbox.events()
    kinds = ["created", "exec", "exited", "slept", "woke", "exec", "exited", "terminated"]
    assert [event.kind for event in events] == kinds and "hush-hush" not in repr(events)
    assert sandbox.events(after=events[2], limit=2) == events[3:5]
    assert sandbox.events(tail=2) == events[-2:]
    assert sandbox.events(kinds=["slept", "woke"]) == events[3:5]
    assert sandbox.events(since=events[3].at, until=events[4].at) == [events[3]]
    assert list(sandbox.events(after=events[-1], follow=True)) == [], "nothing more can come"
    with refused("sandbox_not_found"):
        list(Sandbox.project_events(sandbox="nobody"))


def test_following_the_project_goes_on_across_a_daemon_kill(new_home):
    home, first = new_home(), Sandbox.create()
    command = [*TORPOR, "events", "--follow", "--json", "--kind", "created", "--limit", "2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as follower:
        try:
            assert json.loads(follower.stdout.readline())["sandbox_id"] == first.id
            home.kill_daemon()
            second = Sandbox.create()
            assert json.loads(follower.communicate(timeout=60)[0])["sandbox_id"] == second.id
        finally:
            follower.kill()


def test_a_commands_text_cannot_act_on_the_terminal(home, sandbox):
    sandbox.exec("true '\x1b[2J\u202e'")
    shown = home.cli("events", sandbox.id).stdout
    assert "[2J" in shown and "\x1b" not in shown and "\u202e" not in shown


def test_100000_events_page_by_index_with_none_lost(new_home):
    home = new_home()
    home.start_daemon()
    with contextlib.closing(sqlite3.connect(home.path / "records.db")) as records, records:
        records.executemany(
            "INSERT INTO events VALUES (?, ?, 's1', 1, 'exec', 'local', '{}')",
            ((number, "default" if number <= 100_000 else "other") for number in range(1, 100_011)),
        )
        query = "SELECT * FROM events WHERE project_id = 'default' AND id > 5 ORDER BY id DESC LIMIT 9"
        plan = str(records.execute(f"EXPLAIN QUERY PLAN {query}").fetchall())
    assert "SEARCH" in plan and "TEMP B-TREE" not in plan
    assert [event.id for event in Sandbox.project_events()] == list(range(1, 100_001))
    page = request("GET", "/events", params={"last": True, "before": 50_000, "limit": 3})
    assert [event["id"] for event in page] == [49_997, 49_998, 49_999]
    with refused("invalid_argument"):
        request("GET", "/events", params={"limit": 1001})


async def test_the_asynchronous_form(sandbox):
    same = await AsyncSandbox.get(sandbox.id)
    assert await same.events() == sandbox.events()
    assert [event async for event in AsyncSandbox.project_events(sandbox=sandbox.id)] == sandbox.events()
