"""What each sandbox must hold, and how to ask the real one.

Every write appends its number to a file and to a variable of a shell that has run since the boot. So a write
that is lost, repeated or out of order shows, and so does a process that was restarted instead of continued.
"""

import dataclasses
import hashlib
import time

from soak import expect
from torpor import Sandbox

ALIVE = {"running", "sleeping", "paused"}
RESTING = {"sleeping", "paused"}
PATIENCE = 120

_WITNESS = """exec 3<>/dev/shm/in 4<>/dev/shm/out
while read -r number <&3; do held="$held $number"; echo $held >&4; done"""
_FILES = "touch ledger blob; echo $(cat ledger); sha256sum < blob"


@dataclasses.dataclass(frozen=True)
class Contents:
    ledger: tuple = ()
    blob: str = hashlib.sha256().hexdigest()
    memory: tuple | None = None  # None after a fresh boot, until the witness is started

    def files(self):
        return dataclasses.replace(self, memory=None)

    def after_write(self, number):
        return Contents((*self.ledger, number), self.blob, (*self.memory, number))


def command(number=""):
    """A command that prints the contents, after writing `number` if there is one."""
    append = f"echo {number} >> ledger; " if number else ""
    return (
        f"{append}{_FILES}; if [ -p /dev/shm/in ]; then echo {number} > /dev/shm/in; head -1 /dev/shm/out; fi"
    )


def parse(result):
    expect("the exit code and errors of a look", (result.exit_code, result.stderr), (0, ""))
    ledger, blob, *memory = result.stdout.splitlines()
    held = tuple(map(int, memory[0].split())) if memory else None
    return Contents(tuple(map(int, ledger.split())), blob.split()[0], held)


@dataclasses.dataclass(eq=False)
class Box:
    """A sandbox, and what has been acknowledged about it."""

    sandbox: Sandbox
    recover: bool
    contents: Contents = dataclasses.field(default_factory=Contents)
    state: str = "running"
    saved: bool = False  # it rests, and its save has been acknowledged
    labels: dict = dataclasses.field(default_factory=dict)
    checkpoints: list = dataclasses.field(default_factory=list)  # pairs of a checkpoint and its contents
    source: "Box | None" = None

    def __post_init__(self):
        # The files of its latest acknowledged save, and all since. After a failure it must start with one.
        self.fallbacks = {Contents(), self.contents.files()}
        self.changed_at = time.time()  # files that are saved after this are its present ones

    def runs_with(self, contents):
        self.state, self.saved, self.contents = "running", False, contents
        self.fallbacks.add(contents.files())
        self.changed_at = time.time()

    def is_durable(self):
        self.fallbacks = {self.contents.files()}

    def files_are_saved(self, info):
        """Take the daemon's word, to which the next failure holds it."""
        if done := (info.files_saved_at or 0) > self.changed_at:
            self.is_durable()
        return done

    def look(self):
        return parse(self.sandbox.exec(command(), timeout=PATIENCE))

    def check(self):
        """Compare the guest with the model, and start the witness if it has just booted."""
        expect(f"the contents of {self.sandbox.id}", self.look(), self.contents)
        if self.contents.memory is None:
            self.sandbox.exec("mkfifo /dev/shm/in /dev/shm/out", check=True, timeout=PATIENCE)
            self.sandbox.spawn(_WITNESS)
            self.contents = dataclasses.replace(self.contents, memory=())
