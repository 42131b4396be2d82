"""The console and an approval's link, through either host."""

from playwright.sync_api import expect
from support.asking import asks
from support.browser import chromium
from support.console import button, go, visit, watched


def test_links_work_on_any_host(fleet):
    sandbox = fleet.create_on("a", name="far")
    sandbox.checkpoint()
    sandbox.files.write("note", "written")
    with chromium(fleet["a"].address, fleet["b"].address) as browser:
        process, asked = asks(sandbox, "'From afar?' -- echo went")
        with watched(browser) as tab:
            tab.goto(f"{fleet['b'].url}/a/{asked.url.partition('/a/')[2]}")
            button(tab, "List the changed files").click()
            expect(tab.get_by_label("Changed files")).to_contain_text("/home/user/note")
            button(tab, "Approve").click()
            assert process.wait(60).stdout == "went\n"

        for issuer, entrance in ("ba", "ab"):
            with watched(browser) as tab:
                code = fleet[issuer].call("POST", "/console/sign-in")["code"]
                tab.goto(f"{fleet[entrance].url}/console/#code={code}")
                expect(tab.get_by_role("row", name="From afar?")).to_contain_text("far")
                visit(tab, f"sandboxes/{sandbox.id}")
                go(tab, "Terminal")
                expect(screen := tab.locator(".xterm-rows")).to_contain_text("$")
                tab.keyboard.type(f"echo {entrance}$((6 * 7))\n")
                expect(screen).to_contain_text(f"{entrance}42")
