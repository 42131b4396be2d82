"""What `pip install` gets. Every other test runs from the checkout, with the development tools beside it."""

import ast
import importlib.metadata
import os
import re
import subprocess
import sys

from support.generated import ROOT

SOURCE = ROOT / "src"
# The extras' packages, by the name that imports them. They are not installed beside these tests.
EXTRAS = {
    "agents": "openai-agents",
    "deepagents": "deepagents",
    "harbor": "harbor",
    "inspect_ai": "inspect-ai",
}


def files(top):
    found = (path for path in (top / "torpor").rglob("*") if path.is_file())
    return {str(path.relative_to(top)) for path in found if "__pycache__" not in path.parts}


def test_it_holds_every_file_of_the_package(installed):
    assert files(installed) == files(SOURCE) >= {"torpor/py.typed", "torpor/console/assets/page.html"}
    assert list(installed.glob("*.dist-info/licenses/LICENSE"))


def test_all_that_the_host_imports_is_declared(installed):
    def normal(requirement):
        return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")

    (info,) = installed.glob("*.dist-info")
    declared = set(map(normal, importlib.metadata.Distribution.at(info).requires))
    imported = set()
    for path in (SOURCE / "torpor").rglob("*.py"):
        if "guest" not in path.relative_to(SOURCE).parts:
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    names = (
                        [node.module] if isinstance(node, ast.ImportFrom) else [n.name for n in node.names]
                    )
                    imported |= {name.partition(".")[0] for name in names}
    providers = importlib.metadata.packages_distributions() | {name: [of] for name, of in EXTRAS.items()}
    missing = {name for name in imported if not declared & set(map(normal, providers.get(name, ())))}
    assert missing - sys.stdlib_module_names - {"torpor"} == set()


def test_a_sandbox_runs_from_it(installed, new_home, tmp_path):
    home = new_home(PYTHONPATH=str(installed))
    assert home.cli("run", "--", "echo", "hello", cwd=tmp_path).stdout == "hello\n"
    where = subprocess.check_output(
        [sys.executable, "-c", "import torpor; print(torpor.__file__)"], cwd=tmp_path
    )
    assert os.fsdecode(where).startswith(str(installed))
