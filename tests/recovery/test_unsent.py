"""The daemon dies when it has recorded a request, and has yet to send it."""

from support.counting import EGRESS

from torpor import Sandbox


def test_it_is_sent_later_only_to_a_host_that_honours_keys(new_home, server):
    home = new_home()
    sandbox = Sandbox.create(recover=True, egress=EGRESS)
    home.crash_at("intent-recorded")
    result = sandbox.exec(f"torpor request -d one {server.url}")
    assert home.has_crashed() and result.exit_code and "outcome unknown" in result.stderr
    assert server.seen == []

    sandbox.set_recovery(idempotent=["host.torpor.internal"])
    home.crash_at("intent-recorded")
    assert sandbox.exec(f"torpor request -d two {server.url}").stdout == "reply 1\n"
    assert home.has_crashed() and server.seen == ["two"]
