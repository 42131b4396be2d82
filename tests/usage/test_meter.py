import asyncio
import contextlib
import csv
import datetime
import io
import os
import sqlite3
import time

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from pytest import approx
from support.in_process import fake_host
from support.waiting import refused, until

from torpor import Sandbox, TorporError, wire
from torpor.core.clock import Clock
from torpor.core.lifecycle import creating, ending, resting
from torpor.features.usage import reports


def test_active_and_resting_time_and_all_three_prices(new_home):
    new_home(TORPOR_PRICE_VCPU_HOUR="3600", TORPOR_PRICE_GIB_HOUR="36", TORPOR_PRICE_STORED_GB_HOUR="360")
    sandbox = Sandbox.create(cpus=2, memory_mb=512)
    sandbox.exec("python3 -c 'import time\nwhile time.process_time() < 0.5: pass'")
    sandbox.pause()
    paused, began = sandbox.usage(), time.time()
    time.sleep(1)
    later = sandbox.usage()
    assert later.active_seconds == paused.active_seconds > 0.4 and later.cpu_seconds > 0.1
    assert later.frozen_seconds > 0, "the time spent saving"
    assert later.resting_seconds - paused.resting_seconds >= 1
    assert later.stored_bytes == approx(sandbox.checkpoints()[-1].added_bytes, rel=0.01)
    assert later.cost == approx(later.active_seconds * 2.005 + later.stored_gb_hours * 360)
    assert later.saved == approx(later.resting_seconds * 2.005)
    second = sandbox.usage(began, began + 1)
    assert (second.active_seconds, second.resting_seconds) == (0, approx(1, abs=1e-4))
    assert second.storage_cost == approx(later.stored_bytes / 1e9 / 10, rel=1e-4)
    sandbox.terminate()
    assert sandbox.usage().stored_bytes == 0 and sandbox.usage() == sandbox.usage()
    assert sandbox.usage(began, began + 1) == second, "the past stays as it was"
    running, rested = sandbox.timeline()
    assert (running.state, rested.state) == ("running", "paused")
    assert running.ended_at == approx(rested.started_at, abs=0.01)
    assert running.active_seconds == approx(later.active_seconds)
    with refused("invalid_period"):
        sandbox.usage(2, 1)


def test_a_daemon_kill_loses_no_time_and_counts_none_twice(new_home):
    home, awake, asleep = new_home(), Sandbox.create(), Sandbox.create()
    asleep.sleep("disk")
    outer = time.monotonic()
    before = awake.usage(), asleep.usage()
    inner = time.monotonic()
    home.kill_daemon()
    time.sleep(1)
    home.start_daemon()
    least = time.monotonic() - inner
    after = awake.usage(), asleep.usage()
    most = time.monotonic() - outer
    assert least <= after[0].active_seconds - before[0].active_seconds <= most
    assert least <= after[1].resting_seconds - before[1].resting_seconds <= most
    assert after[1].active_seconds == before[1].active_seconds
    assert 0 <= after[0].cpu_seconds - before[0].cpu_seconds < most


def test_a_guest_that_a_dead_daemon_left_frozen_is_not_metered(new_home):
    home, sandbox = new_home(), Sandbox.create()
    before = sandbox.usage()
    home.crash_at("guest-frozen")
    transport = httpx.HTTPTransport(uds=str(home.path / wire.SOCKET))
    with httpx.Client(transport=transport, timeout=60) as once, pytest.raises(httpx.TransportError):
        once.post(f"http://torpor/v1/sandboxes/{sandbox.id}/pause")
    until(lambda: home.pid is None)
    time.sleep(1)
    after = sandbox.usage()
    assert after.frozen_seconds >= 1 and after.active_seconds >= before.active_seconds


class SteppedClock(Clock):
    step = 0

    def now(self):
        return super().now() + self.step


@pytest.mark.parametrize("step", [86400, -86400])
async def test_a_step_of_the_clock_changes_no_interval(fake_home, step):
    clock = SteppedClock()
    began = time.monotonic()
    async with fake_host(fake_home, clock) as host:
        record = await creating.create(host, creating.CreateRequest("default"))
        try:
            clock.step += step
            await resting.pause(host, record.id)
            clock.step += step
            await resting.resume(host, record.id)
            used = await reports.total(host, reports.Query("default", record.id))
        finally:
            await ending.terminate(host, record.id)
    assert min(used.active_seconds, used.resting_seconds) > 0
    assert used.active_seconds + used.resting_seconds < time.monotonic() - began


async def test_a_past_stretch_of_a_rest_reads_the_same_while_the_rest_goes_on(fake_home):
    async with fake_host(fake_home) as host:
        record = await creating.create(host, creating.CreateRequest("default"))
        await resting.pause(host, record.id)
        since = host.clock.now() + 0.01
        past = reports.Query("default", record.id, since=since, until=since + 0.03)
        await asyncio.sleep(0.1)
        readings = {(await reports.total(host, past)).resting_seconds for _ in range(100)}
        await ending.terminate(host, record.id)
    assert readings == {past.until - past.since}


def test_grouping_by_label_and_period_and_csv_that_stays_text(new_home):
    home = new_home()
    values = ['=HYPERLINK("x"),\n1', "007", "plain é", "TRUE"]
    for value in values:
        (last := Sandbox.create(labels={"team": value, "all": "yes"})).terminate()
    new_year = datetime.datetime(2024, 1, 1, tzinfo=datetime.UTC).timestamp()
    with contextlib.closing(sqlite3.connect(home.path / "records.db")) as records, records:
        records.execute(
            "DELETE FROM intervals WHERE id NOT IN (SELECT min(id) FROM intervals GROUP BY sandbox_id)"
        )
        records.execute("UPDATE intervals SET started_at = ?, seconds = 4000", [new_year - 1000])
    for period, starts in [("hour", "31T23"), ("day", "31T00"), ("week", "25T00"), ("month", "01T00")]:
        assert [(row.period, row.active_seconds) for row in Sandbox.project_usage(period).rows] == [
            (f"2023-12-{starts}:00:00Z", 4000),
            ("2024-01-01T00:00:00Z", 12000),
        ]
    report = Sandbox.project_usage(["label:all", "label:none"], since=new_year)
    assert [(row.labels, row.active_seconds) for row in report.rows] == [
        ({"all": "yes", "none": None}, 12000)
    ]
    assert report.total.cost == approx(12000 / 3600 * (0.0362 + 0.0116))
    assert [row.sandbox_id for row in Sandbox.project_usage(labels={"team": "TRUE"}).rows] == [last.id]
    exported = home.cli("usage", "--by", "label:team", "--csv", text=False).stdout.decode("utf-8-sig")
    rows = {row["label:team"]: row["active_seconds"] for row in csv.DictReader(io.StringIO(exported))}
    assert rows == dict.fromkeys([f"'{values[0]}", "'007", "plain é", "'TRUE"], "4000")
    assert home.json("usage", last.id, "--since", "2024-01-01T00:00Z")["active_seconds"] == 3000
    assert last.id in home.cli("usage").stdout and "total" in home.cli("usage", "--since", "1h").stdout
    assert "is not a time" in home.cli("usage", "--since", "soon", check=False).stderr
    with refused("invalid_grouping"):
        Sandbox.project_usage(["day", "week"])


def test_a_bad_price_stops_the_daemon_and_names_the_setting(new_home):
    new_home(TORPOR_PRICE_STORED_GB_HOUR="-1")
    with pytest.raises(TorporError, match="TORPOR_PRICE_STORED_GB_HOUR"):
        Sandbox.list()


def test_metrics(home, sandbox):
    sandbox.pause("disk")
    with httpx.Client(transport=httpx.HTTPTransport(uds=os.fspath(home.path / wire.SOCKET))) as scraper:
        text = scraper.get("http://torpor/metrics", timeout=60).text
    found = {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    assert found["torpor_sandboxes", "paused"] == found["torpor_resting_sandboxes", "disk"] == 1
    assert found["torpor_events_total", "paused"] >= 1
    assert found["torpor_stored_bytes",] >= sandbox.usage().stored_bytes > 0
    assert found["torpor_active_seconds_total",] >= sandbox.usage().active_seconds
    assert found["process_resident_memory_bytes",] > 0
