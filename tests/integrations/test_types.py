"""`mypy --strict` on the integrations, which need the frameworks' environment."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.frameworks import FRAMEWORKS
from support.generated import ROOT

# Reading all that the frameworks import would take minutes. So mypy reads only these, and the rest is `Any`.
READ = """torpor inspect_ai.util harbor.constants harbor.environments harbor.models agents deepagents
    anyio httpx pydantic pydantic_core typing_extensions"""


@pytest.mark.slow
def test_the_integrations_pass_mypy(tmp_path):
    sections = ",".join(f"{name}.*" for name in READ.split())
    (config := tmp_path / "mypy.ini").write_text(f"""
[mypy]
plugins = pydantic.mypy
follow_imports = skip
[mypy-{sections}]
follow_imports = normal
# Harbor has annotations, but no py.typed.
follow_untyped_imports = True
""")
    cache = Path(os.environ["TORPOR_TEST_TOOLS"]) / "mypy-frameworks"
    options = ["--strict", "--config-file", config, "--cache-dir", cache, "--python-version", "3.12"]
    command = [sys.executable, "-m", "mypy", *options, "--python-executable", FRAMEWORKS / "python"]
    done = subprocess.run([*command, "src/torpor/integrations"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
