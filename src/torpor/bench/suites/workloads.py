"""What the sandbox itself costs: the same four jobs inside one and on the host.

The material is the source of libraries that Torpor has installed. Only gcc comes from the network, once.
"""

from __future__ import annotations

import functools
import importlib.util
import os
import shutil
import subprocess
import zipfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from torpor import Image, Sandbox
from torpor.bench.measure import Bench, Row, timed

_LIBRARIES = ("h11", "httpx", "rich", "dns", "pydantic", "sqlalchemy")
_WHEEL = "material-1-py3-none-any.whl"
_TEST = """
import json, pathlib, subprocess, tempfile, unittest
class Case(unittest.TestCase):
    def test_files(self):
        with tempfile.TemporaryDirectory() as folder:
            for n in range(20):
                pathlib.Path(folder, str(n)).write_text(json.dumps(list(range(n))))
            found = [json.loads(path.read_text()) for path in pathlib.Path(folder).iterdir()]
        self.assertEqual(sum(map(len, found)), 190)
    def test_arithmetic(self):
        self.assertEqual(sum(n * n for n in range(100_000)), 333328333350000)
    def test_a_program(self):
        self.assertEqual(subprocess.check_output(["expr", "6", "*", "7"]), b"42\\n")
"""
_C_HEAD = "#include <stdio.h>\n#include <stdlib.h>\n#include <string.h>\n"
_C_BODY = 'int f{0}(char *s) {{ int n = 0; while (*s) n = n * 31 + *s++ % {1}; return printf("%d", n); }}\n'
TEST_RUN = "mkdir out && TMPDIR=$PWD/out python3 -B -m unittest discover -qs tests"
_JOBS = {  # the program that the host needs, and the job, which makes `out`
    "git clone": ("git", "git clone -q --no-local repository out"),
    "pip install": ("pip3", f"pip3 install -q --no-index --disable-pip-version-check --target out {_WHEEL}"),
    "a test run": ("python3", TEST_RUN),
    "a compile": ("gcc", "mkdir out && cd out && gcc -O2 -fPIC -shared ../c/*.c -o all.so"),
}
_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"  # the distribution's own programs, as in the image
_COMMIT = "git init -q && git add . && git -c user.name=bench -c user.email=bench commit -qm all"


def lay_out(folder: Path, quick: bool) -> None:
    for name in ("repository", "tests", "c"):
        (folder / name).mkdir(parents=True)
    for name in _LIBRARIES[: 1 if quick else None]:
        spec = importlib.util.find_spec(name)
        assert spec is not None and spec.origin is not None
        unwanted = shutil.ignore_patterns("__pycache__", "*.so")
        shutil.copytree(Path(spec.origin).parent, folder / "repository" / name, ignore=unwanted)
    with zipfile.ZipFile(folder / _WHEEL, "w", zipfile.ZIP_DEFLATED) as wheel:
        for path in sorted((folder / "repository").rglob("*.py")):
            wheel.write(path, path.relative_to(folder / "repository"))
        wheel.writestr("material-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: material\nVersion: 1\n")
        wheel.writestr("material-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("material-1.dist-info/RECORD", "")
    for number in range(2 if quick else 60):
        (folder / "tests" / f"test_{number}.py").write_text(_TEST)
    for number in range(2 if quick else 20):
        bodies = (_C_BODY.format(f"{number}_{each}", each + 3) for each in range(30))
        (folder / "c" / f"{number}.c").write_text(_C_HEAD + "".join(bodies))


def run(bench: Bench) -> Iterator[Row]:
    lay_out(folder := bench.scratch / "work", bench.quick)
    Image.base().apt("gcc", "libc6-dev").build("compiler")
    # As many CPUs as the host's side has.
    with Sandbox.create(image="compiler", cpus=len(os.sched_getaffinity(0))) as sandbox:
        sandbox.files.upload(folder, "work")

        def inside(script: str) -> None:
            sandbox.exec(script, cwd="work", check=True)

        def outside(script: str) -> None:
            env = {"PATH": _PATH, "HOME": str(folder)}
            subprocess.run(["bash", "-c", script], cwd=folder, env=env, check=True, capture_output=True)

        inside(f"cd repository && {_COMMIT}")
        if shutil.which("git", path=_PATH):
            outside(f"cd repository && {_COMMIT}")
        bench.wait_for_pool()
        for name, (program, job) in _JOBS.items():
            sides = (inside, outside) if shutil.which(program, path=_PATH) else (inside,)
            times: list[list[float]] = [[] for _ in sides]
            for _ in range(1 + min(bench.rounds, 5)):  # the first fills the caches
                for side, samples in zip(sides, times, strict=True):
                    side("rm -rf out")
                    samples.append(timed(functools.partial(side, job)))
            on_host = median(times[1][1:]) if outside in sides else None
            yield Row(
                name, times[0][1:], baseline=on_host, target="" if on_host else f"the host has no {program}"
            )
    shutil.rmtree(folder)
