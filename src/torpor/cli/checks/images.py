"""The check for skopeo, which only pulls from a registry need."""

from __future__ import annotations

import subprocess

from torpor.cli.checks import Check, CheckContext
from torpor.errors import SetupError
from torpor.toolchain import ensure_program
from torpor.toolchain.programs import install_command


def _skopeo(context: CheckContext) -> str:
    skopeo = ensure_program(context.cache, "skopeo", context.progress)
    ran = subprocess.run([skopeo, "--version"], capture_output=True, text=True, timeout=60)
    if ran.returncode:
        message = f"{skopeo}, which pulls from registries, does not start; run: {install_command('skopeo')}"
        raise SetupError(message, code="no_skopeo")
    return ran.stdout.strip()


# It offers no fix to run, since `setup --yes` must not need root for what sandboxes can do without.
CHECKS = [Check("skopeo", _skopeo, after=("kernel",), optional=True, fix=lambda code: None)]
