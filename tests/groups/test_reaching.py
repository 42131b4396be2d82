"""Who reaches whom, by which names, and what wakes a member."""

from support.groups import serve, who_answers
from support.images import busybox_recipe, image
from support.programs import Dialogue, shell
from support.waiting import until

from torpor import Group, Sandbox

# Holds one connection, and echoes each line of its input through it.
HOLDER = """python3 -uc '
import socket, sys
link = socket.create_connection(("db", 8000)).makefile("rw", 1)
print("with", link.readline())
for line in sys.stdin:
    link.write(line), link.flush()
    print("got", link.readline())
'"""
LATE = """
import os, socket, time
server = socket.create_server(("", 8001))
open("listening", "w")
connection = server.accept()[0]
open("accepted", "w")
while not os.path.exists("go"):
    time.sleep(0.05)
connection.sendall(b"late")
"""


def test_members_reach_one_another_and_nobody_else_does(group):
    db = Sandbox.create(group=group.id, alias="My_db-1", aliases=["db", "db.example.com"])
    app = Sandbox.create(group=group, alias="app", ports=[8000], egress=[])
    serve(db, 8000)
    for name, user in (("my_DB-1", None), ("db", "root"), ("db.example.com", "nobody")):
        assert who_answers(app, name, 8000, user=user, cwd="/") == db.id
    assert who_answers(app, "db", 8001) == "ConnectionRefusedError"
    serve(db, 8001)
    until(lambda: who_answers(app, "db", 8001) == db.id)

    # Both have port 8000. The app opens no other to the group, and the proxy's is never open.
    serve(app, 8000), serve(app, 8002)
    assert (who_answers(app, "db", 8000), who_answers(app, "app", 8000)) == (db.id, app.id)
    assert who_answers(db, "app", 8000) == app.id
    assert who_answers(db, "app", 8002) == who_answers(app, "db", 15080) == "ConnectionRefusedError"
    for port, asker, name in ((8002, db, "app"), (15080, app, "db")):
        through_proxy = f"curl -sS --noproxy '' -p -x 127.0.0.1:15080 http://{name}:{port}"
        assert asker.exec(through_proxy).exit_code in (55, 56)  # a reset, where an open port would answer
    assert who_answers(app, "db", 8002).startswith("ConnectionRe")  # and not its own server

    address = shell(app, "getent hosts db").split()[0]
    with Group.create() as other:
        for stranger in (Sandbox.create(egress=[]), Sandbox.create(group=other, egress=[]), *app.fork()):
            assert who_answers(stranger, "db", 8001) == "gaierror"
            assert who_answers(stranger, address, 8001) == "ConnectionRefusedError"
    assert set(group.sandboxes()) == {"My_db-1", "app"}


def test_any_image_any_client_and_a_port_that_both_hold(group, tmp_path):
    tiny = Sandbox.create(image=image("group-busybox", busybox_recipe(tmp_path)), group=group, alias="tiny")
    app = Sandbox.create(group=group, alias="app", egress=[])
    early = Dialogue.start(app, "early", "sh")  # its NO_PROXY lacks the next member
    web = Sandbox.create(group=group, alias="web")
    web.files.write("page", "from the web\n")
    web.spawn("python3 -m http.server 8080")
    until(lambda: app.exec("curl -sf http://web:8080/page").stdout == "from the web\n")
    assert shell(tiny, "busybox wget -Y off -qO- http://web:8080/page") == "from the web"
    for options in ("", "-p"):
        early.ask(f"curl -sS {options} http://web:8080/page http://web:8080/page?2", "(from the web\n){2}")

    # Without SO_REUSEADDR, the app's server leaves no room for the same port of another member.
    serve(app, 9000, reuse_address=False), serve(web, 9000)
    assert who_answers(app, "web", 9000) == web.id


def test_traffic_wakes_a_sleeping_member_and_not_a_paused_one(group):
    db, app = Sandbox.create(group=group, alias="db"), Sandbox.create(group=group, alias="app")
    serve(db, 8000)
    db.sleep("disk")
    holder = Dialogue.start(app, "holder", HOLDER)
    holder.expect(f"with {db.id}")

    db.update(idle_timeout=1)
    until(lambda: db.info().state == "sleeping")  # with the connection open
    db.update(idle_timeout=None)
    holder.ask("one", "got one")
    db.sleep("disk")
    holder.ask("two", "got two")
    assert {event.data["why"] for event in db.events() if event.kind == "woke"} == {"group"}

    db.pause("disk")
    holder.process.write("three\n")
    assert who_answers(app, "app", 1) == "ConnectionRefusedError" and db.info().state == "paused"
    app.sleep("disk")
    db.resume()
    app.resume()
    holder.expect("got three")

    # A reply wakes the member that asked.
    db.spawn(["python3", "-c", LATE])
    until(lambda: db.files.exists("listening"))
    asking = app.spawn("bash -c 'cat < /dev/tcp/db/8001'")
    until(lambda: db.files.exists("accepted"))
    app.sleep("disk")
    db.files.write("go", "")
    until(lambda: app.info().state == "running")
    assert asking.wait(60).stdout == "late"
