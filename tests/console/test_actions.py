"""An action hits what is on screen, now or never."""

import os
import signal

from playwright.sync_api import expect
from support.asking import kinds
from support.console import button, go, sign_in, visit
from support.waiting import until

from torpor import Sandbox


def test_the_tree_rolls_back_forks_and_promotes(home, sandbox, tab):
    sandbox.files.write("f", "one")
    sandbox.checkpoint("first")
    sandbox.files.write("f", "two")
    sign_in(home, tab, sandbox.id)
    button(tab, "Roll back to first").click()
    button(tab.get_by_role("dialog"), "Roll back").click()
    expect(tab.get_by_text("Before a rollback")).to_be_visible()
    assert sandbox.files.read("f") == b"one"

    button(tab, "Fork").click()
    expect(tab.get_by_text("A fork", exact=True)).to_be_visible()
    (fork,) = [each for each in Sandbox.list() if each.last_info.source_id == sandbox.id]
    expect(tab.locator(".tree circle")).to_have_count(5)
    fork.files.write("f", "three")
    button(tab, f"Promote {fork.id}").click()
    button(tab.get_by_role("dialog"), "Promote").click()
    until(lambda: fork.info().state == "terminated")
    assert sandbox.files.read("f") == b"three"

    (orphan,) = sandbox.fork()
    go(tab, orphan.id)
    expect(tab.get_by_text("Its source")).to_be_visible()
    expect(promote := button(tab, f"Promote {orphan.id}")).to_be_visible()
    sandbox.terminate()
    expect(promote).to_be_hidden()


def test_a_dialog_names_its_target_and_closes_on_navigation(home, tab):
    kept, other = Sandbox.create(name="to-keep"), Sandbox.create(name="to-end")
    sign_in(home, tab, other.id)
    expect(tab.get_by_role("heading", name="to-end")).to_be_visible()
    visit(tab, "sandboxes/to-keep")
    tab.wait_for_url(f"**/{kept.id}")  # the name could pass to another
    button(tab, "Terminate").click()
    expect(dialog := tab.get_by_role("dialog")).to_contain_text(f"Terminate to-keep ({kept.id})?")
    tab.go_back()
    expect(dialog).to_have_count(0)
    button(tab, "Terminate").click()
    expect(dialog).to_contain_text(f"Terminate to-end ({other.id})?")
    button(dialog, "Terminate").click()
    until(lambda: other.info().state == "terminated")
    assert kept.info().state == "running"


def test_an_action_that_cannot_be_sent_fails_and_never_fires(home, sandbox, tab):
    sandbox.sleep()
    sign_in(home, tab, sandbox.id)
    expect(button(tab, "Wake")).to_be_visible()
    os.kill(daemon := home.pid, signal.SIGSTOP)
    try:
        button(tab, "Pause").click()
        expect(tab.locator(".toast")).to_contain_text("The server does not answer, so nothing was sent")
    finally:
        os.kill(daemon, signal.SIGCONT)
    tab.route("**/pause?*", lambda route: route.fulfill(status=429, headers={"retry-after": "1"}), times=1)
    button(tab, "Pause").click()
    expect(tab.locator(".toast")).to_contain_text("429")
    assert "paused" not in kinds(sandbox)
    button(tab, "Pause").click()
    expect(button(tab, "Resume")).to_be_visible()


def test_a_failed_and_an_archived_sandbox(home, sandbox, tab):
    sandbox.files.write("kept", "safe")
    sandbox.pause(tier="archive")
    sign_in(home, tab, sandbox.id)
    expect(tab.locator(".title")).to_contain_text("paused · archive")
    expect(tab.get_by_text("files saved")).to_be_visible()
    go(tab, "Files")
    button(tab, "Wake").click()
    expect(button(tab, "kept")).to_be_visible()

    sandbox.checkpoint()
    home.kill_guest(sandbox)
    expect(tab.get_by_text("This sandbox is failed")).to_be_visible()
    expect(tab.locator(".notice.bad")).to_have_text(sandbox.info().reason)
    button(tab, "Start").last.click()
    expect(tab.get_by_text("Warning: it had failed")).to_be_visible()
    button(tab, "kept").click()
    expect(tab.get_by_label("kept")).to_have_text("safe")
