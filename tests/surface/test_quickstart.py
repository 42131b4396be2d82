"""Follow docs/quickstart.md as a reader would, and compare what is printed with what the page shows.

The page's Python blocks are saved under the names that it gives them, and its `console` blocks are run.
Its one `sh` block is the installation, for which the tests' own environment stands in.
"""

import re
import shlex
import subprocess
import sys
import time

from support import forkserver
from support.generated import ROOT
from support.homes import TORPOR

from torpor import Approval, Sandbox

PAGE = (ROOT / "docs/quickstart.md").read_text()
PROGRAMS = {"torpor": TORPOR, "python": [sys.executable]}
ID = re.compile(r"\b(?:(?:sb|ap)[a-z2-7]{14}|p[0-9a-f]{20})\b")
TIME = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d")


def assert_as_shown(printed, shown, ids):
    """Compare the two, apart from ids, times and lines left out as `...`. `ids` learns the real ids."""
    for on_the_page, real in zip(ID.findall(shown), ID.findall(printed), strict=False):
        ids.setdefault(on_the_page, real)
    expected = TIME.sub("TIME", ID.sub(lambda found: ids.get(found[0], found[0]), shown))
    pattern = "(?:.*\n)*".join(map(re.escape, expected.split("...\n")))
    assert re.fullmatch(pattern, TIME.sub("TIME", printed)), f"The page shows:\n{shown}Printed:\n{printed}"


def wait_for_the_question():
    deadline = time.monotonic() + 60
    while not Approval.list():
        assert time.monotonic() < deadline, "the agent did not ask"
        time.sleep(0.1)


def test_the_quickstart_does_what_it_shows(new_home, tmp_path):
    new_home()
    programs = re.findall(r"Save this program as `(.+?)`.*\n\n```python\n((?s:.*?))```", PAGE)
    assert len(programs) == PAGE.count("```python")
    for name, code in programs:
        (tmp_path / name).write_text(code)

    sessions = "".join(re.findall(r"```console\n(.*?)```", PAGE, re.S))
    ids = {}
    for command, shown in re.findall(r"(?m)^\$ (.*)\n((?:[^$].*\n)*)", sessions):
        if command == "torpor approvals":
            wait_for_the_question()
        program, *arguments = shlex.split(ID.sub(lambda found: ids[found[0]], command))
        done = forkserver.run(
            [*PROGRAMS[program], *arguments],
            cwd=tmp_path,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=120,
        )
        assert done.returncode == 0, done.stdout
        assert_as_shown(done.stdout, shown, ids)

    assert [each.status for each in Approval.list(status=None)] == ["approved", "denied"]
    assert Sandbox.list() == []
