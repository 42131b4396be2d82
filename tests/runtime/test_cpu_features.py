"""The portable set of CPU features."""

from pathlib import Path

import pytest
from support import gvisor
from support.commands import out

from torpor import Sandbox
from torpor.checkpoints import manifest
from torpor.checkpoints.sealing import Sealer
from torpor.features.fleet.replication import _cpu_needed
from torpor.runtime.gvisor import cpu

# glibc lists the levels of x86-64 that it finds with CPUID.
LEVELS = "/lib64/ld-linux-x86-64.so.2 --help | grep -o 'x86-64-v. (supported'"


@pytest.mark.parametrize(
    ("setting", "fleet", "portable"),
    [("", "", False), ("", "postgresql://", True), (" Host", "postgresql://", False)],
)
def test_it_is_the_default_in_a_fleet(monkeypatch, setting, fleet, portable):
    monkeypatch.setenv("TORPOR_CPU_FEATURES", setting)
    monkeypatch.setenv("TORPOR_DATABASE_URL", fleet)
    assert cpu.wanted() is portable


@pytest.mark.parametrize("portable", [False, True])
def test_a_checkpoint_needs_only_what_its_guest_has_seen(tmp_path, monkeypatch, portable):
    monkeypatch.setattr(manifest, "cpu_features", lambda: ["avx2", "avx512f"])
    (folder := tmp_path / "saved").mkdir()
    cpu.mark(folder, portable=portable)
    made = Sealer(folder).finish(runtime="gvisor", memory=True, artifacts={}).manifest
    assert made.cpu_features == _cpu_needed(folder)[1:] == (["avx2"] if portable else ["avx2", "avx512f"])


def test_a_checkpoint_claims_it_only_where_the_rest_is_really_hidden(new_home):
    home, flags = new_home(TORPOR_CPU_FEATURES="portable"), Path("/proc/cpuinfo").read_text().split()
    hidden = gvisor.is_recent() and "cpuid_fault" in flags
    (fork,) = Sandbox.create().fork()
    home.kill_daemon()
    saved = manifest.parse((home.path / "checkpoints" / fork.checkpoint().id / manifest.NAME).read_bytes())
    assert saved.cpu_features == [
        each for each in manifest.cpu_features() if each in cpu.FEATURES or not hidden
    ]
    assert ("x86-64-v4" in out(fork, LEVELS)) == ("avx512vl" in flags and not hidden)
