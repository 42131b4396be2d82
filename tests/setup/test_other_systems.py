"""macOS and Windows, as far as Linux can imitate them: another platform name, and no Unix-only parts."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from support.homes import Home
from support.platforms import python_on

HINTS = [("darwin", "Lima"), ("win32", "WSL 2")]


@pytest.mark.parametrize(("platform", "hint"), HINTS)
def test_the_sdk_imports_and_says_how_to_get_linux(platform, hint):
    code = """
from torpor import *
try:
    Sandbox.create()
except TorporError as error:
    print(error.code, error)
"""
    with Home():
        said = subprocess.check_output(python_on(platform, code), text=True)
    assert said.startswith("linux_needed") and hint in said


@pytest.mark.parametrize(("platform", "hint"), HINTS)
@pytest.mark.parametrize("command", ["ls", "setup", "doctor", "serve", "daemon install", "daemon status"])
def test_a_command_says_how_to_get_linux(platform, hint, command):
    with Home() as home:
        argv = [*python_on(platform, "from torpor.cli import main; main()"), *command.split()]
        done = subprocess.run(argv, capture_output=True, text=True)
        assert not home.path.exists()
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and hint in line and line.endswith("[linux_needed]")


def test_importing_the_sdk_loads_none_of_the_servers_libraries():
    code = "from torpor import *; import sys; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"fastapi", "uvicorn", "uvloop", "sqlalchemy", "alembic", "obstore", "cryptography"}


def test_the_library_that_windows_lacks_is_asked_for_only_on_linux():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (uvloop,) = (each for each in project["dependencies"] if each.startswith("uvloop"))
    assert uvloop.endswith("sys_platform == 'linux'")
