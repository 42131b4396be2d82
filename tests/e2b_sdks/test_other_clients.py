"""The other SDKs and the frameworks, each from an environment of its own. See `tests/packages/e2b.sh`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import torpor

pytestmark = pytest.mark.slow

CLIENTS = Path(__file__).parent / "clients"
TOOLS = Path(os.environ.get("TORPOR_TEST_TOOLS", Path.home() / ".cache/torpor-test-tools"))
TOUR = ["ran", "3", "timed out", "text", "note", "paused", "text", "gone"]


def said(*argv):
    done = subprocess.run(argv, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout.splitlines()


def python(name):
    return TOOLS / "e2b" / name / "bin/python"


@pytest.fixture
def interpreter_image(home):
    torpor.Sandbox.create(image="code-interpreter").terminate()


@pytest.fixture
def only_local(monkeypatch):
    for name in ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "OPENAI_AGENTS_DISABLE_TRACING"):
        monkeypatch.setenv(name, "1")


@pytest.mark.parametrize(
    "program", [sys.executable, python("2.45"), python("2.31")], ids=["2.63", "2.45", "2.31"]
)
def test_python_sync_and_async(program):
    assert said(program, CLIENTS / "tour.py") == ["sync", *TOUR]


def test_javascript(tmp_path):
    (tmp_path / "node_modules").symlink_to(TOOLS / "e2b/npm/node_modules")
    lines = said(TOOLS / "conda/bin/node", shutil.copy(CLIENTS / "tour.mjs", tmp_path))
    assert lines == [*TOUR, "42", "NameError", "shell", "stored"]


def test_openai_agents(only_local):
    assert said(python("2.31"), CLIENTS / "with_openai_agents.py") == ["True", "done", "42"]


def test_smolagents(only_local, interpreter_image):
    assert said(python("smolagents"), CLIENTS / "with_smolagents.py")[-1] == "42"
