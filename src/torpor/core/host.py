"""The `Host`, which holds the parts of one daemon, and the decorator for operations on it."""

from __future__ import annotations

import contextlib
import errno
import functools
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, cast

import sqlalchemy as sa

from torpor.channel import Stream
from torpor.checkpoints.artifacts import Artifacts
from torpor.checkpoints.local import LocalCheckpoints
from torpor.checkpoints.mapped import MappedFiles
from torpor.core import open_records, permissions, settings
from torpor.core.booted import Booted
from torpor.core.builds import Builds
from torpor.core.clock import Clock
from torpor.core.cluster import Cluster
from torpor.core.events import Events
from torpor.core.hooks import Hooks
from torpor.core.idempotency import IdempotencyKeys
from torpor.core.locks import NamedLocks
from torpor.core.meter import Meter
from torpor.core.pool import Pool
from torpor.core.ready_copies import ReadyCopies
from torpor.core.slots import Slots, not_found
from torpor.core.tasks import Tasks
from torpor.errors import InvalidError, TorporError, UnavailableError
from torpor.records import sandboxes
from torpor.records.sandboxes import SandboxRecord
from torpor.runtime.base import Runtime
from torpor.runtime.registry import RUNTIMES

F = TypeVar("F", bound=Hooks)
P = ParamSpec("P")
T = TypeVar("T")

GuestMethod = Callable[[SandboxRecord, Stream], Awaitable[dict[str, Any] | None]]
FeatureFactory = Callable[["Host"], Hooks]


class RuntimeFactory(Protocol):
    """A runtime's class."""

    @property
    def name(self) -> str: ...

    def __call__(self, root: Path, cache: Path, /) -> Runtime: ...


class Host:
    """The parts of one daemon. Open one with `lifecycle.startup.open_host`."""

    def __init__(
        self,
        home: Path,
        cache: Path,
        features: Sequence[FeatureFactory],
        clock: Clock,
        runtimes: Sequence[RuntimeFactory] = RUNTIMES,
    ) -> None:
        self.home, self.cache, self.clock = home, cache, clock
        self.settings = settings.HostSettings.load()
        self.name = self.settings.host_name
        open_records.check_home(home, self.settings)  # first, since a refusal must change nothing
        self.operator_key = settings.operator_key(home, self.settings)
        self.tasks = Tasks(clock)
        for name in ("checkpoints", "booted", "instances"):  # private even in a home that others can enter
            (home / name).mkdir(mode=0o700, exist_ok=True)
        self.records = open_records.open_records(home, self.settings)
        self.cluster = Cluster(self.records)  # the fleet's feature replaces it, so do not keep a reference
        self.slots = Slots(lambda slot: self.cluster.load_slot(slot))
        self.locks = NamedLocks()  # each name begins with its subject, as in "volume/ID"
        self.events = Events(self.records, clock, lambda: self.cluster.poll_seconds)
        self.receipts = IdempotencyKeys(self.records, clock, self.tasks)
        self.meter = Meter(self.records, clock, self.slots)
        self.artifacts = Artifacts(home / "artifacts")
        self.checkpoints = LocalCheckpoints(home / "checkpoints", MappedFiles(home / "mapped"))
        self.pinned: Counter[str] = Counter()  # checkpoints that are being read, and so may not go
        self.guest_methods: dict[str, GuestMethod] = {}  # what a guest may call
        self.runtimes: Mapping[str, Runtime] = {
            kind.name: kind(home / "instances" / kind.name, cache) for kind in runtimes
        }
        self.features: list[Hooks] = []  # filled last, since a feature may use any part
        self.builds = Builds(cache, self.artifacts, self.runtime, self.features)
        self.booted = Booted(
            LocalCheckpoints(home / "booted", self.checkpoints.mapped), self.runtime, clock, self.features
        )
        self.pool = Pool(self.settings.pool_size, self.booted, self.runtime, self.tasks, clock)
        self.ready = ReadyCopies(self.checkpoints, self.records, self.pool, self.tasks, clock)
        self._features: dict[object, Hooks] = {kind: kind(self) for kind in features}
        self.features += self._features.values()

    def use(self, kind: type[F]) -> F:
        """This host's instance of a feature."""
        if kind not in self._features:
            raise LookupError(f"this host was opened without the feature {kind.__name__}")
        return cast(F, self._features[kind])

    def runtime(self, name: str) -> Runtime:
        if name not in self.runtimes:
            message = f"there is no runtime {name[:80]!r}; choose {' or '.join(sorted(self.runtimes))}"
            raise InvalidError(message, code="unknown_runtime")
        return self.runtimes[name]

    async def find(self, project_id: str, reference: str) -> SandboxRecord:
        """The project's sandbox with this id or name, if the caller may use it."""
        record = await self.find_any(project_id, reference)
        await permissions.require_usable(self.records, record)
        return record

    async def find_any(self, project_id: str, reference: str) -> SandboxRecord:
        """The project's sandbox with this id or name, whatever the caller's ceiling.

        Use it only to describe one.
        """
        if (current := self.slots.current_record(reference)) and current.project_id == project_id:
            return current

        def look(connection: sa.Connection) -> SandboxRecord | None:
            found = sandboxes.get(connection, reference)
            if found and found.project_id == project_id:
                return found
            return sandboxes.named(connection, project_id, reference)

        if not (reference.isascii() and reference.isprintable()):
            raise not_found(reference)
        if record := await self.records.read_inline(look):
            return record
        former = await self.records.read(lambda c: sandboxes.last_named(c, project_id, reference))
        raise not_found(reference, former)


@contextlib.contextmanager
def coded_errors(sandbox_id: str | None = None) -> Iterator[None]:
    """Make errors name the sandbox, and give a full disk its code."""
    try:
        yield
    except TorporError as error:
        error.sandbox_id = error.sandbox_id or sandbox_id
        raise
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        message = "the host's disk is full; free some space under TORPOR_HOME, then try again"
        raise UnavailableError(message, code="host_disk_full", sandbox_id=sandbox_id) from error


def operation(
    body: Callable[Concatenate[Host, str, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Host, str, P], Coroutine[Any, Any, T]]:
    """Decorate an operation on one sandbox, so that it runs to its end even if the caller goes away."""

    @functools.wraps(body)
    async def run(host: Host, sandbox_id: str, /, *args: P.args, **kwargs: P.kwargs) -> T:
        with coded_errors(sandbox_id):
            name = f"{body.__name__} of sandbox {sandbox_id}"
            return await host.tasks.shielded(body(host, sandbox_id, *args, **kwargs), name)

    return run
