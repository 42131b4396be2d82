import pytest
from support.waiting import refused

BEFORE = "mkdir -p /w/old && cd /w && echo 1 | tee same edited chmod old/gone touched && echo x >> /etc/issue"
AFTER = """cd /w && echo 2 > edited && chmod 600 chmod && rm -r old /etc/debian_version && touch touched
echo > 'new\nline' && ln -s same link && sed -i '$d' /etc/issue"""
EXPECTED = [
    ("removed", "/etc/debian_version"),
    ("modified", "/etc/issue"),
    ("modified", "/w/chmod"),
    ("modified", "/w/edited"),
    ("added", "/w/link"),
    ("added", "/w/new\nline"),
    ("removed", "/w/old"),
    ("removed", "/w/old/gone"),
]


def changes(found):
    return [(each.kind, each.path) for each in found]


@pytest.mark.parametrize("memory", [True, False])
def test_diff_shows_exactly_what_changed(sandbox, memory):
    sandbox.exec(BEFORE, user="root", check=True)
    first = sandbox.checkpoint(memory=memory)
    assert sandbox.diff(first.id) == []
    sandbox.exec(AFTER, user="root", check=True)
    assert changes(sandbox.diff(first.id)) == EXPECTED
    assert changes(sandbox.diff(first, under="/w/old")) == EXPECTED[-2:]


def test_diff_of_a_sandbox_that_does_not_run_and_of_two_checkpoints(home, sandbox):
    first = sandbox.checkpoint("first")
    sandbox.files.write("a\tb", "x")
    added = [("added", "/home/user/a\tb")]
    sandbox.pause()
    assert changes(sandbox.diff("first")) == added and sandbox.info().state == "paused"
    second = sandbox.checkpoint()
    sandbox.stop()
    assert home.cli("diff", sandbox.id, "first").stdout == "A /home/user/a\\tb\n"
    assert home.json("diff", sandbox.id, second.id, first.id)[0]["kind"] == "removed"
    with refused("checkpoint_not_found"):
        sandbox.diff("nope")
    first.delete()
