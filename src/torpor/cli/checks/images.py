"""The check for skopeo, which only pulls from a registry need."""

from __future__ import annotations

import shutil
import subprocess

from torpor.cli.checks import Check, CheckContext
from torpor.errors import SetupError
from torpor.toolchain.programs import install_command


def _skopeo(context: CheckContext) -> str:
    if skopeo := shutil.which("skopeo"):
        ran = subprocess.run([skopeo, "--version"], capture_output=True, text=True, timeout=60)
        if ran.returncode == 0:
            return ran.stdout.strip()
    message = f"only pulls from a registry need skopeo; to have them, run: {install_command('skopeo')}"
    raise SetupError(message, code="no_skopeo")


# It offers no fix to run, since `setup --yes` must not need root for what most hosts never use.
CHECKS = [Check("skopeo", _skopeo, optional=True, fix=lambda code: None)]
