"""The moves of a mix. Each makes its calls, and tells the model what was acknowledged."""

import dataclasses
import hashlib

from support.counting import EGRESS
from support.waiting import until

from soak import BrokenPromiseError, expect, model
from soak.model import ALIVE, PATIENCE, RESTING, Box
from torpor import Sandbox, TorporError

MOST_SANDBOXES, MOST_CHECKPOINTS = 4, 3
SECRET = "soak"  # for the server, so that a recovery has a record of what is sent to it
OPERATIONS = []


def operation(weight, states, when=lambda world, box: True):
    def register(function):
        OPERATIONS.append((function, weight, lambda world, box: box.state in states and when(world, box)))
        return function

    return register


def has_room(world, _):
    return len(world.boxes) < MOST_SANDBOXES


def admit(world, box):
    world.boxes.append(box)
    box.check()


@operation(2, ALIVE, has_room)
def create(world, _):
    if world.named and world.random.random() < 0.5:
        checkpoint, contents, recover = world.random.choice(world.named)
        box = Box(world.call("create", Sandbox.create, checkpoint=checkpoint.id), recover, contents)
        box.is_durable()
    else:
        recover = world.random.random() < 0.5
        options = {
            "idle_timeout": None,
            "egress": EGRESS,
            "secrets": [SECRET] * (world.random.random() < 0.5),
        }
        box = Box(world.call("create", Sandbox.create, recover=recover, **options), recover)
    admit(world, box)


@operation(3, ALIVE | {"stopped"})
def terminate(world, box):
    world.call("terminate", box.sandbox.terminate)
    world.boxes.remove(box)


@operation(3, {"running"})
def grow(world, box):
    """Give it enough files that its next stop makes a layer, which then holds those that are checked too."""
    grown = "mkdir -p many && cd many && touch $(seq 700)"
    expect("the exit code", world.call("write", box.sandbox.exec, grown, timeout=PATIENCE).exit_code, 0)


@operation(10, {"running"})
def write(world, box):
    number = next(world.numbers)
    result = world.call("write", box.sandbox.exec, model.command(number), timeout=PATIENCE)
    box.runs_with(box.contents.after_write(number))
    expect(f"the contents of {box.sandbox.id}", model.parse(result), box.contents)


@operation(4, {"running"})
def upload(world, box):
    data = world.random.randbytes(world.random.randrange(256 << 10))
    world.call("upload", box.sandbox.files.write, "blob", data)
    box.runs_with(dataclasses.replace(box.contents, blob=hashlib.sha256(data).hexdigest()))


@operation(3, {"running"})
def linger(world, box):
    """Work that no pause follows is saved by itself."""
    write(world, box)
    box.sandbox.exec("touch mark", check=True, timeout=PATIENCE)  # a save may have come before the answer
    until(lambda: box.files_are_saved(box.sandbox.info()), 60)


def choose_rest(world, box):
    name = "pause" if box.state == "paused" else world.random.choice(["pause", "pause", "sleep"])
    tier = world.random.choices(["memory", "disk", "archive"], [12, 7, 1])[0]
    return name, {"tier": tier, "wait": world.random.random() < 0.7}


def rested(box, name, wait):
    box.state = {"pause": "paused", "sleep": "sleeping"}[name]
    if wait:
        box.saved = True
        box.is_durable()


@operation(90, {"running"})
def rest(world, box):
    name, options = choose_rest(world, box)
    world.call(name, getattr(box.sandbox, name), **options)
    rested(box, name, options["wait"])


operation(4, RESTING)(rest)


@operation(90, RESTING)
def wake(world, box):
    """One cycle ends here: the write finds all that the sandbox held before it rested."""
    tier = box.sandbox.info().tier
    if box.state == "paused" or world.random.random() < 0.3:
        world.call("resume", box.sandbox.resume)
    write(world, box)
    world.cycles[tier] += 1


@operation(2, ALIVE)
def stop(world, box):
    world.call("stop", box.sandbox.stop)
    box.state, box.saved, box.contents = "stopped", True, box.contents.files()
    box.is_durable()


@operation(60, {"stopped"})
def start(world, box):
    world.call("start", box.sandbox.start)
    box.runs_with(box.contents)
    box.check()


@operation(4, ALIVE | {"stopped"}, lambda _, box: len(box.checkpoints) < MOST_CHECKPOINTS)
def checkpoint(world, box):
    memory = world.random.random() < 0.8
    outlives = len(world.named) < MOST_CHECKPOINTS and not box.labels and world.random.random() < 0.3
    name = f"kept-{next(world.numbers)}" if outlives else None
    made = world.call("checkpoint", box.sandbox.checkpoint, name, memory)
    contents = box.contents if memory else box.contents.files()
    box.checkpoints.append((made, contents))
    if memory:
        box.is_durable()
    if outlives:
        world.named.append((made, contents, box.recover))


@operation(1, ALIVE, lambda _, box: box.state == "running" and box.checkpoints)
def delete_checkpoint(world, box):
    made, _ = box.checkpoints[0]
    if made.id != box.sandbox.info().checkpoint_id and not made.name:
        world.call("delete", made.delete)
        del box.checkpoints[0]


@operation(4, ALIVE | {"stopped"}, lambda _, box: box.checkpoints)
def rollback(world, box):
    made, contents = world.random.choice(box.checkpoints)
    world.call("rollback", box.sandbox.rollback, made)
    box.runs_with(contents)
    box.is_durable()
    box.check()


@operation(3, ALIVE, has_room)
def fork(world, box):
    count = world.random.randint(1, min(2, MOST_SANDBOXES - len(world.boxes)))
    forks = world.call("fork", box.sandbox.fork, count)
    expect("the number of forks", len(forks), count)
    for each in forks:
        admit(world, Box(each, box.recover, box.contents, labels=box.labels, source=box))
        world.boxes[-1].is_durable()


@operation(4, ALIVE, lambda world, box: box.source in world.boxes)
def promote(world, box):
    world.call("promote", box.sandbox.promote)
    world.boxes.remove(box)
    box.source.runs_with(box.contents)
    box.source.is_durable()
    box.source.check()


@operation(1, ALIVE | {"stopped"})
def update(world, box):
    box.labels = {"number": str(next(world.numbers))}
    world.call("update", box.sandbox.update, labels=box.labels)


@operation(2, {"paused", "stopped"})
def be_refused(world, box):
    try:
        box.sandbox.exec("echo 0 >> ledger")
    except TorporError as error:
        return expect("the refusal", error.code, f"sandbox_{box.state}")
    raise BrokenPromiseError(f"{box.sandbox.id} ran a command while {box.state}")
