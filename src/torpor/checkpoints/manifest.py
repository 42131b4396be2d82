"""`manifest.json`: what a checkpoint's folder must hold, and what it needs from a host."""

from __future__ import annotations

import functools
import itertools
import platform
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from torpor.checkpoints.chunks import recipes
from torpor.errors import DamagedError

NAME = "manifest.json"
VERSION = 2

DETAILS = "runtime.json"  # see `torpor.runtime.base.DETAILS`
LAYER = "layer.erofs"  # files that a guest mounts over its image; see `torpor.images.saved`
CHANGES = "files.tar"  # in a checkpoint without memory: the files that a guest unpacks, over any layer

# The instruction sets that a program may have chosen code for when it started.
_INSTRUCTION_SETS = (
    *("sse", "ssse", "avx", "amx", "fma", "f16c", "bmi", "aes", "vaes", "pclmul", "vpclmul", "sha", "gfni"),
    *("popcnt", "abm", "adx", "movbe", "rdrand", "rdseed", "xsave", "fsgsbase", "asimd", "sve", "atomics"),
)

# An import brings a manifest that anyone may have written, and its sizes go to the meter and the quota.
_Size = Annotated[int, Field(ge=0, lt=1 << 48)]
_Name = Annotated[str, Field(pattern=r"^[^./\x00][^/\x00]*$", max_length=255)]


class File(BaseModel):
    size: _Size
    digest: str  # of its recipe, if it is chunked
    chunked: bool = False
    used: _Size | None = None  # the bytes of a mapped file that are in no hole


class Manifest(BaseModel):
    version: int = VERSION
    runtime: str
    memory: bool
    artifacts: dict[str, str]  # the digests of program, image, interpreter and agent
    machine: str
    cpu_features: list[str]
    files: dict[_Name, File]
    details: dict[str, Any] = {}  # the runtime's own, such as the type of its machine

    @property
    def size(self) -> int:
        return sum(file.size if file.used is None else file.used for file in self.files.values())

    def stored(self, folder: Path) -> list[Path]:
        """All that holds the checkpoint in this folder, its manifest last. Flat copies are left out."""
        own = (recipes.stored(folder / n) if file.chunked else [folder / n] for n, file in self.files.items())
        return [*itertools.chain.from_iterable(own), folder / NAME]


class _Versioned(BaseModel):
    version: int


def parse(text: bytes) -> Manifest:
    try:
        if (version := _Versioned.model_validate_json(text).version) > VERSION:
            raise DamagedError(
                f"a newer Torpor wrote this checkpoint (manifest version {version}); upgrade Torpor",
                code="format_too_new",
            )
        return Manifest.model_validate_json(text)
    except ValidationError as error:
        raise DamagedError("the checkpoint's manifest cannot be read", code="checkpoint_damaged") from error


@functools.cache
def cpu_features() -> list[str]:
    with Path("/proc/cpuinfo").open() as file:
        line = next((line for line in file if line.startswith(("flags", "Features"))), "")
    return sorted(flag for flag in line.split() if flag.startswith(_INSTRUCTION_SETS))


def refuse_other_cpu(manifest: Manifest) -> None:
    missing = sorted(set(manifest.cpu_features) - set(cpu_features()))
    if manifest.memory and (missing or manifest.machine != platform.machine()):
        needs = ", ".join(missing[:8]) if manifest.machine == platform.machine() else manifest.machine
        raise DamagedError(
            f"the checkpoint needs a CPU with {needs}; restore it on a host like the one that wrote it",
            code="cpu_mismatch",
        )
