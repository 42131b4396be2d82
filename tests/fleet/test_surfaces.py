"""The SDK, E2B's SDK and the console, through a host that does not have the sandbox."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright
from support.asking import asks
from support.counter import add, start_counter
from support.images import busybox_recipe
from support.waiting import refused, until

from torpor import Approval, Image, Sandbox

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent


def test_the_sdk(fleet, tmp_path):
    sandbox = fleet.through("b", fleet.create_on("a", labels={"kind": "far"}))
    assert Sandbox.list(labels={"kind": "far"}) == [sandbox]
    (tmp_path / "tree").mkdir()
    (tmp_path / "tree/note").write_text("sent")
    sandbox.files.upload(tmp_path / "tree", "/home/user/tree")
    sandbox.files.download("/home/user/tree", tmp_path / "back")
    assert (tmp_path / "back/note").read_text() == "sent"
    sandbox.run_code("kept = 6")
    _, who = start_counter(sandbox)

    process, approval = asks(sandbox, "'Go on?' --guard tree/note -- echo went")
    assert approval.read("/home/user/tree/note") == b"sent"
    assert httpx.get(approval.url.replace(fleet["a"].url, fleet["b"].url)).status_code == 200
    assert Approval.get(approval.id).approve().wait(60).status == "approved"
    assert process.wait(60).stdout == "went\n" and sandbox.run_code("kept * 7").text == "42"

    assert sandbox.sleep("archive").tier == "archive" and add(sandbox, 1) == (1, who)
    point = sandbox.checkpoint("exported")
    sandbox.export(tmp_path / "exported")
    imported = Sandbox.import_(tmp_path / "exported")
    assert imported.resume().host == "b" and add(imported, 1) == (2, who)
    point.delete()
    with refused("checkpoint_not_found"):
        sandbox.rollback("exported")

    sandbox.stop()
    fleet["a"].call("POST", "/hosts/a/drain")
    assert sandbox.start().host == "b" and sandbox.files.read_text("tree/note") == "sent"


def test_an_image_outlives_the_host_that_built_it(fleet, tmp_path):
    (tmp_path / "note").write_text(secret := os.urandom(8).hex())
    recipe = busybox_recipe(tmp_path).copy(tmp_path / "note", "/note")
    fleet.use("b")
    built = recipe.start("cp /note /tmp/started; sleep 600").ready("test -s /tmp/started").build("own")
    assert [(fleet[name].home.path / "artifacts" / built.digest).exists() for name in "ab"] == [True, False]
    assert fleet["a"].stop() == 0
    assert fleet.create_on("b", image="own").files.read_text("/tmp/started") == secret
    Image.from_image("own").run("cp /note /again", user="root").build("derived")
    assert fleet.create_on("b", image="derived").files.read_text("/again") == secret


@pytest.mark.long
def test_e2bs_sdk(fleet, tmp_path):
    fleet.use("b")
    busybox_recipe(tmp_path).build("tiny")
    env = os.environ | fleet["b"].home.json("e2b", "env") | {"PYTHONPATH": str(HERE.parent)}
    assert env["E2B_API_URL"] == fleet["b"].url
    argv = [sys.executable, HERE / "e2b_client.py", fleet["a"].url, tmp_path]
    subprocess.run(argv, env=env, check=True, timeout=400)


@pytest.mark.long
def test_the_console(fleet):
    sandbox = fleet.through("b", fleet.create_on("a", name="far"))
    sandbox.files.write("note", "written")
    only_b = f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {fleet['b'].address}"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--no-proxy-server", only_b]
        )
        tab, faults = browser.new_page(), []
        tab.set_default_timeout(60_000)
        expect.set_options(timeout=60_000)
        tab.on("pageerror", lambda error: faults.append(error))

        def click(role, name):
            tab.get_by_role(role, name=name, exact=True).click()

        def enter(line, expected):
            screen.click(force=True)
            tab.keyboard.insert_text(line)
            tab.keyboard.press("Enter")
            expect(screen).to_contain_text(expected)

        tab.goto(fleet["b"].home.json("open")["url"])
        expect(tab.get_by_text("Nothing is waiting for you")).to_be_visible()
        process, _ = asks(sandbox, "'From afar?' -- echo went")
        expect(tab.get_by_role("article")).to_contain_text("From afar?")
        click("button", "Approve")
        assert process.wait(60).stdout == "went\n"

        tab.goto(f"{fleet['b'].url}/console/#/sandboxes/{sandbox.id}")
        click("link", "Files")
        click("button", "note")
        expect(tab.get_by_label("note")).to_have_text("written")
        click("link", "Terminal")
        expect(screen := tab.locator(".xterm-rows")).to_contain_text("$")
        enter("x=$((6 * 7)); echo set $x", "set 42")
        fleet["a"].call("POST", "/hosts/a/drain")
        until(lambda: sandbox.info().host == "b")
        sandbox.exec("echo moved-$((1 + 1)) > /dev/pts/0", user="root", check=True)
        expect(screen).to_contain_text("moved-2")
        enter("echo still $x", "still 42")
        browser.close()
    assert faults == []
