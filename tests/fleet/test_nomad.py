"""`torpor fleet up`, which runs the shipped job under a real Nomad."""

import json
import os
import signal
import subprocess

import httpx
import pytest
from support.counter import add, start_counter
from support.homes import TORPOR, Home, kill
from support.waiting import until

from torpor import Sandbox, wire

pytestmark = pytest.mark.slow


@pytest.mark.long
def test_nomad_runs_three_hosts_and_restarts_a_killed_one(services, monkeypatch):
    with Home(TORPOR_POOL_SIZE="0") as home:
        home.root.chmod(0o711)
        argv = [*TORPOR, "fleet", "up", "--json", "--dir", home.path]
        with (
            subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as fleet,
            monkeypatch.context() as patch,
        ):
            try:
                for name, value in json.loads(fleet.stdout.readline()).items():
                    patch.setenv(name, value)
                assert [host["state"] for host in home.json("hosts")] == ["up"] * 3
                with pytest.raises(
                    httpx.TransportError
                ):  # it wants a certificate even for what takes no token
                    httpx.get(f"{os.environ['NOMAD_ADDR']}/v1/status/leader", verify=False, trust_env=False)
                _, who = start_counter(sandbox := Sandbox.create())
                owner = home.path / sandbox.pause().host
                kill(former := wire.daemon_pid(owner))
                until(lambda: wire.daemon_pid(owner) not in (None, former), 120)
                sandbox.resume()
                assert add(sandbox, 1) == (1, who)
                sandbox.terminate()
            finally:
                fleet.send_signal(signal.SIGINT)
        assert fleet.returncode == 0 and not any(map(wire.daemon_pid, home.path.glob("host-*")))
