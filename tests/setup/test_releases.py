"""From a flawed build to a release, with real guests.

No mirror here has a current gVisor, so the release is a script that claims a later version, and runs the
tests' own build through a file in its `gvisor-bin`.
"""

import shutil
import tempfile
from pathlib import Path

import pytest
from support import gvisor
from support.counter import add, start_counter
from support.homes import Home
from support.releases import script, serving
from support.waiting import refused

from torpor import Sandbox, config, durable
from torpor.runtime.gvisor import Gvisor
from torpor.toolchain.runsc.sources import LATEST

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

RUNSC = """#!/bin/sh
[ "$1" != --version ] || exec echo runsc version release-{version}
exec "${{0%/*}}/gvisor-bin/gvisor_sentry" "$@"
"""
SIDECAR = '#!/bin/sh\n{first}\nexec {real}/runsc "$@"\n'
NO_RESTORE = 'case "$*" in *" restore "*) echo "the file is not understood" >&2; exit 1; esac'


@pytest.fixture
def release():
    """Makes the files of a release. The real build is where gVisor's unprivileged user can run it."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        real = shutil.copytree(gvisor.artifact().path, Path(folder, "real"))
        yield lambda version, first="": {
            "runsc": RUNSC.format(version=version),
            "gvisor-bin/gvisor_sentry": SIDECAR.format(real=real, first=first),
        }


def private_cache(folder):
    (folder / "artifacts").mkdir(parents=True)
    shutil.copytree(config.cache() / "records", folder / "records")
    for artifact in (config.cache() / "artifacts").iterdir():
        (folder / "artifacts" / artifact.name).symlink_to(artifact)
    return str(folder)


def checks(home, *command):
    return {check["name"]: check for check in home.json(*command)["checks"]}


def test_sandboxes_stay_on_their_build_until_they_are_stopped(new_home, release, tmp_path, monkeypatch):
    for name, text in release("20260101.0").items():
        script(tmp_path / "bin" / name, text)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    with serving(tmp_path / "served") as mirror:
        settings = {"TORPOR_RUNSC": "release", "TORPOR_RUNSC_MIRROR": mirror.url, "no_proxy": "127.0.0.1"}
        home = new_home(TORPOR_CACHE=private_cache(tmp_path / "cache"), **settings)
        old, stopped = Sandbox.create(), Sandbox.create()
        _, who = start_counter(old)
        old.files.write("note", "kept")
        assert "CVE-2026-95702" in (warning := old.pause("disk").warning) and "setup --upgrade" in warning
        assert stopped.stop().warning is None

        mirror.publish(LATEST, release("20990101.0", NO_RESTORE))
        failed = home.cli("setup", "--upgrade", check=False)
        assert "self-test on this host: restore: " in failed.stderr and "not understood" in failed.stderr
        mirror.publish(LATEST, release("20990101.0"))
        found = checks(home, "setup", "--upgrade")
        assert (
            "version 20990101.0" in found["runsc"]["detail"]
            and found["runsc's flaws"]["ok"] == gvisor.is_recent()
        )
        assert found["sandboxes"]["detail"].startswith("1 sandbox is still on a flawed build")

    assert stopped.start().warning is None  # under the same daemon
    assert "20260101.0" in old.resume().warning and add(old, 1) == (1, who)
    home.stop_daemon()
    assert checks(home, "doctor")["sandboxes"]["detail"].startswith("1 sandbox is")
    old.stop()
    assert (old.start().warning, old.files.read("note")) == (None, b"kept")
    assert checks(home, "doctor")["sandboxes"]["ok"]

    # The whole folder goes with a checkpoint, to a host that has another build.
    _, who = start_counter(old)
    home.cli("export", old.id, tmp_path / "export")
    elsewhere = new_home()
    assert "--trust-runtime" in elsewhere.cli("import", tmp_path / "export", check=False).stderr
    copy = Sandbox.get(elsewhere.json("import", tmp_path / "export", "--trust-runtime")["id"])
    assert add(copy, 1) == (1, who) and list(elsewhere.path.glob("artifacts/*/gvisor-bin/gvisor_sentry"))


def test_an_export_of_format_1_names_the_executable_alone(tmp_path):
    program, runtime = script(tmp_path / "build/runsc", "text"), Gvisor(tmp_path, tmp_path)
    assert runtime.is_same_program(program.parent, durable.digest(program))
    assert not runtime.is_same_program(program.parent, "another")
    script(tmp_path / "build/gvisor-bin/gvisor_sentry", "")
    assert not runtime.is_same_program(program.parent, durable.digest(program))


def test_a_bad_setting_fails_a_create(shared_home):
    with Home(like=shared_home, TORPOR_RUNSC="newest"), refused("invalid_setting"):
        Sandbox.create()
