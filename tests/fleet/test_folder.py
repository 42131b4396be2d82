"""A second fleet, whose archive is a shared folder, and which has a webhook."""

import json
import time

import httpx
import pytest
from support.counter import add, start_counter
from support.counting import CountingServer
from support.fleets import ADDRESS, Fleet
from support.waiting import until

from torpor import Approval

pytestmark = pytest.mark.slow

GC_DELAY = 4


@pytest.fixture(scope="module")
def fleet(services, shared_home, tmp_path_factory):
    with Fleet(*services, shared_home, "folder", 20) as fleet, CountingServer(ADDRESS) as fleet.receiver:
        fleet.folder = tmp_path_factory.mktemp("archive")
        fleet.settings = {name: value for name, value in fleet.settings.items() if "AWS" not in name} | {
            "TORPOR_ARCHIVE_URL": str(fleet.folder),
            "TORPOR_GC_DELAY": str(GC_DELAY),
            "TORPOR_WEBHOOK_URL": fleet.receiver.url,
            "TORPOR_WEBHOOK_SECRET": "shared",
        }
        fleet["a"].launch()
        fleet["b"].launch(TORPOR_PUBLIC_URL="http://b.test:8420")
        until(lambda: fleet["a"].is_up() and fleet["b"].is_up(), 120, 0.2)
        fleet.key = fleet["a"].call("POST", "/keys", {"role": "admin"})["key"]
        yield fleet
        fleet.print_logs()


def test_a_browser_may_use_the_name_of_the_host_that_it_came_to(fleet):
    url = f"{fleet['b'].url}/v1/sandboxes/{fleet.create_on('a').id}"
    for name, status in (("b.test:8420", 200), ("stranger.test:8420", 403)):
        headers = {"host": name, "origin": f"http://{name}", "x-api-key": fleet.key}
        assert httpx.get(url, headers=headers).status_code == status


@pytest.mark.long
def test_gc_leaves_each_checkpoint_for_the_whole_delay(fleet):
    sandbox, deleted_at = fleet.create_on("a"), {}
    for point in (sandbox.checkpoint("first"), sandbox.checkpoint("second"), sandbox.checkpoint())[:2]:
        (manifest,) = fleet.folder.glob(f"projects/*/manifests/{point.id}")
        deleted_at[manifest] = time.time()
        point.delete()
        time.sleep(GC_DELAY / 2)
    for manifest, moment in deleted_at.items():
        until(lambda: not manifest.exists(), 120)  # noqa: B023
        assert time.time() >= moment + GC_DELAY


def test_each_webhook_is_sent_once_and_a_sandbox_outlives_its_host(fleet):
    def told():
        return sorted(
            (each["data"]["question"], each["type"]) for each in map(json.loads, fleet.receiver.seen)
        )

    _, who = start_counter(sandbox := fleet.create_on("a"))
    asked = sandbox.ask("Lost?")
    fleet.create_on("b").ask("Late?", expires_in=1)
    until(lambda: len(told()) >= 3 and not fleet.database.query("SELECT 1 FROM outbox", fleet.name))
    fleet["a"].lose()
    sandbox = fleet.through("b", sandbox)
    Approval.get(asked.id).approve()
    assert add(sandbox, 1) == (1, who) and sandbox.info().host == "b"
    until(lambda: not fleet.database.query("SELECT 1 FROM outbox", fleet.name))
    assert told() == [
        ("Late?", "approval.expired"),
        ("Late?", "approval.requested"),
        ("Lost?", "approval.approved"),
        ("Lost?", "approval.requested"),
    ]
    assert fleet["b"].call("POST", "/verify", {})["ok"]
