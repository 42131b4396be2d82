"""`torpor ssh-config`, as OpenSSH reads what it writes."""

import codecs
import os
import subprocess
import sys

import pytest
from support.homes import TORPOR
from support.waiting import refused

from torpor.ssh import config

pytestmark = pytest.mark.slow

OWN = b"Port 2222\n# caf\xe9\nHost work\n    User me\nHost *\n    User other\n    ProxyJump gate"


def options(path, host):
    lines = subprocess.check_output(["ssh", "-G", "-T", "-F", path, host], text=True).splitlines()
    return dict(line.split(" ", 1) for line in lines)


def test_the_command_prints_the_block_or_installs_it(tmp_path):
    def run(*arguments):
        env = os.environ | {"HOME": str(tmp_path)}
        return subprocess.check_output([*TORPOR, "ssh-config", *arguments], env=env, text=True)

    assert (printed := run()).startswith("Host *.torpor ") and not list(tmp_path.iterdir())
    run("--install")
    assert printed in (path := tmp_path / ".ssh/config").read_text()
    assert [each.stat().st_mode & 0o777 for each in (path.parent, path)] == [0o700, 0o600]


@pytest.mark.parametrize("own", [OWN, OWN.replace(b"\n", b"\r\n"), codecs.BOM_UTF8 + OWN])
def test_the_users_own_hosts_keep_their_options(tmp_path, own):
    (clean := tmp_path / "clean").write_bytes(OWN)
    (target := tmp_path / "dotfile").write_bytes(own)
    target.chmod(0o640)
    (path := tmp_path / "config").symlink_to(target)
    assert config.install(path) and not config.install(path)
    assert path.is_symlink() and target.stat().st_mode & 0o777 == 0o640
    assert target.read_bytes().endswith(own.removeprefix(codecs.BOM_UTF8))
    for host in ("work", "elsewhere"):
        assert options(path, host) == options(clean, host)
    ours = options(path, "a.torpor")
    assert ours["user"] == "default" and "ssh-proxy" in ours["proxycommand"] and "proxyjump" not in ours


def test_a_block_is_replaced_where_it_stands(tmp_path, monkeypatch):
    config.install(path := tmp_path / "config")
    path.write_text(f"Host a.torpor\n    User root\n{path.read_text()}Port 2222\n")
    former, python = path.read_text(), sys.executable
    monkeypatch.setattr(sys, "executable", "/new place/100%/python")
    assert config.install(path)
    assert path.read_text() == former.replace(python, "'/new place/100%%/python'")
    assert options(path, "a.torpor")["user"] == "root"


@pytest.mark.parametrize(
    "damage", [lambda text: text.encode("utf-16"), lambda text: text.replace("# End", "# The end").encode()]
)
def test_a_file_that_cannot_be_changed_safely_is_left_alone(tmp_path, damage):
    config.install(path := tmp_path / "config")
    path.write_bytes(damaged := damage(f"{path.read_text()}Host work\n"))
    with refused("ssh_config_invalid"):
        config.install(path)
    assert path.read_bytes() == damaged and list(tmp_path.iterdir()) == [path]
