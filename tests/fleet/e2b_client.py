"""What a user of E2B's SDK does, through a host that has none of the sandboxes. `test_surfaces` runs it.

It is a program of its own, since the SDK's threads would stay in the network where they were first started.
"""

import os
import sys
from pathlib import Path

import httpx
import pytest
from e2b import PtySize, Sandbox, SandboxNotFoundException, Template, Volume
from e2b_code_interpreter import Sandbox as Interpreter
from support.waiting import until

import torpor

OWNER, FOLDER = sys.argv[1], Path(sys.argv[2])
http = httpx.Client(base_url=os.environ["E2B_API_URL"], trust_env=False, timeout=120)


def host_of(sandbox):
    return torpor.Sandbox.get(sandbox.sandbox_id).info().host


def on_a(*arguments, **options):
    made = Sandbox.create(*arguments, api_url=OWNER, **options)
    assert host_of(made) == "a"
    return Sandbox.connect(made.sandbox_id, timeout=1)


def drain(method="POST"):
    http.request(
        method, "/v1/hosts/a/drain", headers={"x-api-key": os.environ["E2B_API_KEY"]}
    ).raise_for_status()


def commands_and_files():
    sandbox = on_a(metadata={"kind": "far"})
    assert sandbox.commands.run("echo $E2B_SANDBOX_ID").stdout == f"{sandbox.sandbox_id}\n"
    reader = sandbox.commands.run("head -n 1", background=True, stdin=True)
    sandbox.commands.send_stdin(reader.pid, "typed\n")
    assert reader.wait().stdout == "typed\n"
    shell = sandbox.pty.create(PtySize(rows=24, cols=80))
    sandbox.pty.send_stdin(shell.pid, b"echo $((6 * 7)); exit\n")
    shell.wait(on_pty=(screen := bytearray()).extend)
    assert b"42" in screen

    watch = sandbox.files.watch_dir("/home/user")
    sandbox.files.write("note", "written")
    assert until(watch.get_new_events)[0].name == "note"
    # A signed URL does not say whose it is.
    data = os.urandom(12 << 20)
    assert http.post(sandbox.upload_url("big"), files={"file": data}).status_code == 200
    assert http.get(sandbox.download_url("big")).content == data
    sandbox.files.remove("big")

    sandbox.commands.run("python3 -m http.server 8000", background=True)
    until(lambda: http.get("/note", headers={"host": sandbox.get_host(8000)}).text == "written")
    assert Interpreter.connect(sandbox.sandbox_id).run_code("6 * 7").text == "42"
    assert sandbox.get_metrics()[0].mem_used > 0
    assert [each.metadata for each in Sandbox.list().next_items()] == [{"kind": "far"}]

    snapshot = sandbox.create_snapshot()
    for copy in (Sandbox.create(snapshot.snapshot_id), *sandbox.fork()):
        assert copy.files.read("note") == "written" and copy.kill()
    assert Sandbox.delete_snapshot(snapshot.snapshot_id)
    sandbox.pause()
    assert sandbox.connect().files.read("note") == "written" and sandbox.kill()
    with pytest.raises(SandboxNotFoundException):
        sandbox.get_info()


def volumes():
    volume = Volume.create("far", api_url=OWNER)
    volume.write_file("/note", "outside")
    sandbox = Sandbox.create(volume_mounts={"/data": volume})
    assert (host_of(sandbox), sandbox.commands.run("cat /data/note").stdout) == ("a", "outside")
    assert sandbox.kill() and Volume.destroy(volume.volume_id)


def templates():
    (FOLDER / "note").write_text("copied")
    Template.build(Template(file_context_path=FOLDER).from_template("tiny").copy("note", "/note"), "far")
    sandbox = Sandbox.create("far")
    assert (host_of(sandbox), sandbox.files.read("/note")) == ("b", "copied") and sandbox.kill()


def timeouts():
    fresh, extended = on_a(timeout=900), on_a(timeout=100)
    extended.set_timeout(1800)
    ends = [each.get_info().end_at for each in (fresh, extended)]
    reader = fresh.commands.run("head -n 1", background=True, stdin=True)
    drain()
    reader = fresh.commands.connect(reader.pid)
    fresh.commands.send_stdin(reader.pid, "moved\n")
    assert reader.wait().stdout == "moved\n"
    assert [(host_of(each), each.get_info().end_at) for each in (fresh, extended)] == [
        ("b", at) for at in ends
    ]
    drain("DELETE")
    fresh.pause()
    torpor.Sandbox.get(fresh.sandbox_id).resume()
    assert fresh.get_info().end_at > ends[0]
    extended.set_timeout(0)
    until(lambda: torpor.Sandbox.get(extended.sandbox_id).info().reason == "its timeout ran out")


for part in (commands_and_files, volumes, templates, timeouts):
    part()
