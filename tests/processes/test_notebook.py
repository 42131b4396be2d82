"""`run_code` on an image that has IPython."""

import subprocess
import sys

import pytest
from support.homes import Home
from support.waiting import until

from torpor import Sandbox, config, toolchain

pytestmark = pytest.mark.slow

PACKAGES = ("bash", "procps", "python3", "python3-pip", "python3-ipython")
PACKAGES += ("python3-numpy", "python3-pandas", "python3-matplotlib")
DAEMON = """
import pathlib, sys
from torpor.core.feature import Feature
from torpor.daemon.server import run
from torpor.images.model import ImageInfo

class Offer(Feature):
    async def find_image(self, project_id, name):
        return ImageInfo(name=name, digest=sys.argv[2], user="user"), pathlib.Path(sys.argv[1])

run(log_file=True)
"""


@pytest.fixture(scope="module")
def notebook(shared_home):
    image = toolchain.build_debian_image(config.cache(), "ipython", PACKAGES)
    with Home(like=shared_home, TORPOR_POOL_SIZE="0") as home:
        daemon = subprocess.Popen([sys.executable, "-c", DAEMON, image.path, image.digest])
        try:
            until(lambda: home.pid or daemon.poll() is not None, seconds=180)
            assert daemon.poll() is None
            yield Sandbox.create("ipython")
        finally:
            daemon.kill()
            daemon.wait()


def test_cells_and_errors(notebook):
    ran = notebook.run_code("x = 41; x + 1")
    assert (ran.text, ran.stdout, ran.stderr) == ("42", "", "")
    ran = notebook.run_code("print('a')\n1 / 0")
    assert (ran.stdout, ran.error.name) == ("a\n", "ZeroDivisionError") and "1 / 0" in ran.error.traceback
    names = {"1 +": "SyntaxError", "raise SystemExit": "SystemExit", "%nothing": "UsageError"}
    assert {code: notebook.run_code(code).error.name for code in names} == names
    for code in ("while True: pass", "!sleep 999"):
        assert notebook.run_code(code, timeout=1).error.name == "TimeoutError"
    assert notebook.run_code("x").text == "41"
    assert notebook.run_code("x", "other").error.name == "NameError"


def test_a_table_comes_as_html(notebook):
    table = notebook.run_code("import pandas; pandas.DataFrame({'a': [7]})").results[0]
    assert "<td>7</td>" in table.html and table.is_main_result


def test_shell_escapes(notebook):
    assert notebook.run_code("word = 'hi'\n!echo {word}").stdout == "hi\n"
    assert notebook.run_code("!pip --version").stdout.startswith("pip ")


def test_numpy_is_reseeded_in_a_new_sandbox_only(notebook):
    notebook.run_code("import numpy; numpy.random.seed(1)")
    copies = [*notebook.fork(), Sandbox.create(checkpoint=notebook.checkpoint().id)]
    own, fork, fresh = (each.run_code("numpy.random.rand()").text for each in (notebook, *copies))
    assert own == fork != fresh
