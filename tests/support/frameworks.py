"""Running agent frameworks from their own environment, with no host but loopback."""

import contextlib
import os
import subprocess
import textwrap
from pathlib import Path
from xml.etree import ElementTree

from torpor import Group, Sandbox

FRAMEWORKS = Path(__file__).parents[2] / ".venv/frameworks/bin"
INTEGRATIONS = Path(__file__).parents[1] / "integrations"
_QUIET = {
    "HARBOR_TELEMETRY": "off",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "INSPECT_DISPLAY": "none",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
}


@contextlib.contextmanager
def offline(folder, *libraries):
    """Yield a framework's variables, with `libraries` on its path. It must dial no other host."""
    (dialled := folder / "dialled").touch()
    dropped = ("_PROXY", "XDG_DATA_HOME", "XDG_CACHE_HOME", "XDG_STATE_HOME")
    yield {name: value for name, value in os.environ.items() if not name.upper().endswith(dropped)} | {
        **_QUIET,
        "PATH": f"{FRAMEWORKS}:{os.environ['PATH']}",
        "HOME": str(folder),
        "PYTHONPATH": ":".join(map(str, (INTEGRATIONS / "offline", INTEGRATIONS.parent, *libraries))),
        "DIALLED": str(dialled),
    }
    assert dialled.read_text() == ""


@contextlib.contextmanager
def leaving_nothing():
    before = {*Group.list(), *Sandbox.list()}
    yield
    assert {*Group.list(), *Sandbox.list()} == before


def passed_cases(file, folder, select="", libraries=()):
    """Run a file of tests that import a framework, in one pytest. Returns their names if all have passed."""
    report = folder / "report.xml"
    command = [FRAMEWORKS / "pytest", INTEGRATIONS / file, "-k", select, "-q", "--tb=short"]
    command += ["--noconftest", f"-c{os.devnull}", f"--rootdir={INTEGRATIONS}", "--import-mode=importlib"]
    command += ["-pno:cacheprovider", "-pno:logging", "-ppytest_asyncio.plugin", "--asyncio-mode=auto"]
    command += [f"--basetemp={folder / 'cases'}", f"--junitxml={report}", "--disable-warnings"]
    command += ["-oasyncio_default_fixture_loop_scope=function"]
    with offline(folder, *libraries) as env:
        assert subprocess.run(command, cwd=folder, env=env, timeout=840).returncode == 0
    results = ElementTree.parse(report)
    assert results.find(".//skipped") is None
    return [case.get("name") for case in results.iter("testcase")]


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text).lstrip("\n"))
    return folder
