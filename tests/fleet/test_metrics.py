"""Prometheus scrapes every host, and sums."""

from collections import Counter

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from torpor import Sandbox, wire

pytestmark = pytest.mark.slow


def scraped(*machines):
    total = Counter()
    for machine in machines:
        with httpx.Client(transport=httpx.HTTPTransport(uds=str(machine.home.path / wire.SOCKET))) as scraper:
            text = scraper.get("http://torpor/metrics", timeout=60).raise_for_status().text
        for family in text_string_to_metric_families(text):
            total.update({(sample.name, *sample.labels.values()): sample.value for sample in family.samples})
    return total


def test_a_sum_over_the_hosts_counts_everything_once(fleet):
    a, b = fleet["a"], fleet["b"]
    before = scraped(a, b)
    fleet.create_on("a").listener(3000)
    fleet.create_on("b")
    for machines in ((a, b), (b,)):
        if a not in machines:
            a.stop()
        found = scraped(*machines)
        assert found["torpor_listeners",] - before["torpor_listeners",] == 1
        assert found["torpor_events_total", "created"] - before["torpor_events_total", "created"] == 2
        living = {key: count for key, count in found.items() if key[0] == "torpor_sandboxes"}
        assert sum(living.values()) - living["torpor_sandboxes", "terminated"] == len(Sandbox.list())
