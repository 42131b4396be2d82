"""Checks of what `--runtime microvm` needs."""

from __future__ import annotations

from torpor.cli.checks import Check, CheckContext
from torpor.cli.checks.guest import PARTS, cached, try_guest
from torpor.errors import SetupError
from torpor.runtime.microvm import Microvm
from torpor.toolchain.qemu import ensure_qemu


def _qemu(context: CheckContext) -> str:
    return cached(lambda cache, progress: ensure_qemu(cache, progress, context.effort))(context)


def _accelerator(context: CheckContext) -> str:
    runtime = Microvm(context.home, context.cache)
    if warning := runtime.warning(runtime.variant()):
        raise SetupError(warning, code="emulated")
    return "KVM; the guest below shows whether it works"


def _guest(context: CheckContext) -> str:
    return try_guest(Microvm, context)


CHECKS = [
    Check("qemu", _qemu, after=("kernel",), runtime="microvm"),
    Check("accelerator", _accelerator, after=("settings",), optional=True, runtime="microvm"),
    Check("microvm guest", _guest, after=(*PARTS, "settings", "qemu"), runtime="microvm"),
]
