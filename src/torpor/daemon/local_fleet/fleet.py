"""`torpor fleet up`: the shipped job, under a Nomad agent of its own."""

from __future__ import annotations

import base64
import contextlib
import json
import os
import shutil
import signal
import ssl
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import httpx

from torpor import config, wire
from torpor.daemon.local_fleet import JOB
from torpor.daemon.local_fleet.services import (
    PostgreSQL,
    SeaweedFS,
    Service,
    ensure_secret,
    free_ports,
    program,
)
from torpor.errors import SetupError
from torpor.units import MIB

# Left to itself, an agent asks the clouds' metadata addresses, and looks for Consul, Vault and Docker.
_ONLY_THIS_MACHINE = {
    "fingerprint.denylist": "env_aws,env_gce,env_azure,env_digitalocean,consul,vault",
    "driver.allowlist": "raw_exec",
}
_PASSED_ON = ("PATH", "HOME", "PYTHONPATH", "XDG_CONFIG_HOME", "SSL_CERT_FILE")


class Nomad(Service):
    stop_signal = signal.SIGINT

    def __init__(self, folder: Path, memory_mb: int) -> None:
        shutil.rmtree(folder, ignore_errors=True)  # its ports are new, and it holds nothing that must last
        super().__init__(folder)
        self._others_cgroups = _cgroups()
        self._memory_mb, self._ports = (
            memory_mb,
            dict(zip(("http", "rpc", "serf"), free_ports(3), strict=True)),
        )
        self.variables = {
            "NOMAD_ADDR": f"https://127.0.0.1:{self._ports['http']}",
            "NOMAD_CACERT": str(folder / "nomad-agent-ca.pem"),
            "NOMAD_CLIENT_CERT": str(folder / "global-server-nomad.pem"),
            "NOMAD_CLIENT_KEY": str(folder / "global-server-nomad-key.pem"),
            "NOMAD_TOKEN": str(uuid.uuid4()),
        }

    def start(self) -> None:
        for arguments in (["ca", "create"], ["cert", "create", "-server"]):
            self._run([program("nomad"), "tls", *arguments], env={})
            self.wait_for(lambda: self.process and self.process.wait() == 0, "make its certificates")
        authority, *own = (
            self.variables[f"NOMAD_{each}"] for each in ("CACERT", "CLIENT_CERT", "CLIENT_KEY")
        )
        self._tls = ssl.create_default_context(cafile=authority)
        self._tls.load_cert_chain(own[0], own[1])
        # A token alone would let any user of the machine join as a node, or be the first to ask for one.
        tls = dict.fromkeys(("http", "rpc", "verify_https_client", "verify_server_hostname"), True)
        gossip_key = base64.b64encode(os.urandom(32)).decode()
        client = {
            "enabled": True,
            "network_interface": "lo",
            "max_kill_timeout": "6m",
            "options": _ONLY_THIS_MACHINE,
        }
        client |= {"memory_total_mb": self._memory_mb, "cpu_total_compute": 100_000}
        settings = {
            "data_dir": str(self.folder / "data"),
            "bind_addr": "127.0.0.1",
            "advertise": dict.fromkeys(self._ports, "127.0.0.1"),
            "ports": self._ports,
            "disable_update_check": True,
            "consul": {"auto_advertise": False, "server_auto_join": False, "client_auto_join": False},
            "acl": {"enabled": True},  # or any user of the machine could run programs through it
            "server": {"enabled": True, "bootstrap_expect": 1, "encrypt": gossip_key},
            "tls": {**tls, "ca_file": authority, "cert_file": own[0], "key_file": own[1]},
            "client": client,
            "plugin": {"raw_exec": {"config": {"enabled": True}}},
        }
        (self.folder / "agent.json").write_text(json.dumps(settings))
        # Tasks inherit the agent's environment, where a TORPOR_URL or a TORPOR_HOME would be wrong.
        env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("TORPOR_", "AWS_", "NOMAD_"))
        }
        self._run([program("nomad"), "agent", "-config", "agent.json"], env=env)
        self.wait_for(
            lambda: self.call("POST", "/acl/bootstrap", {"BootstrapSecret": self.variables["NOMAD_TOKEN"]})
        )
        self.wait_for(lambda: any(node["Status"] == "ready" for node in self.call("GET", "/nodes")))

    def call(self, method: str, path: str, body: object = None) -> Any:
        headers = {} if "bootstrap" in path else {"x-nomad-token": self.variables["NOMAD_TOKEN"]}
        url = f"{self.variables['NOMAD_ADDR']}/v1{path}"
        return (
            httpx.request(
                method, url, json=body, headers=headers, verify=self._tls, trust_env=False, timeout=30
            )
            .raise_for_status()
            .json()
        )

    def run_job(self, **variables: object) -> None:
        given = [
            f"-var={name}={value if isinstance(value, str) else json.dumps(value)}"
            for name, value in variables.items()
        ]
        argv = [str(program("nomad")), "job", "run", "-detach", *given, str(JOB)]
        done = subprocess.run(argv, env=self.variables, capture_output=True, text=True)
        if done.returncode:
            raise SetupError(f"Nomad refused the job: {done.stderr or done.stdout}", code="service_failed")

    def stop_job(self) -> None:
        self.call("DELETE", "/job/torpor")
        busy = ("pending", "running")
        self.wait_for(
            lambda: all(each["ClientStatus"] not in busy for each in self.call("GET", "/allocations")), "stop"
        )

    def stop(self, number: signal.Signals | None = None) -> None:
        super().stop(number)
        for line in reversed(Path("/proc/self/mounts").read_text().splitlines()):
            if Path(point := line.split()[1]).is_relative_to(
                self.folder
            ):  # as root, it mounts a task's secrets
                subprocess.run(["umount", "--lazy", point], check=False)
        for top in _cgroups() - self._others_cgroups:
            for path, _, _ in os.walk(top, topdown=False):
                with contextlib.suppress(OSError):
                    os.rmdir(path)


def _cgroups() -> set[Path]:
    """The cgroups that a Nomad agent makes as root and never removes."""
    return {path for pattern in ("nomad.slice", "*/nomad") for path in Path("/sys/fs/cgroup").glob(pattern)}


def _request(home: Path, method: str, path: str, body: object = None) -> Any:
    with (
        wire.short_path(home / wire.SOCKET) as name,
        httpx.Client(transport=httpx.HTTPTransport(uds=name)) as client,
    ):
        return (
            client.request(method, f"http://torpor/v1{path}", json=body, timeout=30).raise_for_status().json()
        )


def run(
    folder: Path | None, count: int, ready: Callable[[dict[str, str]], None], report: Callable[[str], None]
) -> None:
    """Run a fleet of `count` hosts until SIGINT or SIGTERM."""
    for name in ("initdb", "weed", "nomad"):
        program(name)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        if folder is None:
            stack.callback(
                shutil.rmtree, folder := Path(tempfile.mkdtemp(prefix="torpor-fleet-")), ignore_errors=True
            )
        (folder := folder.resolve()).mkdir(parents=True, exist_ok=True)
        folder.chmod(0o711)  # PostgreSQL may run as another user
        report(f"starting PostgreSQL, SeaweedFS and Nomad in {folder}")
        memory_mb = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // MIB
        database = stack.enter_context(PostgreSQL(folder / "postgresql"))
        bucket = stack.enter_context(SeaweedFS(folder / "seaweedfs"))
        nomad = stack.enter_context(Nomad(folder / "nomad", (count + 1) * memory_mb))
        own = (
            "TORPOR_HOME",
            "TORPOR_URL",
            "TORPOR_API_KEY",
            "TORPOR_HOST_NAME",
            "TORPOR_LISTEN",
            "TORPOR_LINK_ADDRESS",
        )
        passed = [
            name
            for name in os.environ
            if name in _PASSED_ON or (name.startswith("TORPOR_") and name not in own)
        ]
        settings = {"TORPOR_LISTENER_DOMAIN": "torpor.localhost"} | {
            name: os.environ[name] for name in passed
        }
        settings |= bucket.variables | {
            "TORPOR_DATABASE_URL": database.url(),
            "TORPOR_ARCHIVE_URL": "s3://torpor",
            "TORPOR_OPERATOR_KEY": ensure_secret(folder / "operator.key", 32),
            "TORPOR_CACHE": str(config.cache()),
            **config.runsc_variables(),
        }
        nomad.call("PUT", "/var/nomad/jobs/torpor", {"Items": settings})
        report(f"starting {count} hosts")
        command, first = [sys.executable, "-m", "torpor", "serve"], folder / "host-0"
        nomad.run_job(
            hosts=count, command=command, homes=str(folder), one_per_node=False, port=0, memory_mb=memory_mb
        )
        stack.callback(nomad.stop_job)
        stack.callback(report, "stopping")

        def urls() -> list[str]:
            return [host["url"] for host in _request(first, "GET", "/hosts") if host["state"] == "up"]

        nomad.wait_for(
            lambda: len(urls()) >= count, f"start the hosts; see {folder}/nomad/data/alloc/*/alloc/logs"
        )
        key = _request(first, "POST", "/keys", {"role": "admin"})["key"]
        ready({"TORPOR_URL": ",".join(urls()), "TORPOR_API_KEY": key, **nomad.variables})
        report(
            "the fleet is up: set those variables in another shell, and try `torpor hosts`. Ctrl-C stops it"
        )
        while True:
            signal.pause()
