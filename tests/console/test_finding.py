"""Search, paging, history and usage, over more records than real sandboxes could make in good time."""

import dataclasses
import time

import pytest
import sqlalchemy as sa
from playwright.sync_api import expect
from support.console import button, fits, go, sign_in, visit
from support.homes import Home

from torpor import Approval, Group, Sandbox
from torpor.records import approvals, intervals, sandboxes
from torpor.records.approvals import ApprovalKind, ApprovalRecord, Status
from torpor.records.sandboxes import State, Tier

DAY = 86400


def fill(connection, source):
    """120 forks, of which 100 are red, a terminated sandbox, 40 decisions and two days of use."""
    now, own = time.time(), {"project_id": source.project_id}
    like = dataclasses.replace(source, instance_id=None, group_id=None, member=None, expires_at=None)
    for n in range(120):
        labels = {"team": "red" if n < 100 else "blue sky", "size": "big" if n % 50 == 0 else "small"}
        state = State.STOPPED if n == 7 else State.PAUSED
        fork = {"id": f"sbfork{n}", "name": f"try-{n}", "labels": labels, "source_id": source.id}
        sandboxes.insert(connection, dataclasses.replace(like, **fork, state=state, tier=Tier.DISK))
    ended = {"id": "sbended", "name": "try-7-old", "labels": {}, "state": State.TERMINATED, "tier": None}
    sandboxes.insert(connection, dataclasses.replace(like, **ended))
    for n in range(40):
        question = f"Удалить table {n}, after a look at each of the rows that it holds?"
        asked = ApprovalRecord(
            f"ap{n}", source.project_id, f"sbfork{n % 2}", ApprovalKind.OUTSIDE, question, now, "local", ""
        )
        status = Status.DENIED if n == 30 else Status.APPROVED
        ending = {"status": status, "decided_by": "ada", "decided_at": now - DAY - n // 3}  # some tie
        approvals.insert(connection, dataclasses.replace(asked, **ending), {})
    for sandbox_id, days_ago, state, hours in (
        ("sbfork0", 2, "running", 10),
        ("sbfork0", 3, "sleeping", 20),
        ("sbfork100", 3, "running", 5),
    ):
        row = own | {"sandbox_id": sandbox_id, "state": state, "cpus": 1, "memory_mb": 1024, "boot_id": ""}
        row |= {"started_at": (now // DAY - days_ago) * DAY, "seconds": hours * 3600, "is_open": False}
        connection.execute(
            intervals.table.insert(),
            row | dict.fromkeys(("started_steady", "frozen_seconds", "cpu_seconds"), 0),
        )


@pytest.fixture(scope="module")
def crowd(shared_home):
    with Home(like=shared_home, TORPOR_POOL_SIZE="0") as home:
        source = Sandbox.create(name="source", group=Group.create("shop"), alias="db", ttl="3h")
        source.ask("Asked first, decided last?")
        with sa.create_engine(
            f"sqlite:///{home.path}/records.db", poolclass=sa.NullPool
        ).begin() as connection:
            fill(connection, sandboxes.get(connection, source.id))
        yield home


def rows(place):
    return place.locator("tbody tr")


def test_searching_and_paging_sandboxes(crowd, tab):
    sign_in(crowd, tab)
    go(tab, "Sandboxes")
    search, names = tab.get_by_label("Find a sandbox"), rows(tab).locator("td > a")
    for text, found in (
        ("OURC", ["source"]),
        ("RY-11 small=", []),
        ("team = red, size=big", ["try-50", "try-0"]),
        ('size =big team="blue sky"', ["try-100"]),
        ("team=red team=blue", []),
        ("shop", ["source"]),
        ("try_%", []),
        ("7-old", ["try-7-old"]),
    ):
        search.fill(text)
        expect(names).to_have_text(found)
    search.fill("try-7")
    expect(names).to_have_count(12)
    button(tab, "stopped").click()
    expect(names).to_have_text(["try-7"])
    go(tab, "try-7")
    tab.go_back()
    expect(search).to_have_value("try-7")
    expect(names).to_have_text(["try-7"])

    button(tab, "all").click()
    search.fill("team=red")
    expect(names).to_have_count(100)
    expect(button(tab, "Next")).to_have_count(0)
    search.fill("")
    button(tab, "Next").click()
    tab.reload()
    expect(names).to_have_count(21)
    button(tab, "Previous").click()
    expect(names).to_have_count(100)


def test_the_whole_history_with_the_latest_decision_first(crowd, phone):
    sign_in(crowd, phone)
    expect(rows(phone)).to_have_count(20)
    expect(phone.get_by_role("article")).to_be_visible()
    Approval.list()[0].deny("not today")
    expect(rows(phone).first).to_contain_text("Asked first, decided last?not todaydeniedsource")
    question = rows(phone).nth(1).get_by_role("link").first
    assert fits(phone) and question.bounding_box()["width"] > 250

    seen = []
    for count in (20, 20, 1):
        if seen:
            button(phone, "Older").click()
            expect(rows(phone).first.get_by_role("link").first).not_to_have_text(seen[-20])
        expect(rows(phone)).to_have_count(count)
        seen += rows(phone).locator("td:first-child a").all_text_contents()
    assert len(set(seen)) == 41 and button(phone, "Older").count() == 0

    search = phone.get_by_label("Find a decision")
    for text, count in (
        ("ADA try-1", 20),
        ('удалить "table 17,"', 1),
        ("ap", 20),
        ("today", 1),
        ("size=big", 20),
    ):
        search.fill(text)
        expect(rows(phone)).to_have_count(count)
    phone.get_by_label("Status").select_option("denied")
    expect(rows(phone)).to_contain_text(["table 30,"])
    expect(rows(phone)).to_have_count(1)
    go(phone, "try-0")
    go(phone, "Approvals")
    expect(rows(phone)).to_have_count(20)
    assert fits(phone) and button(phone, "Older").count() == 0


def test_a_large_family_is_paged_below_the_sandbox_itself(crowd, tab):
    sign_in(crowd, tab, "source")
    lines = tab.locator(".tree li")
    expect(tab.get_by_text("Showing 20 of 120 forks")).to_be_visible()
    expect(lines.first).to_contain_text("This sandbox")
    expect(lines.nth(1)).to_contain_text("try-119")
    button(tab, "Older forks").click()
    expect(lines.nth(1)).to_contain_text("try-99")
    go(tab, "try-90")
    expect(tab.get_by_text("Showing 20 of 119 forks")).to_be_visible()
    expect(lines.first).to_contain_text("try-90")
    expect(lines.first).to_be_in_viewport()
    expect(lines.nth(1)).to_contain_text("Its source")


def test_groups_and_lifetimes(crowd, phone):
    sign_in(crowd, phone, "source")
    expect(phone.get_by_text("ttl ends it in 3 h")).to_be_visible()
    go(phone, "shop")
    expect(rows(phone)).to_contain_text(["reached as db"])
    go(phone, "Groups")
    expect(phone.get_by_label("Group shop").get_by_role("link", name="source")).to_be_visible()
    assert fits(phone)


def test_usage_by_day_and_by_label(crowd, tab):
    sign_in(crowd, tab)
    visit(tab, "usage")
    tab.get_by_label("Label", exact=True).select_option("team")
    by_label = rows(tab.get_by_label("By label"))
    expect(by_label.first.get_by_role("cell")).to_have_text(["team=red", "10 h", "$0.48", "$0.96"])
    expect(by_label.nth(1).get_by_role("cell")).to_have_text(["team=blue sky", "5 h", "$0.24", "$0.00"])
    expect(rows(tab.get_by_label("By day", exact=True)).last).to_contain_text("5 h$0.24$0.96")
    tall, short = (tab.get_by_label("Awake by day").locator(f".series{n}").bounding_box() for n in (0, 1))
    assert tall["height"] == pytest.approx(2 * short["height"], abs=1) and short["x"] < tall["x"]
    tab.get_by_label("Period").select_option("7")
    expect(tab.get_by_label("Cost by day").locator("> div")).to_have_count(7)
