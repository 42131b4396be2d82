"""Running Inspect and Harbor from the frameworks' environment, with no host but loopback."""

import contextlib
import os
import subprocess
import textwrap
from pathlib import Path

from support.frameworks import FRAMEWORKS
from torpor import Group, Sandbox

INTEGRATIONS = Path(__file__).parents[1] / "integrations"


@contextlib.contextmanager
def offline(folder):
    """Yield a framework's variables. On exit, it must have dialled no other host, and left nothing behind."""
    before, dialled = {*Group.list(), *Sandbox.list()}, folder / "dialled"
    dialled.touch()
    dropped = ("_PROXY", "XDG_DATA_HOME", "XDG_CACHE_HOME")
    yield {name: value for name, value in os.environ.items() if not name.upper().endswith(dropped)} | {
        "PATH": f"{FRAMEWORKS}:{os.environ['PATH']}",
        "HOME": str(folder),
        "PYTHONPATH": f"{INTEGRATIONS / 'offline'}:{INTEGRATIONS.parent}",
        "DIALLED": str(dialled),
        "HARBOR_TELEMETRY": "off",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    }
    assert dialled.read_text() == ""
    assert {*Group.list(), *Sandbox.list()} == before


def run_cases(file, folder):
    """Run a file of tests that import a framework, in one pytest of the frameworks' environment."""
    options = ["--noconftest", "-c/dev/null", "-pno:cacheprovider", "-pno:logging", "--tb=short"]
    command = [FRAMEWORKS / "pytest", *options, f"--basetemp={folder / 'cases'}", INTEGRATIONS / file]
    with offline(folder) as env:
        env |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "INSPECT_DISPLAY": "none"}
        exit_code = subprocess.run(command, cwd=folder, env=env, timeout=280).returncode
        assert exit_code == 0


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text).lstrip("\n"))
    return folder
