"""Hosts in network namespaces, on a bridge inside a private one. The machine's own network never changes."""

import contextlib
import ctypes
import os
import secrets
import shutil
import signal
import subprocess

import httpx

from support import forkserver
from support.homes import Home
from support.waiting import until
from torpor import Sandbox, wire

ADDRESS = "10.77.0.1"  # of the database, the bucket and the test itself
LEASE = int(os.environ.get("TORPOR_TEST_LEASE", 8))
DOMAIN = "sandboxes.test"

_MODULES = (
    "torpor.daemon.forwarding",
    "torpor.records.postgres",
    "psycopg",
    "sqlalchemy.dialects.postgresql",
)
_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


def _sh(script, *prefix):
    subprocess.run([*prefix, "sh", "-ec", script], check=True, timeout=60)


@contextlib.contextmanager
def private_network():
    """This thread, and all that it starts, has only a loopback and a bridge."""
    with open("/proc/thread-self/ns/net") as outer:
        assert _libc.unshare(_CLONE_NEWNET) == 0, "the fleet's tests must run as root, or in `unshare -r`"
        try:
            _sh(f"ip link set lo up; ip link add fleet type bridge; ip addr add {ADDRESS}/24 dev fleet")
            _sh("ip link set fleet address 02:00:00:00:00:01 up")
            yield
        finally:
            assert _libc.setns(outer.fileno(), _CLONE_NEWNET) == 0


class Member:
    def __init__(self, fleet, name, number):
        self.fleet, self.name, self.address = fleet, name, f"10.77.0.{number}"
        self.url, self._port = f"http://{self.address}:8420", f"port{number}"
        self.home = self.daemon = None
        self.settings = {}
        self._namespace = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo; exec cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self._namespace.stdout.readline()
        self._network = f"/proc/{self._namespace.pid}/ns/net"
        self.inside = ["nsenter", f"--net={self._network}"]
        _sh(f"ip link add {self._port} master fleet up type veth peer name eth0 netns {self._namespace.pid}")
        _sh(f"ip link set lo up; ip addr add {self.address}/24 dev eth0; ip link set eth0 up", *self.inside)

    def launch(self, **settings):
        self.home, self.settings = self.home or Home(like=self.fleet.like), settings
        own = {"TORPOR_HOST_NAME": self.name, "TORPOR_LISTEN": f"{self.address}:8420"}
        env = os.environ | self.fleet.settings | self.home.env | own | settings
        with (self.home.root / "log").open("a") as log:
            self.daemon = forkserver.Process(
                ["serve"], env=env, log=log, network=self._network, modules=_MODULES
            )

    def is_up(self):
        assert self.daemon.poll() is None, self.log()
        with contextlib.suppress(httpx.HTTPError):
            return wire.daemon_pid(self.home.path) and self.fleet.states(self).get(self.name) == "up"

    def start(self, **settings):
        self.launch(**settings)
        until(self.is_up, 120, 0.1)
        return self

    def call(self, method, path, body=None):
        """As the machine's owner, which works while the host is cut off."""
        with httpx.Client(transport=httpx.HTTPTransport(uds=str(self.home.path / wire.SOCKET))) as client:
            return (
                client.request(method, f"http://torpor/v1{path}", json=body, timeout=120)
                .raise_for_status()
                .json()
            )

    def log(self):
        return (self.home.root / "log").read_text(errors="replace") if self.home else ""

    def stop(self, number=signal.SIGTERM):
        self.daemon.send_signal(number)
        return self.daemon.wait(200)

    def destroy(self):
        """With its guests and its disk."""
        if self.home is not None:
            self.stop(signal.SIGKILL)
            self.home.wipe_processes()
            print(f"--- {self.name}, destroyed\n{self.log()[-3000:]}")
            shutil.rmtree(self.home.root, ignore_errors=True)
            self.home = None

    def lose(self):
        """Destroy it and end its lease, so that the others need not wait for that to run out."""
        self.destroy()
        query = f"UPDATE hosts SET expires_at = extract(epoch FROM now()) WHERE name = '{self.name}'"
        self.fleet.database.query(query, self.fleet.name)

    @contextlib.contextmanager
    def cut_off_from(self, port):
        """What it sends to that port of `ADDRESS` vanishes."""
        chain = (
            f"chain out {{ type filter hook output priority 0; ip daddr {ADDRESS} tcp dport {port} drop; }}"
        )
        _sh(f"echo 'table ip cut {{ {chain}; }}' | nft -f -", *self.inside)
        try:
            yield
        finally:
            _sh("nft delete table ip cut", *self.inside)

    @contextlib.contextmanager
    def unplugged(self):
        """Nothing gets in or out, and nobody is told."""
        chain = "chain %s { type filter hook %sput priority 0; %sifname eth0 drop; }"
        both = chain % ("inward", "in", "i"), chain % ("outward", "out", "o")
        _sh(f"echo 'table ip cut {{ {'; '.join(both)}; }}' | nft -f -", *self.inside)
        try:
            yield
        finally:
            _sh("nft delete table ip cut", *self.inside)

    def close(self):
        self.destroy()
        _sh(f"ip link delete {self._port}")
        self._namespace.communicate()


class Fleet:
    def __init__(self, database, bucket, like, name="fleet", first_address=10):
        self.database, self.bucket, self.like = database, bucket, like
        self.members, self.key, self.name, self._first_address = {}, None, name, first_address
        database.query(f"CREATE DATABASE {name}")
        self.settings = bucket.variables | {
            "TORPOR_DATABASE_URL": database.url(name),
            "TORPOR_ARCHIVE_URL": f"s3://torpor/{name}",
            "TORPOR_OPERATOR_KEY": secrets.token_hex(32),
            "TORPOR_LEASE": str(LEASE),
            "TORPOR_LISTENER_DOMAIN": DOMAIN,
            "TORPOR_NO_TLS": "1",
            "TORPOR_POOL_SIZE": "0",
            "TORPOR_MEMORY_BUDGET": "2GiB",  # or placement would follow what other tests allocate
            "TORPOR_URL": "",
        }

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for name in ("TORPOR_URL", "TORPOR_API_KEY"):
            os.environ.pop(name, None)
        for member in self.members.values():
            member.close()

    def __getitem__(self, name):
        if name not in self.members:
            self.members[name] = Member(self, name, self._first_address + len(self.members))
        return self.members[name]

    def states(self, asked):
        return {host["name"]: host["state"] for host in asked.call("GET", "/hosts")}

    def repair(self, *names):
        for member in self.members.values():
            if member.home and (member.name not in names or member.settings) and member.daemon.poll() is None:
                member.stop()
        wanted = [self[name] for name in names]
        for member in wanted:
            if member.home is None or member.daemon.poll() is not None:
                until(lambda: member.home or not self._leased(member.name))  # noqa: B023
                member.launch()
        for member in wanted:
            until(lambda: wire.daemon_pid(member.home.path) or member.is_up(), 120, 0.1)  # noqa: B023
            member.call("DELETE", f"/hosts/{member.name}/drain")
        self.key = self.key or wanted[0].call("POST", "/keys", {"role": "admin"})["key"]
        self.use(*names)
        for sandbox in Sandbox.list():
            sandbox.terminate()

    def _leased(self, name):
        query = "SELECT 1 FROM hosts WHERE expires_at > extract(epoch FROM now()) AND name = '%s'"
        return self.key and self.database.query(query % name, self.name)

    def use(self, *names):
        """Point the SDK and the command line at these hosts."""
        os.environ.update(TORPOR_URL=",".join(self[name].url for name in names), TORPOR_API_KEY=self.key)

    def through(self, name, sandbox):
        self.use(name)
        return Sandbox.get(sandbox.id)

    def create_on(self, name, /, **options):
        sandbox = self.use(name) or Sandbox.create(**options)
        assert sandbox.info().host == name
        return sandbox

    def print_logs(self):
        for member in self.members.values():
            lines = [line for line in member.log().splitlines() if '"route"' not in line]
            print(f"--- {member.name}", *lines[-25:], sep="\n")
