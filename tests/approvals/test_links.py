"""An approval's link, and who may see it."""

import sqlite3
from contextlib import closing

import httpx
import pytest
from support.serving import serve
from support.waiting import refused

from torpor import Approval, Sandbox


@pytest.fixture
def http():
    with httpx.Client(trust_env=False, timeout=120) as client:
        yield client


def code(reply):
    return reply.status_code, reply.json()["error"]["code"]


def test_opening_a_link_decides_nothing_and_posting_does(http, sandbox):
    asked = sandbox.ask("Drop </script> it?")
    page = http.get(asked.url)
    assert "Drop \\u003c/script> it?" in page.text
    assert "unsafe" not in page.headers["content-security-policy"]
    assert http.get(f"{asked.url}/approve").status_code == 405
    assert (asked.refresh().status, sandbox.info().state) == ("pending", "sleeping")
    http.post(f"{asked.url}/approve", json={"comment": "ok", "name": "Ada"}).raise_for_status()
    assert (asked.refresh().comment, asked.decided_by) == ("ok", "Ada (by link)")
    assert [event.actor for event in sandbox.events() if event.kind == "approved"] == ["Ada (by link)"]
    assert code(http.post(f"{asked.url}/deny", json={})) == (409, "approval_decided")


def test_a_wrong_link_and_another_site_change_nothing(http, sandbox):
    asked, other = sandbox.ask("One?"), sandbox.ask("Two?")
    for url in (asked.url[:-1], asked.url + "é", other.url.replace(other.id, asked.id)):
        assert code(http.get(url)) == code(http.post(f"{url}/approve", json={})) == (401, "invalid_link")
    for header, expected in (
        ({"origin": "http://other.test"}, "wrong_origin"),
        ({"origin": "http://127.0.0.1:1"}, "wrong_origin"),
        ({"origin": "null"}, "wrong_origin"),
        ({"host": "other.test"}, "wrong_host"),
    ):
        assert code(http.post(f"{asked.url}/approve", json={}, headers=header)) == (403, expected)
    assert Approval.list(sandbox=sandbox) == [asked, other]


def test_a_link_outlives_a_reboot_and_expires_after_its_approval(http, new_home):
    home = new_home()
    asked = Sandbox.create().ask("Later?")
    home.wipe_processes()
    home.start_daemon()
    assert http.post(f"{asked.url}/approve", json={}).json()["status"] == "approved"
    with closing(sqlite3.connect(home.path / "records.db", timeout=30)) as records, records:
        records.execute("UPDATE approvals SET decided_at = decided_at - 8 * 86400")
    assert code(http.get(asked.url)) == (401, "link_expired")


def test_roles_and_projects(new_home):
    with serve(new_home()) as server:
        with server.acting_as(server.key("agent")):
            asked = Sandbox.create().ask("May I?")
            assert [asked.url, Approval.get(asked.id).url, Approval.list()[0].url] == [None] * 3
            with refused("forbidden"):
                asked.approve()
        with server.acting_as(server.key(project="other")):
            assert Approval.list() == []
            with refused("approval_not_found"):
                Approval.get(asked.id)
        with server.acting_as(server.key("reviewer", name="ada")):
            answer = Approval.get(asked.id).approve()
        assert (answer.decided_by, answer.url.startswith(server.url)) == ("ada", True)
        assert asked.wait(60).status == "approved"
