"""Two hosts on this machine, with PostgreSQL and SeaweedFS: forwarding, migration, takeover and database
load.
"""

from __future__ import annotations

import contextlib
import logging
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING

from torpor import Sandbox, wire
from torpor.bench.measure import Bench, Row, timed
from torpor.errors import SetupError

if TYPE_CHECKING:
    from torpor.daemon.local_fleet.services import PostgreSQL, SeaweedFS

_LEASE = 15
_PIECE = 8 << 20
# Each write of a host updates one of these two tables. Transaction ids would count autovacuum's too.
_COUNT_WRITES = """
CREATE SEQUENCE writes;
CREATE FUNCTION count_write() RETURNS trigger LANGUAGE plpgsql
    AS 'BEGIN PERFORM nextval(''writes''); RETURN NULL; END';
CREATE TRIGGER counted AFTER UPDATE ON hosts EXECUTE FUNCTION count_write();
CREATE TRIGGER counted AFTER UPDATE ON fences EXECUTE FUNCTION count_write();
"""


def run(bench: Bench) -> Iterator[Row]:
    from torpor.daemon.local_fleet.services import PostgreSQL, SeaweedFS, program

    try:
        program("initdb"), program("weed")
    except SetupError as error:
        logging.getLogger(__name__).warning("the fleet is not measured: %s", error)
        return
    with contextlib.ExitStack() as stack:
        # Not under the home, which PostgreSQL's user may be unable to enter.
        (folder := Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="torpor-bench-")))).chmod(
            0o711
        )
        database = stack.enter_context(PostgreSQL(folder / "postgresql"))
        pair = _Pair(bench, database, stack.enter_context(SeaweedFS(bench.scratch / "seaweedfs")))
        stack.callback(pair.close)
        pair.start("a")
        pair.start("b")
        yield from _forwarding(bench, pair)
        yield from _load(bench, pair)
        yield from _migrations(bench, pair, 64 if bench.quick else 512)


class _Pair:
    def __init__(self, bench: Bench, database: PostgreSQL, bucket: SeaweedFS) -> None:
        self._bench, self.database, self.bucket = bench, database, bucket
        self.daemons: dict[str, subprocess.Popen[bytes]] = {}
        self._settings = bucket.variables | {
            "TORPOR_DATABASE_URL": database.url(),
            "TORPOR_ARCHIVE_URL": "s3://torpor",
            "TORPOR_OPERATOR_KEY": secrets.token_hex(32),
        }

    def home(self, name: str) -> Path:
        return self._bench.scratch / name

    def start(self, name: str) -> None:
        env = os.environ | self._settings | {"TORPOR_HOME": str(self.home(name)), "TORPOR_HOST_NAME": name}
        with self.database.log.open("a") as log:
            self.daemons[name] = subprocess.Popen(
                [sys.executable, "-m", "torpor", "serve"], env=env, stderr=log
            )
        self.database.wait_for(lambda: wire.daemon_pid(self.home(name)), f"get host {name}")

    def use(self, name: str) -> None:
        os.environ["TORPOR_URL"] = f"unix://{self.home(name) / wire.SOCKET}"

    def get(self, name: str, sandbox: Sandbox) -> Sandbox:
        self.use(name)
        return Sandbox.get(sandbox.id)

    def close(self) -> None:
        try:
            for name, daemon in self.daemons.items():
                if daemon.poll() is not None:
                    self.start(name)  # to end the guests that it left
            self.use("b")
            self._bench.clear()
        finally:
            os.environ.pop("TORPOR_URL", None)
            for daemon in self.daemons.values():
                daemon.terminate()
                daemon.wait()
            for name in self.daemons:
                shutil.rmtree(self.home(name), ignore_errors=True)


def _forwarding(bench: Bench, pair: _Pair) -> Iterator[Row]:
    pair.use("a")
    (made := Sandbox.create()).pause()  # the first also stores the image and the runtime
    owner = made.resume().host
    near, far = pair.get(owner, made), pair.get("b" if owner == "a" else "a", made)
    bench.wait_for_pool()
    calls: dict[str, Callable[[Sandbox], object]] = {
        "info": Sandbox.info,
        "exec": lambda each: each.exec(["true"]),
    }
    for name, call in calls.items():
        times = [[timed(lambda: call(each)) for each in (near, far)] for _ in range(10 * bench.rounds)]  # noqa: B023
        direct = median(each[0] for each in times)
        yield Row(f"forwarding adds to {name}", [each[1] - direct for each in times], target="5 ms", limit=5)
    yield Row(
        "pause, to shared storage", [(timed(near.pause), near.resume())[0] for _ in range(bench.rounds)]
    )
    made.terminate()


def _spent(pair: _Pair, work: Callable[[], object]) -> tuple[float, int]:
    """The processor time, in ms, that PostgreSQL took meanwhile, and the transactions that wrote."""

    def read() -> tuple[float, int]:
        assert pair.database.process is not None
        pid = pair.database.process.pid
        nanoseconds = {}
        for each in (pid, *Path(f"/proc/{pid}/task/{pid}/children").read_text().split()):
            with contextlib.suppress(OSError):
                nanoseconds[each] = int(Path(f"/proc/{each}/schedstat").read_text().split()[0])
        ((written,),) = pair.database.query("SELECT last_value + is_called::int FROM writes")
        return sum(nanoseconds.values()) / 1e6, written

    before = read()
    work()
    time.sleep(0.2)
    after = read()
    return after[0] - before[0], after[1] - before[1]


def _load(bench: Bench, pair: _Pair) -> Iterator[Row]:
    seconds, count = (6, 3) if bench.quick else (30, 10)
    pair.database.query(_COUNT_WRITES)
    cpu, idle = _spent(pair, lambda: time.sleep(seconds))
    yield Row("database writes, idle host", [idle / seconds / 2], "/s")
    yield Row("database CPU, idle host", [cpu / seconds / 2], "ms/s")
    made: list[Sandbox] = []
    steps: dict[str, Callable[[], object]] = {
        "create": lambda: made.extend(Sandbox.create() for _ in range(count)),
        "pause": lambda: [each.pause("disk") for each in made],
        "resume": lambda: [each.resume() for each in made],
    }
    for name, step in steps.items():
        yield Row(f"database CPU for a {name}", [_spent(pair, step)[0] / count])
    steps["pause"]()
    time.sleep(2)
    extra = _spent(pair, lambda: time.sleep(seconds))[1] - idle
    # Two renewals may fall on either side of a period's end.
    yield Row(
        f"database writes for {count} resting sandboxes",
        [max(0, extra - 2) / seconds],
        "/s",
        target="none",
        limit=0,
    )
    bench.clear()


def _download(pair: _Pair, size: int) -> float:
    """Time a plain download of `size` bytes from the same bucket to the same disk."""
    from obstore.store import S3Store

    given = {name.lower(): value for name, value in pair.bucket.variables.items()}
    store = S3Store("torpor", config=given, client_options={"allow_http": True})  # type: ignore[arg-type]
    names = [f"baseline/{number}" for number in range(-(-size // _PIECE))]
    for name in names:
        store.put(name, os.urandom(_PIECE))

    def fetch() -> None:
        with tempfile.TemporaryFile(dir=pair.home("a")) as file:
            for name in names:
                file.write(store.get(name).bytes())
            os.fsync(file.fileno())

    return timed(fetch)


def _migrations(bench: Bench, pair: _Pair, mebibytes: int) -> Iterator[Row]:
    firsts, returns, locals_, downloads = [], [], [], []

    def migrate(sandbox: Sandbox) -> float:
        owner = sandbox.pause("disk").host
        bench.request("POST", f"/hosts/{owner}/drain")
        bench.request("DELETE", f"/hosts/{owner}/drain")
        sandbox = pair.get(sandbox.info().host, sandbox)
        bench.wait_for_pool()
        return timed(sandbox.resume)

    migrate(warm := Sandbox.create())  # so that both hosts have the image
    warm.terminate()
    for _ in range(min(bench.rounds, 3)):
        (sandbox := bench.holding(mebibytes)).pause("disk")
        downloads.append(_download(pair, sandbox.checkpoints()[-1].size_bytes))
        locals_.append(timed(sandbox.resume))
        firsts.append(migrate(sandbox))
        returns.append(migrate(sandbox))
        sandbox.terminate()
    floor, target = median(downloads) + median(locals_), "1.3 x (download + disk resume)"
    yield Row(f"resume on another host, {mebibytes} MiB", firsts, "ms", floor, target, 1.3 * floor)
    yield Row("resume on a host that has most chunks", returns, "ms", floor)

    (sandbox := bench.holding(mebibytes, recover=True)).checkpoint()
    owner = sandbox.info().host
    sandbox = pair.get("b" if owner == "a" else "a", sandbox)
    pair.daemons[owner].send_signal(signal.SIGKILL)
    back, limit = timed(lambda: sandbox.exec(["true"])), 1000 * _LEASE + median(firsts)
    yield Row("recovered after its host is lost", [back], target="one lease + that resume", limit=limit)
