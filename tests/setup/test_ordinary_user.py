"""The lifecycle with no privilege on the host."""

import json
import os
from pathlib import Path
from unittest import mock

import pytest
from support.counter import add, start_counter
from support.crowds import check_a_crowd
from support.ordinary import UID, OrdinaryHome
from support.waiting import refused, until

from torpor import Sandbox
from torpor.sdk.local import turn_to_start

pytestmark = pytest.mark.slow


@pytest.fixture
def user(shared_home):
    with OrdinaryHome("a user's home", shared_home) as home:
        yield home


def test_a_sandbox_pauses_forks_and_is_adopted(user):
    sandbox = Sandbox.create()
    assert UID != 0
    for pid in (user.pid, *user.keepers().values()):
        assert f"Uid:\t{UID}\t{UID}\t{UID}\t{UID}\n" in Path(f"/proc/{pid}/status").read_text()
    assert sandbox.exec("id -un; echo one > note; stat -c %U note /etc/passwd").stdout == "user\nuser\nroot\n"
    assert (
        sandbox.exec("chown 123 /home/user/note; stat -c %u /home/user/note", user="root").stdout == "123\n"
    )
    _, program = start_counter(sandbox)

    for count, tier in enumerate(("memory", "disk"), 1):
        sandbox.pause(tier=tier)
        until(lambda: bool(user.keepers()) == (tier == "memory"))  # noqa: B023
        sandbox.resume()
        assert add(sandbox, 1) == (count, program)

    (fork,) = sandbox.fork()
    assert add(fork, 10) == (12, program)
    fork.pause()
    keepers = user.keepers()
    for end in (user.kill_daemon, lambda: user.cli("daemon", "stop")):
        end()
        assert add(sandbox, 0) == (2, program)
    fork.resume()
    assert (add(fork, 0), user.keepers()) == ((12, program), keepers)
    fork.promote()
    assert add(sandbox, 0) == (12, program)

    sandbox.stop()
    sandbox.start()
    assert user.cli("exec", sandbox.id, "--", "cat", "note").stdout == "one\n"
    sandbox.terminate()
    until(lambda: not user.keepers() and not any((user.path / "instances/gvisor").iterdir()))


def test_a_crowd_is_calmed(user):
    check_a_crowd(user)


def test_doctor_boots_a_guest_and_leaves_nothing(user):
    before = sorted(os.listdir(user.path))
    report = user.json("doctor")
    assert report["ok"]
    assert "restored" in next(check for check in report["checks"] if check["name"] == "guest")["detail"]
    assert (sorted(os.listdir(user.path)), user.keepers(), user.pid) == (before, {}, None)


@pytest.mark.timeout(1500)
@pytest.mark.long
def test_the_first_setup_needs_no_privilege():
    with OrdinaryHome(empty_cache=True) as user:
        first = user.cli("setup", "--json", timeout=1400)
        assert json.loads(first.stdout)["ok"]
        assert "base image: " in first.stderr
        built = {path: path.stat().st_mtime_ns for path in (user.cache / "artifacts").iterdir()}
        user.cli("setup")
        assert built == {path: path.stat().st_mtime_ns for path in (user.cache / "artifacts").iterdir()}
        script = "for p in bash python3 pip git curl ps; do command -v $p; done | wc -l; stat -c %U ~ /etc"
        assert Sandbox.create().exec(script).stdout == "6\nuser\nroot\n"


def test_a_home_is_refused_to_another_user(user):
    user.start_daemon()
    user.stop_daemon()
    with mock.patch("os.geteuid", return_value=UID + 1), refused("home_unusable"), turn_to_start(user.path):
        pass
