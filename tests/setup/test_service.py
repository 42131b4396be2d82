"""The systemd unit, as systemd itself reads it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.homes import Home

import torpor

pytestmark = pytest.mark.slow

ODD = 'it\'s a "home" 100%h $HOME \\n é; x'


@pytest.mark.parametrize("name", ["plain", ODD])
def test_systemd_reads_back_the_home_and_the_python(name, tmp_path):
    (tmp_path / name).symlink_to(sys.prefix)
    python = tmp_path / name / "bin" / Path(sys.executable).name
    with Home(name, TORPOR_POOL_SIZE="1", TORPOR_API_KEY="a client's") as home:
        subprocess.run([python, "-m", torpor.__name__, "daemon", "install"], check=True)
        unit = home.root / "config/systemd/user/torpor.service"
        assert unit.stat().st_mode & 0o077 == 0
        env = os.environ | {"XDG_RUNTIME_DIR": str(tmp_path), "SYSTEMD_LOG_LEVEL": "debug"}
        read = subprocess.run(["systemd-analyze", "--user", "verify", unit], env=env, capture_output=True)
        assert Path(home.json("daemon", "install")["path"]) == unit
    assert read.returncode == 0, read.stderr.decode()[-2000:]
    lines = [line.strip() for line in read.stdout.decode().splitlines()]
    assert f"Environment: TORPOR_HOME={home.path}" in lines
    assert {"KillMode: process", "Environment: TORPOR_POOL_SIZE=1"} <= set(lines)
    assert not any("a client's" in line for line in lines)
    command = next(line for line in lines if line.startswith("Command Line:") and line.endswith("serve"))
    # systemd shows the command as a shell would take it, and has yet to turn `$$` into `$`.
    words = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {command.partition(': ')[2]}"], text=True)
    assert words.replace("$$", "$").split("\0")[-5:-1] == [str(python), "-m", "torpor", "serve"]
