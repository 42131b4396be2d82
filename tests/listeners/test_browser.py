import pytest
from support.browser import browser, page  # noqa: F401
from support.programs import install_vite
from support.sites import serving
from support.waiting import until

from torpor import Sandbox
from torpor.bench.node import NODE

# ruff: noqa: F811


def test_each_listener_is_an_origin_and_no_script_sees_a_token(home, page):
    sandbox, web = serving()
    _, other = serving()
    assert page.goto(f"{web.url}/page").status == 401
    assert page.goto(web.link()).status == 200 and page.url == f"{web.url}/"
    page.goto(f"{web.url}/page")
    assert page.text_content("h1") == "inside"
    assert page.evaluate("document.cookie = 'mine=1'; localStorage.mine = 1; document.cookie") == "mine=1"
    assert "torpor" not in page.evaluate("fetch('/').then(reply => reply.text())").lower()
    assert page.goto(f"{other.url}/page").status == 401
    assert "mine" not in page.goto(other.link()).text()
    assert page.evaluate("localStorage.length") == 0
    sandbox.sleep()
    attempt = """url => Promise.allSettled([
        fetch(url, {credentials: 'include', mode: 'no-cors', method: 'POST'}),
        new Promise(end => new WebSocket(url.replace('http', 'ws') + '/ws').onclose = end)])"""
    page.evaluate(attempt, web.url)
    assert sandbox.info().state == "sleeping", "another listener's page got in"


@pytest.mark.slow
def test_vite_reloads_hot_also_after_a_sleep_to_disk(home, page):
    sandbox = Sandbox.create()
    install_vite(sandbox)

    def show(word):
        code = f"document.querySelector('h1').textContent = '{word}'; import.meta.hot.accept()"
        sandbox.files.write("app/main.js", code)

    sandbox.files.write("app/index.html", '<h1></h1><script type="module" src="/main.js"></script>')
    show("one")
    sandbox.spawn(f"{NODE} node_modules/vite/bin/vite.js", cwd="app", service=True)
    web, said = sandbox.listener(5173), []
    page.on("console", lambda message: said.append(message.text))
    until(lambda: page.goto(web.link()).ok, 120, every=0.5)
    page.wait_for_selector("h1:text('one')")
    until(lambda: page.evaluate("window.sameDocument = true") and "[vite] connected." in said)
    show("two")
    page.wait_for_selector("h1:text('two')")
    sandbox.sleep("disk")
    show("three")
    page.wait_for_selector("h1:text('three')")
    assert page.evaluate("window.sameDocument") and said.count("[vite] connected.") == 1
