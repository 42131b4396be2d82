"""`torpor doctor` and `torpor setup` on hosts that lack something."""

import json
import os
import shlex
import subprocess
import sys

import pytest
from support.homes import TORPOR, Home
from support.waiting import refused

from torpor.cli import checks

# The limit belongs to the namespace made here, so the host's own is untouched.
_NO_NAMESPACES = 'echo 0 > /proc/sys/user/max_user_namespaces && exec "$@"'

_WITH_A_CHECK = """
import os, shlex, sys
from torpor.cli import checks, main
from torpor.errors import SetupError
def attempt(trial):
    if not os.path.exists(os.environ["MARK"]):
        raise SetupError("the mark is missing", code="no_mark")
    return "found"
fix = lambda code: "touch " + shlex.quote(os.environ["MARK"])
checks.chosen = lambda runtimes: [checks.Check("mark", attempt, fix=fix)]
main()
"""


def by_name(done):
    return {check["name"]: check for check in json.loads(done.stdout)["checks"]}


def test_doctor_downloads_nothing_and_points_to_setup(tmp_path):
    with Home(TORPOR_CACHE=str(tmp_path / "cache")) as home:
        done = home.cli("doctor", "--json", check=False)
    found = by_name(done)
    assert (done.returncode, found["base image"]["fix"]) == (1, "torpor setup")
    assert (found["user namespaces"]["status"], found["guest"]["status"]) == ("ok", "skipped")
    assert not (tmp_path / "cache").exists()


def test_doctor_prints_the_fix_for_user_namespaces():
    with Home():
        command = ["unshare", "--map-root-user", "sh", "-c", _NO_NAMESPACES, "sh", *TORPOR, "doctor"]
        done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert "fix: sudo sysctl user.max_user_namespaces=65536" in done.stdout
    assert done.stderr.splitlines()[-1].endswith("[no_user_namespaces]")


def test_doctor_names_a_bad_setting_and_a_bad_home(tmp_path):
    (tmp_path / "file").touch()
    with Home(TORPOR_POOL_SIZE="many", TORPOR_HOME=str(tmp_path / "file/home")) as home:
        found = by_name(home.cli("doctor", "--json", check=False))
    assert "TORPOR_POOL_SIZE" in found["settings"]["detail"]
    assert found["home"]["code"] == "home_unusable"


@pytest.mark.parametrize(
    ("arguments", "mended"), [(["doctor"], False), (["setup"], False), (["setup", "--yes"], True)]
)
def test_a_fix_runs_only_with_consent(arguments, mended, tmp_path):
    mark = tmp_path / "it's a mark"
    done = subprocess.run(
        [sys.executable, "-c", _WITH_A_CHECK, *arguments],
        env=os.environ | {"MARK": str(mark), "TORPOR_URL": ""},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert (mark.exists(), done.returncode) == (mended, 0 if mended else 1)
    assert f"touch {shlex.quote(str(mark))}" in done.stderr


def test_every_check_comes_behind_what_it_needs():
    order = checks.chosen()
    names = [check.name for check in order]
    assert all(names.index(need) < names.index(check.name) for check in order for need in check.after)
    with refused("unknown_runtime"):
        checks.chosen(["docker"])
