"""Checks of what `--runtime microvm` needs."""

from __future__ import annotations

from torpor.cli.checks import Check, Trial
from torpor.cli.checks.guest import PARTS, cached, try_guest
from torpor.errors import SetupError
from torpor.runtime.microvm import Microvm
from torpor.toolchain.qemu import ensure_qemu


def _accelerator(trial: Trial) -> str:
    runtime = Microvm(trial.home, trial.cache)
    if warning := runtime.warning(runtime.variant()):
        raise SetupError(warning, code="emulated")
    return "KVM; the guest below shows whether it works"


def _guest(trial: Trial) -> str:
    return try_guest(Microvm, trial)


CHECKS = [
    Check("qemu", cached(ensure_qemu), after=("kernel",), runtime="microvm"),
    Check("accelerator", _accelerator, after=("settings",), optional=True, runtime="microvm"),
    Check("microvm guest", _guest, after=(*PARTS, "settings", "qemu"), runtime="microvm"),
]
