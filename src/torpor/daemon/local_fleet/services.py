"""Private PostgreSQL and SeaweedFS servers, run as child processes."""

from __future__ import annotations

import contextlib
import json
import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import httpx
import psycopg

from torpor import wire
from torpor.errors import SetupError, TorporError

_START_SECONDS, _RELEASE_SECONDS = 180, 10
_INNER_PORTS = {"master": 9333, "filer": 8888, "s3": 8333}
_CONDA = "`micromamba create -p DIR -c conda-forge seaweedfs nomad`, with DIR/bin on the PATH"
_FIXES = {"initdb": "`sudo apt-get install postgresql`", "weed": _CONDA, "nomad": _CONDA}


def program(name: str) -> Path:
    """Find a server's program. Debian keeps PostgreSQL's off the PATH."""
    debian = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))
    if found := debian[-1] if debian else shutil.which(name):
        return Path(found).resolve()
    raise SetupError(
        f"a local fleet needs the program {name}; get it with {_FIXES[name]}", code="program_missing"
    )


def free_ports(count: int, address: str = "127.0.0.1") -> list[int]:
    with contextlib.ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server((address, 0))).getsockname()[1] for _ in range(count)
        ]


def ensure_secret(path: Path, size: int = 16) -> str:
    if not path.exists():
        path.touch(0o600)
        path.write_text(secrets.token_hex(size))
    return path.read_text()


class Service:
    """A child process that runs inside `with`.

    It can be stopped and started again on the same ports and data.
    """

    stop_signal = signal.SIGKILL

    def __init__(self, folder: Path) -> None:
        self.folder, self.log = folder, folder.with_suffix(".log")
        self.process: subprocess.Popen[bytes] | None = None
        folder.mkdir(mode=0o700, exist_ok=True)
        self.log.touch()
        for path, mode in ((folder, 0o700), (self.log, 0o600)):  # PostgreSQL logs a failed statement
            path.chmod(mode)

    def start(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self, number: signal.Signals | None = None) -> None:
        if (process := self.process) is not None:
            process.send_signal(number or self.stop_signal)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(60)
            process.kill()
            process.wait()

    def _run(self, argv: Sequence[object], **options: Any) -> None:
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                list(map(str, argv)),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.folder,
                start_new_session=True,  # Ctrl-C must not stop it before those who need it
                **options,
            )

    def wait_for(self, probe: Callable[[], object], what: str = "start") -> None:
        deadline = time.monotonic() + _START_SECONDS
        while True:
            problem = ""
            try:
                if probe():
                    return
            except (OSError, httpx.HTTPError, psycopg.Error, TorporError) as error:
                problem = f" ({error})"
            if self.process is None or self.process.poll() is not None or time.monotonic() > deadline:
                tail = self.log.read_text(errors="replace")[-1500:]
                raise SetupError(
                    f"{type(self).__name__} did not {what}{problem}:\n{tail}", code="service_failed"
                )
            time.sleep(0.2)


class PostgreSQL(Service):
    stop_signal = signal.SIGINT

    def __init__(self, folder: Path, address: str = "127.0.0.1") -> None:
        super().__init__(folder)
        self.address, (self.port,) = address, free_ports(1, address)
        self._password = ensure_secret(folder / "password")
        self._user: dict[str, Any] = {}
        if os.geteuid() == 0:  # it refuses to run as root
            nobody = pwd.getpwnam("nobody")
            self._user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            for path in (folder, folder / "password"):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)

    def url(self, database: str = "postgres") -> str:
        return f"postgresql://torpor:{self._password}@{self.address}:{self.port}/{database}"

    def start(self) -> None:
        initdb, data = program("initdb"), self.folder / "data"
        if not data.exists():
            self._run(
                [initdb, data, "-U", "torpor", "--pwfile=password", "-E", "UTF8", "--no-locale", "-N"],
                **self._user,
            )
            self.wait_for(lambda: self.process and self.process.wait() == 0, "make its cluster")
        (data / "pg_hba.conf").write_text("host all torpor samenet scram-sha-256\n")
        self._run(
            [
                initdb.with_name("postgres"),
                "-D",
                data,
                "-h",
                self.address,
                "-p",
                self.port,
                "-k",
                "",
                "-N",
                200,
            ],
            **self._user,
        )
        self.wait_for(lambda: self.query("SELECT 1"))

    def query(self, text: str, database: str = "postgres") -> list[Any]:
        with psycopg.connect(self.url(database), autocommit=True, connect_timeout=10) as connection:
            cursor = connection.execute(text.encode())
            return cursor.fetchall() if cursor.description else []


class SeaweedFS(Service):
    """An S3 server.

    Only its S3 port asks for a key, so its other ports stay in a private network namespace.
    """

    def __init__(self, folder: Path, address: str = "127.0.0.1") -> None:
        super().__init__(folder)
        self.address, (self.port,) = address, free_ports(1, address)
        self.variables = {
            "AWS_ENDPOINT_URL": f"http://{address}:{self.port}",
            "AWS_ACCESS_KEY_ID": "torpor",
            "AWS_SECRET_ACCESS_KEY": ensure_secret(folder / "secret"),
            "AWS_REGION": "us-east-1",
        }

    def start(self) -> None:
        keys = [{"accessKey": "torpor", "secretKey": self.variables["AWS_SECRET_ACCESS_KEY"]}]
        identity = {"name": "torpor", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        options: dict[str, object] = {"dir": "/tmp", "ip": "127.0.0.1", "s3.config": "s3.json"}
        options |= {"master.peers": "none", "master.telemetry": "false", "master.volumeSizeLimitMB": 4096}
        options |= {"volume.max": 64, "volume.minFreeSpace": 0, "s3.port.iceberg": 0}
        options |= {f"{part}.port": port for part, port in _INNER_PORTS.items()}
        weed = [program("weed"), "server", "-s3", "-filer", *(f"-{k}={v}" for k, v in options.items())]
        is_new = not any(self.folder.glob("*.dat"))
        with contextlib.ExitStack() as stack:
            listeners = {"s3": stack.enter_context(socket.create_server((self.address, self.port)))}
            for part in ("master", "filer"):
                (self.folder / f"{part}.sock").unlink(missing_ok=True)
                name = stack.enter_context(wire.short_path(self.folder / f"{part}.sock"))
                listeners[part] = stack.enter_context(socket.create_server(name, family=socket.AF_UNIX))
            ports = {each.fileno(): _INNER_PORTS[part] for part, each in listeners.items()}
            env = {"HOME": "/tmp", "PYTHONPATH": os.pathsep.join(sys.path)}
            isolated = [sys.executable, "-Pm", "torpor.daemon.local_fleet.isolation", json.dumps(ports)]
            self._run([*isolated, *weed], env=env, pass_fds=list(ports))
        self.wait_for(self._takes_a_write)
        if is_new:  # a new master adds no volume for some 15 s, and until then large uploads fail one another
            self.wait_for(lambda: self._request("master", "GET", "/vol/grow?collection=torpor&count=1"))

    def stop(self, number: signal.Signals | None = None) -> None:
        """Stop the server, and wait for its port: the relay that holds it ends a moment after the server."""
        super().stop(number)
        deadline = time.monotonic() + _RELEASE_SECONDS
        while self.process is not None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), socket.create_server((self.address, self.port)):
                return
            time.sleep(0.01)

    def _takes_a_write(self) -> bool:
        """Check that a write works.

        It also makes the bucket, which is a folder under /buckets on the filer.
        """
        self._request("filer", "PUT", "/buckets/torpor/ready", bytes(100_000))
        return httpx.get(self.variables["AWS_ENDPOINT_URL"], trust_env=False, timeout=20).status_code < 500

    def _request(self, part: str, method: str, path: str, content: bytes | None = None) -> httpx.Response:
        with (
            wire.short_path(self.folder / f"{part}.sock") as name,
            httpx.Client(transport=httpx.HTTPTransport(uds=name), timeout=60) as client,
        ):
            return client.request(method, f"http://{part}{path}", content=content).raise_for_status()
