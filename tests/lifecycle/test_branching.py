import json

import pytest
from support.counter import add, start_counter
from support.waiting import refused, until

from torpor import Sandbox

IDENTITY = (
    "torpor id; hostname; cat /proc/sys/kernel/random/boot_id; od -An -N16 -tx8 /dev/urandom | tr -d ' '"
)


def assert_distinct(sandboxes):
    said = [sandbox.exec(IDENTITY, check=True).stdout.split() for sandbox in sandboxes]
    assert [each[:2] for each in said] == [[sandbox.id] * 2 for sandbox in sandboxes]
    for column in zip(*said, strict=True):
        assert len(set(column)) == len(sandboxes)


def test_sandboxes_of_one_image_differ(home):
    assert_distinct([Sandbox.create() for _ in range(4)])


@pytest.mark.parametrize("tier", [None, "memory", "disk"])
def test_forks_share_the_past_and_no_later_write(home, tier):
    source = Sandbox.create(name="source", labels={"a": "1"}, env={"KEPT": "yes"}, memory_mb=512)
    _, who = start_counter(source)
    add(source, 7)
    source.exec("echo past > note")
    if tier:
        source.pause(tier=tier)
    forks = source.fork(2, labels={"b": "2"})
    assert source.info().state == ("paused" if tier else "running")
    source.resume()
    for amount, each in enumerate([source, *forks]):
        assert add(each, amount) == (7 + amount, who)
        each.exec(f"echo {amount} >> note")
    for amount, each in enumerate([source, *forks]):
        assert each.exec("cat note; echo $KEPT").stdout == f"past\n{amount}\nyes\n"
    info = forks[0].info()
    assert (info.name, info.labels, info.memory_mb, info.source_id) == (
        None,
        {"a": "1", "b": "2"},
        512,
        source.id,
    )
    assert_distinct([source, *forks])


def test_a_fork_outlives_its_source_and_leaves_nothing(home, sandbox):
    _, who = start_counter(sandbox)
    (fork,) = sandbox.fork()
    point = fork.info().checkpoint_id
    sandbox.terminate()
    add(fork, 3)
    fork.rollback(point)
    assert add(fork, 1) == (1, who)
    with refused("sandbox_terminated"):
        fork.promote()
    ids = [each.id for each in fork.checkpoints()]
    fork.terminate()
    until(lambda: not any((home.path / "checkpoints" / each).exists() for each in ids))


@pytest.mark.parametrize("paused", [False, True])
def test_promote_keeps_the_sources_identity_and_can_be_undone(home, paused):
    source = Sandbox.create(name="trunk")
    _, who = start_counter(source)
    winner, other = source.fork(2)
    add(winner, 5)
    add(source, 1)
    winner.exec("echo fixed > note")
    if paused:
        winner.pause(tier="disk")
        source.pause()
    assert winner.promote() == source
    assert (source.info().name, winner.info().state, other.info().state) == ("trunk", "terminated", "running")
    assert add(source, 0) == (5, who)
    assert source.exec("cat note; torpor id; hostname").stdout.split() == ["fixed", source.id, source.id]
    (undo,) = (each for each in source.checkpoints() if each.kind == "undo")
    source.rollback(undo)
    assert add(source, 0) == (1, who)
    with refused("not_a_fork"):
        source.promote()


def test_rollback_restores_memory_and_files_and_can_be_undone(sandbox):
    _, who = start_counter(sandbox)
    sandbox.exec("echo old > note")
    first = sandbox.checkpoint("first")
    add(sandbox, 9)
    sandbox.exec("echo new > note")
    sandbox.rollback("first")
    assert (add(sandbox, 0), sandbox.exec("cat note").stdout) == ((0, who), "old\n")
    _, undo = sandbox.checkpoints()
    assert (undo.kind, undo.parent_id) == ("undo", first.id)
    sandbox.rollback(undo.id)
    assert (add(sandbox, 0), sandbox.exec("cat note").stdout) == ((9, who), "new\n")
    first.delete()


def test_a_named_checkpoint_outlives_its_sandbox_until_deleted(home):
    sandbox = Sandbox.create(env={"A": "1"}, memory_mb=512)
    _, who = start_counter(sandbox)
    unnamed, named = sandbox.checkpoint(), sandbox.checkpoint("keep")
    with refused("name_taken"):
        sandbox.checkpoint("keep")
    with refused("checkpoint_foreign"):
        Sandbox.create().rollback(named.id)
    sandbox.terminate()
    assert not (home.path / "checkpoints" / unnamed.id).exists()
    with refused("checkpoint_not_found"):
        Sandbox.create(checkpoint=unnamed.id)
    with refused("invalid_argument"):
        Sandbox.create(checkpoint=named.id, disk_mb=64)
    copy = Sandbox.create(checkpoint=named.id, env={"B": "2"})
    assert (add(copy, 2), copy.exec("echo $A$B").stdout, copy.info().memory_mb) == ((2, who), "12\n", 512)
    named.delete()
    with refused("checkpoint_not_found"):
        Sandbox.create(checkpoint=named.id)
    copy.pause(tier="disk")
    until(lambda: not (home.path / "checkpoints" / named.id).exists())
    copy.resume()
    assert add(copy, 0) == (2, who)


def test_deleting_frees_the_space_but_never_a_resting_state(home, sandbox):
    checkpoint = sandbox.checkpoint()
    checkpoint.delete()
    assert sandbox.checkpoints() == [] and not (home.path / "checkpoints" / checkpoint.id).exists()
    sandbox.pause(tier="disk")
    copy = sandbox.checkpoint()
    with refused("checkpoint_in_use"):
        sandbox.checkpoints()[0].delete()
    copy.delete()
    sandbox.resume()
    assert sandbox.exec("echo whole").stdout == "whole\n"


def test_a_guest_checkpoints_itself_and_goes_on_from_that_line(sandbox):
    script = sandbox.spawn("echo before; torpor checkpoint inside --json; read -r word; echo after $word")
    until(lambda: b"}" in b"".join(chunk.data for chunk in script.output(follow=False)))
    script.write("one\n")
    first = script.wait().stdout.splitlines()
    (checkpoint,) = sandbox.checkpoints()
    assert json.loads(first[1]) == {"id": checkpoint.id, "name": "inside"}
    sandbox.rollback(checkpoint)
    script.write("two\n")
    assert script.wait().stdout.splitlines() == [*first[:2], "after two"]
    assert [each.kind for each in sandbox.checkpoints()] == ["manual", "undo"]
    checkpoint.delete()
