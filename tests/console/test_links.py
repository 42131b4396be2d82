"""An approval's link, on a phone."""

import re
import socket
import ssl

from playwright.sync_api import expect
from support.asking import asks, kinds
from support.console import PHONE, button, downloaded, fits, sign_in, watched
from support.ports import free_port
from support.serving import serve
from support.waiting import until
from support.webhooks import SECRET

from torpor import Sandbox


def test_a_link_on_a_phone(sandbox, phone):
    sandbox.files.write("plan", "x" * 3000)
    asked = sandbox.ask("Y" * 300, guard=["plan"], action={"long": "z" * 300})
    phone.goto(f"{asked.url}/")
    expect(button(phone, "Deny")).to_be_visible()
    assert fits(phone)
    colours = set()
    for scheme in ("light", "dark"):
        phone.emulate_media(color_scheme=scheme)
        colours.add(phone.evaluate("() => getComputedStyle(document.body).backgroundColor"))
    assert (len(colours), asked.refresh().status) == (2, "pending")
    phone.get_by_label("Your name").fill("Ada")
    button(phone, "Deny").click()
    expect(phone.get_by_text("Denied by Ada (by link)")).to_be_visible()
    assert asked.refresh().status == "denied"
    for wrong in (asked.url + "x", asked.url.rpartition("/")[0]):
        phone.goto(wrong)
        expect(phone.get_by_role("alert")).to_contain_text("invalid_link")


def test_an_offline_phone_says_so_and_sends_nothing_later(sandbox, phone):
    asked = sandbox.ask("Now?", expires_in="1h")
    phone.clock.install()
    phone.goto(asked.url)
    phone.context.set_offline(True)
    button(phone, "Approve").click()
    expect(phone.get_by_role("article")).to_contain_text("This device is offline, so nothing was sent")
    phone.clock.fast_forward("02:00:00")
    expect(phone.get_by_role("article")).to_contain_text(re.compile(r"expired [\w ]+ ago"))
    expect(behind := phone.get_by_text("This page may be out of date")).to_be_visible()
    expect(phone.get_by_role("main")).not_to_contain_text("torpor")
    phone.context.set_offline(False)
    expect(behind).to_be_hidden()
    assert asked.refresh().status == "pending"


def test_the_card_lists_the_changed_files_and_wakes_nothing(sandbox, phone):
    sandbox.exec("echo 1 > same; echo 1 > edited; echo 1 > gone")
    sandbox.checkpoint("start")
    sandbox.exec(r"echo 2 > edited; rm gone; touch $'new\xe9'")
    phone.goto(sandbox.ask("Done?").url)
    button(phone, "List the changed files").click()
    expect(phone.get_by_label("Changed files").get_by_role("listitem")).to_have_text(
        ["modified/home/user/edited", "removed/home/user/gone", "added/home/user/new\\xE9"]
    )
    expect(phone.get_by_text("3 changes since the checkpoint “start”")).to_be_visible()
    assert fits(phone) and kinds(sandbox)[-1] == "slept"


def test_a_webhooks_link_through_a_public_url_and_tls(new_home, receiver, browser):
    home = new_home(TORPOR_WEBHOOK_URL=receiver.url, TORPOR_WEBHOOK_SECRET=SECRET)
    public = f"https://torpor.localhost:{(port := free_port())}"
    with (
        serve(home, "--listen", f"127.0.0.1:{port}", "--tls-self-signed", "--public-url", public) as server,
        watched(browser, viewport=PHONE, ignore_https_errors=True) as phone,
    ):
        # The browser does not know the server's authority, so its name is checked here.
        trusting = ssl.create_default_context(cafile=server.ca_file)
        plain = socket.create_connection(("127.0.0.1", port), 60)
        trusting.wrap_socket(plain, server_hostname="torpor.localhost").close()

        (sandbox := Sandbox.create()).files.write("plan", "the plan")
        process, _ = asks(sandbox, "Pay? --guard plan --action '[0.10000000000000000001]' -- echo paid")
        sent = until(receiver.taken)[0]["data"]
        assert sent["url"].startswith(f"{public}/a/") and sent["action_text"] == "[0.10000000000000000001]"
        phone.goto(sent["url"])
        assert downloaded(phone, "Download: /home/user/plan") == b"the plan"
        button(phone, "Approve").click()
        assert process.wait(60).stdout == "paid\n"
        expect(phone.get_by_text("The command exited with 0")).to_be_visible()

        assert sign_in(home, phone, sandbox.id).startswith(public)
        phone.get_by_role("link", name="Terminal").click()
        expect(phone.locator(".xterm-rows")).to_contain_text("$")
