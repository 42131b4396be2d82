"""The interface between the core and a way of running guests. `tests/runtime` is its contract."""

from __future__ import annotations

import socket
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from torpor.runtime import shares
from torpor.toolchain import Artifact, Progress

GUEST_ADDRESS = "169.254.77.2"
GATEWAY_ADDRESS = "169.254.77.1"
STATE_MB = 2048  # the guest agent's own space, mostly for the output that it keeps
# A JSON object that `save` may write, and that the manifest repeats. Its key `mapped` lists the files that a
# guest maps for as long as it runs. A save may give a hard link to one that it was restored with, or that an
# earlier save wrote, and it is then stored only once. Its
# key `cpu_features` lists all that the guest may have seen, if that is less than the host has.
DETAILS = "runtime.json"


@dataclass(frozen=True)
class Mount:
    """A host folder that the guest finds under /.torpor/volumes/NAME."""

    name: str
    source: Path
    writable: bool
    ledger: Path | None = None  # the file that enforces its `quota`, if it is a writable volume
    is_file: bool = False  # only one of the `shares` can be

    @property
    def place(self) -> str:
        """Where `source` is, below /.torpor/volumes."""
        return f"{self.name}/{shares.FILE}" if self.is_file else self.name


@dataclass(frozen=True)
class Launch:
    """Everything that is fixed once a runtime process exists. Equal launches are interchangeable."""

    program: Path  # what `Runtime.obtain` gave
    image: Path
    interpreter: Path
    agent: Path
    cores: int
    memory_mb: int
    disk_mb: int
    mounts: tuple[Mount, ...] = ()
    variant: str = ""  # what `Runtime.variant` gave
    layer: Path | None = None  # the image with a saved layer, to mount in its place


@dataclass(frozen=True)
class Gateway:
    """The non-blocking sockets where a guest's traffic ends: all TCP at `tcp`, and DNS at `dns`."""

    tcp: socket.socket
    dns: socket.socket


@dataclass(frozen=True)
class Usage:
    cpu_seconds: float  # since the instance was prepared
    memory_bytes: int  # the guest's and the runtime's own
    guest_bytes: int = 0  # the part that `memory_mb` limits; 0 if the guest's own kernel sees to that
    processes: int = 0  # at least the guest's processes, if each is one of the host's too; else 0
    stalled: bool = False  # whether it is held up by `Instance.limit_memory`
    kernel_seconds: float = 0  # the part of `cpu_seconds` that a kernel on the host took for the guest


class Instance(ABC):
    """One guest's host processes. The caller runs one operation at a time.

    An instance begins prepared and takes one `boot` or `restore`. It dies with the daemon until
    `keep` is called. The end of `reader` means that it has died.
    """

    id: str
    reader: int  # the channel's non-blocking descriptors, which the instance owns
    writer: int
    gateway: Gateway
    frozen: bool
    found_suspended = False  # by `adopt`, as when the former daemon died in a slice
    holders: Mapping[tuple[str, str], str] = {}  # who has each of `deleted_files` open, for a save's error
    # Whether the caller must reset the connections at `gateway` before a save. A frozen guest takes that in,
    # and would otherwise wait on them for ever once it is restored.
    reset_before_save = False
    sees_programs = False  # whether the host can tell when they run
    large_files: Collection[str] = ()  # those that every save writes anew
    only_appends = False  # whether a save writes them from start to end, so that they can be read meanwhile

    @property
    def layer(self) -> Path | None:
        """Its own hard link to `Launch.layer`, if it has one."""
        return None

    @abstractmethod
    async def boot(self) -> None: ...

    @abstractmethod
    async def restore(self, folder: Path, checked: Awaitable[object] | None = None) -> None:
        """Continue from what `save` wrote, under the same program. The folder is not changed.

        `checked` is a future: the guest runs no instruction before it is done, and its error is raised.
        """

    @abstractmethod
    async def freeze(self) -> None:
        """Stop every guest instruction. Harmless when frozen already."""

    @abstractmethod
    async def thaw(self) -> None:
        """Let a frozen guest run again. Harmless when it is running already."""

    @abstractmethod
    def suspend(self) -> None:
        """Stop a waiting guest's kernel at once. Unlike a freeze, it interrupts no system call."""

    @abstractmethod
    def unsuspend(self) -> None: ...

    async def find_agent(self, marker: int) -> None:
        """Leave the guest agent out of `activity` from now on. See `stall` for the `marker`."""
        return

    def activity(self) -> float | None:
        """With `sees_programs`, a number that changes whenever a program runs. None while anything does."""
        return None

    @abstractmethod
    async def save(self, folder: Path) -> None:
        """Write a frozen guest's memory and files into an empty folder, with no flush.

        The guest stays frozen and whole, also when this fails.
        """

    @abstractmethod
    async def disk_written(self) -> bool | None:
        """Whether any file's contents may have changed since the last call. None if the host cannot tell."""

    def deleted_files(self) -> list[tuple[str, str]]:
        """The deleted files on its mounts that may stop a save, each as a mount's name and a path. Blocks."""
        return []

    async def stall(self, marker: int, seconds: float, work: Callable[[], Awaitable[object]]) -> bool:
        """Run `work` while no program but the guest agent can write a file. False if one may have.

        `marker` is an address that only the guest agent has mapped. Programs go on within `seconds`.
        This default is for a guest whose own kernel stalls them when the guest agent asks.
        """
        await work()
        return True

    @abstractmethod
    def keep(self) -> None:
        """Let the instance outlive the daemon from now on."""

    @abstractmethod
    def release(self) -> None:
        """Close the daemon's descriptors. A kept instance goes on, for the next daemon to adopt."""

    @abstractmethod
    async def kill(self) -> None:
        """End every process and remove every file of the instance. Harmless when dead already."""

    @abstractmethod
    def usage(self) -> Usage:
        """What the instance costs the host now. Zeros when dead. Cheap, since limits poll it."""

    def limit_cpu(self, cpus: float | None) -> bool:
        """Have the host's kernel hold it to this many CPUs, or to none. False if it cannot."""
        return False

    def limit_memory(self, size: int) -> bool:
        """Have the host's kernel stall it past this many bytes in all. False if it cannot. May block."""
        return False

    @abstractmethod
    def last_words(self) -> str:
        """The end of what the runtime and the guest agent have logged, to explain a death."""


class Runtime(ABC):
    name: ClassVar[str]
    fixed_memory: ClassVar[bool] = False  # whether a guest can never have more than it booted with
    mounts_layers: ClassVar[bool] = (
        False  # whether it takes `Launch.layer`, also to restore a boot without it
    )
    checked_late: ClassVar[frozenset[str]] = frozenset()  # files that may load before they are checked

    def __init__(self, folder: Path, cache: Path) -> None:
        """`folder` holds this runtime's instances and nothing else."""
        self.folder, self.cache = folder, cache

    def variant(self) -> str:
        """The mode in which new guests run here, such as `kvm`.

        Raises if none can run. A checkpoint restores only in the mode that wrote it.
        """
        return ""

    def cores_to_restore(self, folder: Path) -> float:
        """How many of the host's cores a restore of this checkpoint keeps busy."""
        return 0.5

    def warning(self, variant: str) -> str | None:
        """A warning for the user of a guest in this mode, if it needs one."""
        return None

    def flaws(self, version: str) -> str | None:
        """A warning for the user of a guest on this `Artifact.version` of the program, if it needs one."""
        return None

    def is_same_program(self, own: Path, digest: str) -> bool:
        """Whether a digest from an export names the program that the home has at `own`. May block."""
        return own.name == digest

    @abstractmethod
    def obtain(self, progress: Progress | None) -> Artifact:
        """The program that runs new guests, fetched if need be. Blocks."""

    @abstractmethod
    async def prepare(self, launch: Launch) -> Instance: ...

    @abstractmethod
    async def adopt(self) -> list[Instance]:
        """The kept instances that a former daemon left alive. What remains of the others is removed."""
