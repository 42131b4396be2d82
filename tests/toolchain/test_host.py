import os
import subprocess
import sys
from pathlib import Path

import pytest

from torpor import config
from torpor.errors import SetupError
from torpor.toolchain import host, make_erofs, programs


def test_a_host_without_user_namespaces_gets_the_sysctl_that_allows_them():
    # The limit belongs to the namespace made here, so the host's own is untouched.
    script = 'echo 0 > /proc/sys/user/max_user_namespaces && exec "$0" -c "$1"'
    probe = "from torpor.toolchain import host; host.try_user_namespaces()"
    command = ["unshare", "--map-root-user", "sh", "-c", script, sys.executable, probe]
    assert (
        "Run: sudo sysctl user.max_user_namespaces=65536"
        in subprocess.run(command, capture_output=True, text=True).stderr
    )


def test_the_apparmor_fix_installs_a_profile_for_this_python(tmp_path, monkeypatch):
    (tmp_path / "kernel").mkdir()
    (tmp_path / "kernel/apparmor_restrict_unprivileged_userns").write_text("1\n")
    (tmp_path / "python").symlink_to("it's [my] python")
    monkeypatch.setattr(host, "_SYSCTL", tmp_path)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    pretend = 'sudo() { echo "$*"; if [ "$1" = tee ]; then cat; fi; }'
    command = ["sh", "-c", f"{pretend}; {host.fix_command('no_user_namespaces')}"]
    tee, *profile, load = subprocess.check_output(command, text=True).splitlines()
    file = Path(tee.removeprefix("tee "))
    assert (file.parent, load) == (Path("/etc/apparmor.d"), f"apparmor_parser -r {file}")
    attachment = f'profile {file.name} "{tmp_path}/it\'s \\[my\\] python" flags=(unconfined) {{'
    assert profile == ["abi <abi/4.0>,", attachment, "  userns,", "}"]


@pytest.mark.parametrize(("probe", "module"), [(host.try_veth, "veth"), (host.try_nftables, "nf_tables")])
def test_a_failed_network_probe_names_the_modules(probe, module):
    with pytest.raises(SetupError, match=f"Run: sudo modprobe -a {module}"):
        probe(Path("/bin/false"))


@pytest.mark.slow
@pytest.mark.parametrize("name", programs.PROGRAMS)
@pytest.mark.long
def test_a_program_that_the_host_lacks_is_fetched_and_works(name, tmp_path, monkeypatch):
    monkeypatch.setattr(programs, "on_host", lambda _name: None)
    program = programs.ensure_program(config.cache(), name)
    assert program.is_relative_to(config.cache())
    if name == "mkfs.erofs":
        (tmp_path / "tree").mkdir()
        make_erofs(config.cache(), tmp_path / "tree", tmp_path / "image")
        assert (tmp_path / "image").read_bytes()[1024:1028] == b"\xe2\xe1\xf5\xe0"
    elif maker := {"nsenter": b"util-linux", "skopeo": b"skopeo"}.get(name):
        assert maker in subprocess.check_output([program, "--version"], env={})
    else:
        {"ip": host.try_veth, "nft": host.try_nftables}[name](program)


def test_mount_points_never_follow_a_link_out_of_the_tree(tmp_path):
    (tmp_path / "tree").mkdir()
    (tmp_path / "outside").mkdir(mode=0o700)
    for name in (".torpor", "tmp"):
        (tmp_path / "tree" / name).symlink_to(tmp_path / "outside")
    make_erofs(config.cache(), tmp_path / "tree", tmp_path / "image")
    assert (os.listdir(tmp_path / "outside"), (tmp_path / "outside").stat().st_mode & 0o7777) == ([], 0o700)
    assert (tmp_path / "tree/.torpor/python").is_dir()
