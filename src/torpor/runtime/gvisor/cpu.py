"""The portable set of CPU features, which lets a guest's memory be restored on an unlike host."""

from __future__ import annotations

import functools
import json
from pathlib import Path
from typing import Annotated, Literal

from torpor import config
from torpor.runtime.base import DETAILS
from torpor.settings import ANY_CASE, Section
from torpor.toolchain.runsc.builds import Build

PORTABLE = "portable"
ANNOTATION = "dev.gvisor.internal.cpufeatures"

# x86-64-v3 with AES, which Intel's Skylake, AMD's Zen and all their successors have. Without xsavec, glibc
# would save a later host's wider registers into room that it measured on the first.
FEATURES = (
    *("fpu", "tsc", "cx8", "cx16", "cmov", "clflush", "mmx", "fxsr", "syscall", "nx", "lm", "lahf_lm"),
    *("sse", "sse2", "pni", "ssse3", "sse4_1", "sse4_2", "popcnt", "abm", "movbe", "bmi1", "bmi2", "adx"),
    *("avx", "avx2", "fma", "f16c", "xsave", "osxsave", "xsaveopt", "xsavec", "xgetbv1"),
    *("aes", "pclmulqdq", "rdrand", "rdtscp", "fsgsbase"),
)
_SINCE = "20250820"


class CpuSettings(Section):
    cpu_features: Annotated[Literal["auto", "host", "portable"], ANY_CASE] = "auto"


def wanted() -> bool:
    chosen = CpuSettings.load().cpu_features
    return chosen == PORTABLE or (chosen == "auto" and config.text("database_url") is not None)


def can_hide(build: Build) -> bool:
    """Whether programs can be kept from seeing the other features. That takes a CPU that traps CPUID."""
    return build.is_at_least(_SINCE) and _traps_cpuid()


@functools.cache
def _traps_cpuid() -> bool:
    with Path("/proc/cpuinfo").open() as file:
        return "cpuid_fault" in next((line for line in file if line.startswith("flags")), "").split()


def mark(folder: Path, *, portable: bool) -> None:
    """Note in an instance's or a checkpoint's folder whether its guest has seen only these features."""
    if portable:
        (folder / DETAILS).write_text(json.dumps({"cpu_features": FEATURES}))
    else:
        (folder / DETAILS).unlink(missing_ok=True)


def is_marked(folder: Path) -> bool:
    return (folder / DETAILS).exists()
