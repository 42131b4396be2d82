"""The output that comes with an approval, which its link shows to anybody who holds it."""

import sqlite3

import httpx
from support.asking import pending
from support.waiting import until

from torpor import Sandbox

PASSWORD = "hunter2hunter2"


def shown(approval):
    return httpx.get(approval.url, headers={"accept": "application/json"}, trust_env=False).json()["exhibits"]


def printed(process, text):
    until(lambda: text.encode() in b"".join(chunk.data for chunk in process.output(follow=False)))


def test_it_is_the_askers_alone_and_never_what_somebody_typed(sandbox):
    terminal = sandbox.spawn("bash", pty=True)
    terminal.write(f"export PW={PASSWORD}\n")
    printed(terminal, PASSWORD)
    sandbox.exec(f"echo {PASSWORD}")
    for count, pty in enumerate((False, True), 1):
        sandbox.spawn(f"PW={PASSWORD}; echo plan {count}; torpor ask Go? --no-wait", pty=pty).wait(60)
        assert shown(pending(sandbox, count))["output"].strip() == f"plan {count}"
    terminal.write("torpor ask Typed? --no-wait\n")
    assert shown(pending(sandbox, 3))["output"] == shown(sandbox.ask("Outside?"))["output"] == ""


def test_the_mixed_output_of_an_older_record_is_for_admins_alone(new_home):
    home = new_home()
    asked = Sandbox.create().ask("Old?")
    home.stop_daemon()
    with sqlite3.connect(home.path / "records.db") as records:
        records.execute("UPDATE approval_exhibits SET position = -1, content = ?", [PASSWORD.encode()])
    records.close()
    home.start_daemon()
    with httpx.Client(transport=httpx.HTTPTransport(uds=str(home.path / "daemon.sock"))) as admin:
        assert admin.get(f"http://x/v1/approvals/{asked.id}/exhibits").json()["output"] == PASSWORD
    assert shown(asked.refresh())["output"] == ""
