"""A fleet's database is swapped for an older one, and for an empty one."""

import os
import subprocess

import pytest
from support.fleets import Fleet
from support.homes import TORPOR
from support.storing import counting
from support.waiting import refused, until

from torpor import Sandbox

pytestmark = pytest.mark.slow


def test_a_host_deletes_nothing_on_the_word_of_an_older_or_empty_database(services, shared_home):
    database = services[0]

    def swap(kept_as, replacement):
        database.query("ALTER DATABASE lost ALLOW_CONNECTIONS false")
        database.query("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = 'lost'")
        database.query(f"ALTER DATABASE lost RENAME TO {kept_as}")
        database.query(f"ALTER DATABASE {replacement} RENAME TO lost")

    with Fleet(*services, like=shared_home, name="lost", first_address=60) as fleet:
        fleet.repair("a")
        host = fleet["a"]
        host.stop()
        database.query("CREATE DATABASE lost_older TEMPLATE lost")
        database.query("CREATE DATABASE lost_empty")
        fleet.repair("a")
        (paused, goes_on), (running, runs_on) = counting(name="paused", labels={"a": "b"}), counting()
        kept = paused.checkpoint("keep").id, paused.pause(tier="disk").checkpoint_id

        def held():
            return host.home.keepers(), [(host.home.path / "checkpoints" / each).exists() for each in kept]

        before = held()
        swap("lost_right", "lost_older")
        until(lambda: "torpor repair" in host.log())
        with refused("records_outdated"):
            running.terminate()
        host.stop(9)
        for replacement, code in ((None, "records_outdated"), ("lost_empty", "records_missing")):
            if replacement:
                swap("lost_older", replacement)
            host.launch()
            assert host.daemon.wait(60) == 1 and code in host.log().splitlines()[-1]
        assert database.query("SELECT count(*) FROM pg_tables WHERE schemaname = 'public'", "lost") == [(0,)]
        assert held() == before

        env = os.environ | fleet.settings | host.home.env | {"TORPOR_HOST_NAME": "a"}
        subprocess.run([*TORPOR, "repair"], env=env, check=True, timeout=60)
        fleet.key = host.start().call("POST", "/keys", {"role": "admin"})["key"]
        fleet.use("a")
        again = Sandbox.get("paused")
        assert (again.id, again.resume().labels) == (paused.id, {"a": "b"})
        assert "keep" in [each.name for each in again.checkpoints()]
        goes_on(again)
        runs_on(*set(Sandbox.list(state="running")) - {again})
