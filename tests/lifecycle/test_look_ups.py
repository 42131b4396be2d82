"""A name never leads to something that the caller did not mean."""

from support.waiting import refused

from torpor import Sandbox, Volume


def test_a_guests_names_count_in_its_own_sandbox_alone(home, sandbox):
    sandbox.files.write("whose", "template")
    golden = sandbox.checkpoint("look-golden")
    other = Sandbox.create(checkpoint="look-golden")
    other.exec("printf guest > whose; torpor checkpoint look-golden; torpor checkpoint look-own", check=True)
    assert Sandbox.create(checkpoint="look-golden").files.read_text("whose") == "template"
    assert [each["id"] for each in home.json("history") if each["name"].startswith("look-")] == [golden.id]
    (fork,) = other.fork()
    for move in (lambda: Sandbox.create(checkpoint="look-own"), lambda: fork.rollback("look-own")):
        with refused("checkpoint_not_found"):
            move()
    assert "look-own" in home.cli("checkpoint", "--delete", "look-own", check=False).stderr

    # Even there, it cannot hide the one that its owner means to reset it to.
    assert other.rollback("look-golden").checkpoint_id == golden.id
    other.rollback("look-own")
    assert other.files.read_text("whose") == "guest"
    assert other.delete_checkpoint("look-golden").by_guest
    assert "invalid_name" in other.exec(["torpor", "checkpoint", golden.id]).stderr
    golden.delete()


def test_deleting_by_name_never_reaches_another_sandboxs(home, sandbox):
    theirs = sandbox.checkpoint("look-nightly")
    (fork,) = sandbox.fork()
    fork.checkpoint("look-nightly")
    assert "ambiguous_name" in home.cli("checkpoint", "--delete", "look-nightly", check=False).stderr
    for _ in range(2):
        home.cli("checkpoint", fork.id, "--delete", "look-nightly", "--idempotency-key", fork.id)
    for reference in ("look-nightly", theirs.id):
        done = home.cli("checkpoint", fork.id, "--delete", reference, check=False)
        assert done.returncode and "checkpoint_not_found" in done.stderr
    assert [each.id for each in fork.checkpoints() if each.name] == [theirs.id]
    assert home.json("checkpoint", "--delete", "look-nightly")["id"] == theirs.id


def test_an_export_takes_an_id_before_a_name_and_refuses_a_doubt(home, sandbox, tmp_path):
    point = sandbox.checkpoint("look-export", memory=False)
    other = Sandbox.create(name="look-export")
    assert "ambiguous_name" in home.cli("export", "look-export", "-o", tmp_path / "a", check=False).stderr
    other.update(name=point.id)
    home.cli("export", point.id, "-o", tmp_path / "b")
    assert [len(each.events(kinds=["exported"])) for each in (sandbox, other)] == [1, 0]
    point.delete()


def test_a_volumes_handle_never_reaches_a_later_one_of_its_name(home):
    first = Volume.create("look-volume")
    first.delete()
    second = Volume.create("look-volume", size_mb=64)
    for move in (lambda: first.update(size_mb=1), first.used_bytes):
        with refused("volume_not_found"):
            move()
    assert Volume.get("look-volume").size_mb == 64
    second.delete()
