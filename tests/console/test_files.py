"""Looking into a sandbox."""

from playwright.sync_api import expect
from support.asking import kinds
from support.console import MARKUP, button, downloaded, go, sign_in

from torpor import Sandbox


def test_browsing_wakes_nothing(home, tab):
    sandbox = Sandbox.create(name="dozer", labels={"note": MARKUP})
    sandbox.files.write("notes.html", MARKUP)
    next(sandbox.spawn("echo step $((40 + 1)); sleep 600").output())
    sandbox.sleep(tier="disk")
    sign_in(home, tab)
    tab.keyboard.type("gs")
    expect(tab.get_by_role("row", name="dozer")).to_contain_text("sleeping · disk")
    go(tab, "dozer")
    expect(tab.get_by_label("Timeline")).to_contain_text("Saved by resting")
    go(tab, "Processes")
    expect(tab.get_by_label("Output")).to_have_text("step 41")
    go(tab, "Events")
    expect(tab.get_by_role("cell", name="slept", exact=True)).to_be_visible()
    for name in ("Terminal", "Files"):
        go(tab, name)
        expect(tab.get_by_text(f"Its {name.lower()} can be used once it runs")).to_be_visible()
    assert kinds(sandbox)[-1] == "slept"

    button(tab, "Wake").last.click()
    button(tab, "notes.html").click()
    expect(tab.get_by_label("notes.html")).to_have_text(MARKUP)
    assert downloaded(tab, "Download") == MARKUP.encode()


def test_files_are_current_and_their_path_is_in_the_address(home, sandbox, tab):
    folder, name = "50%e9 ?&#", "caf\udce9"
    sandbox.files.write(path := f"{folder}/{name}", "one\0")
    first = sandbox.checkpoint()
    sign_in(home, tab, sandbox.id)
    go(tab, "Files")
    button(tab, f"{folder}/").click()
    button(tab, "caf\\xE9").click()
    expect(text := tab.locator(".file pre")).to_have_text("oneU+0000")
    assert downloaded(tab, "Download") == b"one\0"

    sandbox.files.write(path, "two")
    sandbox.sleep()
    sandbox.resume()
    expect(text).to_have_text("two")
    (fork,) = sandbox.fork()
    fork.files.write(path, "three")
    sandbox.rollback(first.id)
    expect(text).to_have_text("oneU+0000")
    fork.promote()
    expect(text).to_have_text("three")

    tab.reload()
    expect(text).to_have_text("three")
    tab.go_back()
    expect(tab.get_by_role("cell", name="caf\\xE9")).to_be_visible()
    tab.go_back()
    expect(tab.get_by_role("cell", name=f"{folder}/")).to_be_visible()
