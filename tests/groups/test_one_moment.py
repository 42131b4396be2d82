"""Moves of a whole group, and of one member, while bytes are in flight between its members."""

from support import gvisor
from support.groups import call, goes_on, heard, hurrying, serve, talking_group, who_answers
from support.programs import Dialogue, shell
from support.waiting import refused, until

from torpor import Sandbox


def test_a_busy_connection_goes_on_through_every_move_of_the_group(home):
    with talking_group() as group:
        for tier in ("memory", "archive"):
            assert group.pause(tier).state == "paused"
            assert {(each.state, each.tier) for each in group.info().sandboxes.values()} == {("paused", tier)}
            group.resume()
        group["db"].files.write("note", "then")
        point = group.checkpoint("then")
        group["db"].files.write("note", "now")
        late = Sandbox.create(group=group, alias="late")
        goes_on(group)

        group.rollback(point.id)
        goes_on(group)
        assert group["db"].files.read_text("note") == "then" and late.info().state == "running"
        serve(late, 8000)
        assert who_answers(group["app"], "late", 8000) == late.id
        _, undo = group.checkpoints()
        group.rollback(undo)
        assert (undo.kind, group["db"].files.read_text("note")) == ("undo", "now")
        late.terminate()
        with refused("member_terminated"):
            group.rollback(undo)

        with hurrying(group["app"], group["db"]):  # so that frames are on their way as well
            (fork,) = group.fork(labels={"try": "1"})
        group.pause("disk")
        goes_on(fork)
        fork.terminate()
        with group.fork()[0] as of_paused:
            goes_on(of_paused)
            assert of_paused.info().source_id == group.id and group.info().state == "paused"
        assert group.delete_checkpoint("then") == point
        assert point.checkpoints["db"] not in [each.id for each in group["db"].checkpoints()]


def test_a_member_that_alone_goes_back_or_ends_resets_its_connections(home):
    with talking_group() as group:
        db, app = group["db"], group["app"]
        db.rollback(db.checkpoint())
        with hurrying(app, db):
            until(lambda: heard(app) == heard(db) == "ended")  # never "wrong"
        call(app)
        until(lambda: heard(db) != "ended")
        goes_on(group)

        db.stop()
        with hurrying(app):
            until(lambda: heard(app) == "ended")
        assert who_answers(app, "db", 7000) == "gaierror"
        with refused("sandbox_stopped") as caught:
            group.fork()
        assert "member db" in str(caught.value)
        db.start()
        serve(db, 7000)
        until(lambda: who_answers(app, "db", 7000) == db.id)

        db.terminate()
        serve(other := Sandbox.create(group=group, alias="db"), 7000)
        assert who_answers(app, "db", 7000) == other.id


def test_an_open_postgresql_transaction_has_its_own_fate_in_each_fork(group, tools):
    db, app = (Sandbox.create(image=tools, group=group, alias=alias) for alias in ("db", "app"))
    if not gvisor.is_recent():  # it names no peer
        shell(db, "sudo sed -i 's/peer$/trust/' /etc/postgresql/*/main/pg_hba.conf")
    shell(db, "sudo service postgresql start")
    shell(
        db,
        """sudo -u postgres psql -c "alter user postgres password 'pw'; create table notes (word text)" """,
    )
    psql = "PGPASSWORD=pw psql -h db -U postgres -At"
    Dialogue.start(app, "psql", psql).ask("begin; insert into notes values ('mine');", "INSERT 0 1")

    committing, undoing = group.fork(count=2)
    with committing, undoing:
        Dialogue(committing["app"], "psql").ask("commit;", "COMMIT")
        Dialogue(undoing["app"], "psql").ask("rollback;", "ROLLBACK")
        open_ones = "select count(*) from pg_stat_activity where state = 'idle in transaction'"
        found = [
            shell(each["app"], f"""{psql} -c 'select count(*) from notes' -c "{open_ones}" """).split()
            for each in (committing, undoing, group)
        ]
    assert found == [["1", "0"], ["0", "0"], ["0", "1"]]
    assert Dialogue(app, "psql").ask("select 'has ' || word || '.' from notes;", r"has (\w+)\.") == "mine"
