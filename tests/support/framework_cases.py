"""Runs a file of pytest cases in the frameworks' environment, against the test's daemon."""

import os
import subprocess
from xml.etree import ElementTree

from support.frameworks import FRAMEWORKS

# The frameworks send no traces, and pytest loads none of their plugins.
QUIET = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
}


def passed_cases(file, folder, select="", **env):
    """Asserts that every selected case passes, with none skipped, and gives their full names."""
    report = folder / "report.xml"
    command = [FRAMEWORKS / "python", "-m", "pytest", file, "-q", "--tb=short", f"--junitxml={report}"]
    command += ["-c", os.devnull, f"--rootdir={file.parent}", "--noconftest", "--import-mode=importlib"]
    command += [
        "-p",
        "no:cacheprovider",
        "-p",
        "pytest_asyncio.plugin",
        "--asyncio-mode=auto",
        f"--basetemp={folder}/tmp",
    ]
    command += ["-p", "pytest_socket", "--allow-hosts=127.0.0.0/8", "--allow-unix-socket"]
    command += ["-k", select, "--disable-warnings"]
    env = os.environ | QUIET | env | {"XDG_STATE_HOME": str(folder)}  # the OpenAI SDK keeps snapshots there
    assert subprocess.run(command, cwd=folder, env=env, timeout=280).returncode == 0
    results = ElementTree.parse(report)
    assert results.find(".//skipped") is None
    return [f"{case.get('classname')}.{case.get('name')}" for case in results.iter("testcase")]
