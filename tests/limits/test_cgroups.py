"""v2 is checked against folders that stand in for the kernel's. `tests/host` has the real thing."""

import os

import pytest
from support.ordinary import OrdinaryHome

from torpor import Sandbox
from torpor.runtime import cgroups
from torpor.runtime.cgroups import Cgroup, CgroupFolder


@pytest.fixture
def v2(tmp_path, monkeypatch):
    """The process is in /slice/app, and the slice hands its controllers down."""
    monkeypatch.delenv("TORPOR_LIMITS", raising=False)
    for name, handed_down in (("", "cpu memory"), ("slice", "cpu memory"), ("slice/app", "")):
        (group := tmp_path / "tree" / name).mkdir()
        (group / "cgroup.controllers").write_text("cpu memory pids")
        (group / "cgroup.subtree_control").write_text(handed_down)
        (group / "cgroup.procs").write_text("")
    (tmp_path / "cgroup").write_text("0::/slice/app\n")
    (tmp_path / "mountinfo").write_text(f"30 24 0:26 / {tmp_path}/tree rw shared:4 - cgroup2 cgroup2 rw\n")
    return group


def test_v2_groups_go_only_where_no_restart_or_manager_will_meet_them(v2, tmp_path, monkeypatch):
    def both(folder):
        return dict.fromkeys(("cpu", "memory"), CgroupFolder(2, folder))

    (v2 / "cgroup.procs").write_text(f"1\n{os.getpid()}\n")
    assert cgroups.places(tmp_path) == {}
    (v2 / "cgroup.procs").write_text(f"{os.getpid()}\n")
    assert cgroups.places(tmp_path) == {"cpu": CgroupFolder(2, v2, threaded=True)}
    (tmp_path / "mountinfo").write_text(f"30 24 0:26 /slice/app {v2} rw - cgroup2 cgroup2 rw\n")
    (v2.parent / "cgroup.procs").unlink()  # as in a container, which sees nothing above its own group
    assert cgroups.places(tmp_path) == both(v2)
    monkeypatch.setattr(cgroups, "_delegated", [tmp_path / "tree"])
    assert cgroups.places(tmp_path) == both(tmp_path / "tree")


def test_v2_limits(v2):
    group = Cgroup.make(dict.fromkeys(("cpu", "memory"), CgroupFolder(2, v2)), "a")
    assert group.join_files() == [v2 / "torpor-a/cgroup.procs"]
    assert group.limit_cpu(0.25) and group.limit_memory(100 << 20)
    written = {path.name: path.read_text() for path in (v2 / "torpor-a").iterdir()}
    sizes = {"memory.high": str(100 << 20), "memory.max": str(200 << 20), "memory.swap.max": "0"}
    assert written == {"cpu.max": "25000 100000", **sizes}
    for megabytes, stalled in ((90, False), (120, True)):
        (v2 / "torpor-a/memory.current").write_text(str(megabytes << 20))
        assert group.stalled() is stalled


def test_a_limit_above_the_daemon_counts_less_its_caches(v2):
    assert cgroups.memory_left(CgroupFolder(2, v2)) is None
    for name, text in (("max", "1000"), ("current", "900"), ("stat", "anon 600\ninactive_file 300\n")):
        (v2.parent / f"memory.{name}").write_text(text)
    assert cgroups.memory_left(CgroupFolder(2, v2)) == 400


def test_groups_go_with_their_guest_also_after_a_restart(new_home):
    home = new_home()
    sandbox = Sandbox.create()
    groups = [each.folder / f"torpor-{sandbox.info().instance_id}" for each in cgroups.places().values()]
    assert all(group.exists() for group in groups)
    home.kill_daemon()
    sandbox.terminate()
    assert not any(group.exists() for group in groups) and not home.keepers()


def test_doctor_says_which_method_the_daemon_uses(method, monkeypatch):
    expected = "CPU by cgroup v" if cgroups.places() else "CPU by freezing"
    method.start_daemon()
    monkeypatch.setenv("TORPOR_LIMITS", "auto" if method.env["TORPOR_LIMITS"] == "poll" else "poll")
    assert expected in method.cli("doctor", check=False).stdout


def test_limits_hold_for_an_ordinary_user(shared_home):
    with OrdinaryHome(like=shared_home):
        hog = "import time; held = b'x' * (400 << 20); time.sleep(60)"
        assert Sandbox.create(memory_mb=128).exec(["python3", "-c", hog]).exit_code == 137
