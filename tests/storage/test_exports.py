"""A sandbox moves to another home as one file."""

import asyncio
import io
import json
import shutil

import pytest
from support.storing import counting, files_in, flip
from support.waiting import refused

from torpor import AsyncSandbox, Sandbox
from torpor.checkpoints.archive import export
from torpor.checkpoints.chunks import codec


@pytest.fixture(scope="module")
def exported(shared_home, tmp_path_factory):
    path = tmp_path_factory.mktemp("exports") / "a sandbox.torpor"
    sandbox, is_alive_in = counting(name="traveller", labels={"team": "a"}, env={"MODE": "x"})
    with sandbox:
        sandbox.exec("echo kept > note")
        assert shared_home.json("export", "traveller", "-o", path)["size_bytes"] == path.stat().st_size
        is_alive_in(sandbox)
    yield path, is_alive_in
    path.unlink()


def test_a_new_home_resumes_it_from_the_file_alone(exported, new_home):
    path, is_alive_in = exported
    home = new_home(like=None)
    home.crash_at("import-unpacked")
    sandbox = Sandbox.get(home.cli("import", path).stdout.strip())
    assert home.has_crashed() and Sandbox.list() == [sandbox]
    assert (sandbox.name, sandbox.last_info.labels) == ("traveller", {"team": "a"})
    is_alive_in(sandbox)
    assert sandbox.exec("cat note; echo $MODE; hostname").stdout.split() == ["kept", "x", sandbox.id]

    with refused("name_taken"):
        Sandbox.import_(path, "traveller")
    again = asyncio.run(AsyncSandbox.import_(path, idempotency_key="once"))
    assert again.name is None and Sandbox.import_(path, idempotency_key="once") == again
    assert home.json("verify")["ok"]


def test_a_stopped_sandbox_and_a_named_checkpoint_travel_too(sandbox, home, tmp_path):
    sandbox.exec("echo one > note")
    named = sandbox.checkpoint("travels")
    sandbox.exec("echo two > note")
    sandbox.stop()
    sandbox.export(file := io.BytesIO())
    file.seek(0)
    assert Sandbox.import_(file).exec("cat note").stdout == "two\n"
    home.cli("export", "travels", cwd=tmp_path)
    named.delete()
    with (tmp_path / "travels.torpor").open("rb") as stdin:
        made = home.cli("import", "-", stdin=stdin).stdout.strip()
    assert Sandbox.get(made).exec("cat note").stdout == "one\n"
    assert home.cli("export", "nobody", tmp_path / "travels.torpor", check=False).returncode == 1
    assert [path.name for path in tmp_path.iterdir()] == ["travels.torpor"]
    (tmp_path / "travels.torpor").unlink()


def with_header(path, change, version=export.VERSION):
    """Its header alone, which is all that these refusals may need."""
    with path.open("rb") as file:
        start = file.read(export.MAX_HEADER_BYTES)
    header = json.loads(codec.unframe("export", 1, start[: codec.framed_length("export", start)], "it"))
    about = header["about"]
    manifest = json.loads(about["manifest"])
    change(header, about, manifest)
    about["manifest"] = json.dumps(manifest)
    next(row for row in header["trees"]["checkpoint"] if row[0] == "manifest.json")[2] = len(
        about["manifest"]
    )
    return io.BytesIO(codec.frame("export", version, json.dumps(header).encode()))


def other_program(header, about, manifest):
    header["trees"]["1" * 64] = header["trees"].pop(about["build"]["program"])
    about["build"]["program"] = manifest["artifacts"]["program"] = "1" * 64


def test_a_bad_file_is_refused_and_leaves_nothing(exported, new_home, tmp_path):
    path, _ = exported
    home = new_home()
    Sandbox.list()
    before = files_in(home.path / "artifacts")
    flipped = shutil.copy(path, tmp_path / "flipped")
    flip(flipped, -100)
    with path.open("rb") as file:
        cut = io.BytesIO(file.read(path.stat().st_size // 2))
    for code, file in [
        ("not_an_export", io.BytesIO(b"")),
        ("not_an_export", io.BytesIO(b"PK\3\4" + bytes(5 << 20))),
        ("local_file", tmp_path / "absent"),
        ("export_cut_off", cut),
        ("export_damaged", flipped),
        ("format_too_new", with_header(path, lambda *_: None, version=99)),
        (
            "cpu_mismatch",
            with_header(path, lambda _, a, manifest: manifest["cpu_features"].append("avx9000")),
        ),
        ("runtime_mismatch", with_header(path, other_program)),
        (
            "export_damaged",
            with_header(path, lambda _, about, m: about["build"].update(image="../records.db")),
        ),
        ("export_damaged", with_header(path, lambda _, about, m: about["spec"].update(memory_mb=-1))),
    ]:
        with refused(code):
            Sandbox.import_(file)
    flipped.unlink()
    assert not Sandbox.list() and not list((home.path / "checkpoints").iterdir())
    assert files_in(home.path / "artifacts") == before
