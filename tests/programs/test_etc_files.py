"""/etc/hosts, /etc/resolv.conf and /etc/hostname are ordinary files, with the sandbox's own name in them."""

import time

import pytest
from support.autosaves import QUICK, crash_and_start, saved
from support.images import busybox_recipe
from support.ordinary_programs import assert_etc, edit_etc
from support.programs import shell
from support.waiting import until

from torpor import Sandbox


def test_edits_last_through_a_stop_a_rollback_and_a_copy(sandbox):
    before = sandbox.checkpoint(memory=False)
    edit_etc(sandbox)
    assert shell(sandbox, "getent hosts db.test").split() == ["10.1.2.3", "db.test"]
    sandbox.stop()
    sandbox.start()
    assert_etc(sandbox)
    assert [each.path for each in sandbox.diff(before)] == ["/etc/hostname", "/etc/hosts", "/etc/resolv.conf"]
    after = sandbox.checkpoint(memory=False)
    assert_etc(Sandbox.create(checkpoint=after))
    sandbox.rollback(before)
    assert_etc(sandbox, edited=False)
    sandbox.rollback(after)
    assert_etc(sandbox)


def test_edits_last_through_a_crash_and_a_fork(new_home):
    home, sandbox = new_home(**QUICK), Sandbox.create()
    edit_etc(sandbox)
    saved(sandbox)
    crash_and_start(home, sandbox)
    assert_etc(sandbox)

    def fork_stays_unsaved():
        (fork,) = sandbox.fork()
        assert_etc(fork)
        time.sleep(2)  # eight looks for changes
        return fork.info().files_saved_at is None

    # A new name alone is no reason for a save. One that the source had not finished when it forked is.
    saved(sandbox)
    until(fork_stays_unsaved, 120)


def test_a_layer_without_them_starts_even_if_it_fills_the_disk(home):
    """Such are the layers of release 0.1.0, which have an empty file wherever the image had none."""
    sandbox = Sandbox.create(disk_mb=64)
    script = "rm /etc/hosts /etc/profile.d/*torpor.sh; : > /etc/resolv.conf; : > /etc/hostname"
    for fill in ("", "; yes > /full"):
        sandbox.exec(script + fill, user="root")
        sandbox.stop()
        sandbox.start()
        assert_etc(sandbox, edited=False)
        assert shell(sandbox, "bash -lc 'sudo id -u'") == "0"


@pytest.mark.slow  # it needs busybox
def test_a_build_leaves_the_agents_files_out_of_its_image(home, tmp_path):
    image = busybox_recipe(tmp_path).run("grep -q localhost /etc/hosts && touch /etc/mine").build("etc-files")
    found = shell(Sandbox.create(image=image.name), "cd /.torpor/image && find etc ! -type d")
    assert found == "etc/mine"
