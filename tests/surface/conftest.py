import importlib.metadata
import subprocess
import venv
import zipfile

import pytest
from hatchling.builders.sdist import SdistBuilder
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement
from support.generated import ROOT


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """The wheel, built from the source archive as `uv build` does, and unpacked."""
    folder = tmp_path_factory.mktemp("wheel")
    (sdist,) = SdistBuilder(str(ROOT)).build(directory=str(folder))
    subprocess.run(
        ["tar", "-xf", sdist, "--one-top-level=source", "--strip-components=1"], cwd=folder, check=True
    )
    (wheel,) = WheelBuilder(str(folder / "source")).build(directory=str(folder))
    zipfile.ZipFile(wheel).extractall(folder / "site")
    return folder / "site"


def _needed_on_macos(distribution, extras=()):
    """The distributions that an installer would add for this one, at the versions that the tests have."""
    for wanted in map(Requirement, distribution.requires or ()):
        systems = (
            {"sys_platform": "darwin", "platform_system": "Darwin", "extra": each} for each in ("", *extras)
        )
        if wanted.marker is None or any(map(wanted.marker.evaluate, systems)):
            yield (found := importlib.metadata.distribution(wanted.name))
            yield from _needed_on_macos(found, wanted.extras)


@pytest.fixture(scope="session")
def client_python(installed, tmp_path_factory):
    """The Python of an environment that has the wheel and what it needs on macOS, and nothing else."""
    folder = tmp_path_factory.mktemp("client")
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/python*/site-packages")
    (info,) = installed.glob("*.dist-info")
    entries = set(installed.iterdir())
    for each in {
        each.name: each for each in _needed_on_macos(importlib.metadata.Distribution.at(info))
    }.values():
        entries |= set(map(each.locate_file, {file.parts[0] for file in each.files} - {"..", "__pycache__"}))
    for entry in entries:
        (site / entry.name).symlink_to(entry)
    return folder / "bin/python"
