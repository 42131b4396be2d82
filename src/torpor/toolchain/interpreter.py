"""The guest agent's own CPython, which needs nothing from the image that it runs beside."""

from __future__ import annotations

import shutil
from pathlib import Path

from torpor.toolchain import debian
from torpor.toolchain.cache import Artifact, Progress, ensure, key_for, remove, silent
from torpor.toolchain.process import run

_RECIPE = 1
_MOUNT = "/.torpor/python"
_PACKAGES = (
    *("python3.11-minimal", "libpython3.11-minimal", "libpython3.11-stdlib"),
    *("libc6", "libgcc-s1", "libexpat1", "zlib1g", "libffi8", "libbz2-1.0", "liblzma5"),
    *("patchelf", "libstdc++6"),
)
# glibc loads libgcc_s by name when a thread exits.
_LIBRARIES = (
    *("libc.so.6", "libm.so.6", "libgcc_s.so.1", "libexpat.so.1", "libz.so.1"),
    *("libffi.so.8", "libbz2.so.1.0", "liblzma.so.5"),
)
# OpenSSL is left out: asyncio would load it into every guest, and hashlib has its own algorithms.
_EXTENSIONS = (
    *("_asyncio", "_bz2", "_contextvars", "_ctypes", "_decimal", "_json", "_lzma", "_queue", "_typing"),
    *("_multibytecodec", "mmap", "resource", "termios"),
)
_UNUSED = ("test", "pydoc_data", "ensurepip", "venv", "curses", "dbm", "sqlite3", "sitecustomize.py")

# Run by the new interpreter, since bytecode belongs to one version of Python.
_COMPILE = """
import pathlib, py_compile, sys, zipfile
source, target, shown = pathlib.Path(sys.argv[1]), sys.argv[2], sys.argv[3]
with zipfile.ZipFile(target, "w") as archive:
    for path in sorted(source.rglob("*.py")):
        name = path.relative_to(source)
        compiled = py_compile.compile(
            path, f"{path}c", f"{shown}/{name}", doraise=True,
            invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH,
        )
        archive.writestr(zipfile.ZipInfo(f"{name}c"), pathlib.Path(compiled).read_bytes())
"""


def ensure_interpreter(cache: Path, progress: Progress | None = None) -> Artifact:
    """A folder in which, once it is mounted at /.torpor/python, `bin/python3 -IS` runs CPython 3.11."""
    report = progress or silent
    key = key_for("interpreter", _RECIPE, debian.machine().debian)
    return ensure(cache, key, lambda work: _build(work, report), report)


def _build(work: Path, progress: Progress) -> Path:
    tree, result = work / "tree", work / "python"
    archive = debian.Archive(progress)
    archive.unpack(archive.select(_PACKAGES), tree)
    progress("assembling the agent's interpreter")
    _copy_binaries(tree, result)
    _compile_library(tree, result)
    for path in (result, *result.rglob("*")):
        path.chmod(0o755)
    return result


def _copy_binaries(tree: Path, result: Path) -> None:
    extensions = result / "lib/python3.11/lib-dynload"
    extensions.mkdir(parents=True)
    for path in (tree / "usr/lib/python3.11/lib-dynload").iterdir():
        if path.name.partition(".")[0] in _EXTENSIONS:
            shutil.copyfile(path, extensions / path.name)
    loader = debian.machine().loader
    for name in (loader, *_LIBRARIES):
        source = next(folder / name for folder in debian.library_folders(tree) if (folder / name).exists())
        shutil.copyfile(source, result / "lib" / name)
    python = result / "bin/python3"
    python.parent.mkdir()
    shutil.copyfile(tree / "usr/bin/python3.11", python)
    # DT_RPATH, unlike DT_RUNPATH, comes before LD_LIBRARY_PATH and also serves the extension modules.
    patchelf = debian.command_in(tree, "usr/bin/patchelf")
    run("patch the interpreter", [*patchelf, "--set-interpreter", f"{_MOUNT}/lib/{loader}", python])
    run("patch the interpreter", [*patchelf, "--force-rpath", "--set-rpath", f"{_MOUNT}/lib", python])


def _compile_library(tree: Path, result: Path) -> None:
    """Compile the standard library into one zip file. Each file that a guest opens costs a host call."""
    source = tree / "usr/lib/python3.11"
    for name in _UNUSED:
        remove(source / name)
    python = debian.command_in(tree, "usr/bin/python3.11")
    arguments: list[str | Path] = [source, result / "lib/python311.zip", f"{_MOUNT}/lib/python3.11"]
    run(
        "compile the standard library",
        [*python, "-SB", "-c", _COMPILE, *arguments],
        env={"PYTHONHASHSEED": "0"},
    )
    # Python finds its prefix by this landmark.
    shutil.copyfile(source / "os.py", result / "lib/python3.11/os.py")
