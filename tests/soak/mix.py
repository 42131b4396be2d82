"""A seeded mix of operations and kills, in growing steps. Each step ends with nothing left on the host."""

import contextlib
import os
import time
import traceback

from support.counting import CountingServer
from support.waiting import until

from soak import census, deaths, errands, expect, operations, require
from soak.world import World
from torpor import Sandbox, Secret

STEPS = (20, 50, 150, 400, 1000)
VICTIMS = ("client", "sandbox", "daemon", "host", "shutdown")
_ODDS = {"client": 6, "sandbox": 7, "daemon": 6, "host": 2, "shutdown": 2}
CYCLES_PER_KILL = 5
_MOST_FAULTS = 20
# Short, so that sinking and saving in the background race with the calls.
SETTINGS = {"TORPOR_MEMORY_TIER_TIME": "3", "TORPOR_DISK_TIER_TIME": "30", "TORPOR_AUTOSAVE": "1"}


def steps_to(cycles):
    """Each step's total of cycles. Past the usual ones, they double."""
    steps = list(STEPS)
    while steps[-1] < cycles:
        steps.append(2 * steps[-1])
    return [*(each for each in steps if each < cycles), cycles]


def run(home, report, *, cycles, seed, victims=None, keep_going=False):
    """Without `victims`, the first step kills nothing and each later one adds two kinds."""
    report.update(seed=seed)
    with CountingServer() as server:
        _run(World(home, server, seed, report.trace), report, cycles, victims, keep_going)


def _run(world, report, cycles, victims, keep_going):
    home, root, began = world.home, os.getppid(), time.monotonic()

    def tell(**more):
        counts = {"cycles": world.cycles.total(), "by_tier": world.cycles, "kills": world.kills.total()}
        counts |= {"by_victim": world.kills, "in_mid_call": world.kills_in_mid_call, "calls": world.calls}
        report.update(seconds=round(time.monotonic() - began), **counts, faults=world.faults, **more)

    _warm_up(world)
    baseline = _steady_census(home, root)
    tell(at_start=census.totals(baseline) | census.growth(home))
    for index, goal in enumerate(steps_to(cycles)):
        kinds = VICTIMS[: 2 * index] if victims is None else victims
        # The last third keeps one daemon, since a new one would hide what the old one had leaked.
        calm = goal - (goal - world.cycles.total()) // 3
        quota = goal // CYCLES_PER_KILL if kinds else 0
        while world.cycles.total() < goal or world.kills.total() < quota:
            early = world.cycles.total() < calm
            allowed = [each for each in kinds if early or each in ("client", "sandbox")] or kinds
            behind = world.kills.total() < min(quota, 1 + world.cycles.total() // CYCLES_PER_KILL)
            with _noting_faults(world, keep_going):
                _turn(world, allowed if behind else ())
            tell()
        with _noting_faults(world, keep_going):
            _clear(world)
            found = census.return_to(baseline, home, root)
            tell(clean_at=world.cycles.total(), at_end=census.totals(found) | census.growth(home))
        report.show()
    expect("the faults", world.faults, [])
    require("Traceback" not in home.log(), "the daemon's log has a traceback")


@contextlib.contextmanager
def _noting_faults(world, keep_going):
    """After a fault the model no longer fits, so the mix goes on with new sandboxes."""
    try:
        yield
    except Exception as error:
        if not keep_going or len(world.faults) >= _MOST_FAULTS:
            raise
        world.faults.append(repr(error))
        world.trace(f"FAULT {traceback.format_exc()}")
        for sandbox in Sandbox.list():
            sandbox.terminate()
        world.boxes, world.victim, world.sent = [], None, list(world.server.seen)


def _turn(world, victims):
    dice = world.random
    if len(world.boxes) < 2:
        operations.create(world, None)
    box = dice.choice(world.boxes)
    world.trace(f"{box.sandbox.id} {box.state}{' recover' * box.recover}")
    victim = dice.choices(victims, [_ODDS[each] for each in victims])[0] if victims else None
    if victim == "sandbox":
        deaths.kill_sandbox(world, box)
    elif victim == "host":
        deaths.kill_host(world)
    elif victim == "shutdown":
        deaths.shut_host_down(world)
    else:
        possible = [(each, weight) for each, weight, fits in operations.OPERATIONS if fits(world, box)]
        # Under a kill, the rare operations get a larger share.
        weights = [weight**0.4 if victim else weight for _, weight in possible]
        world.victim = victim
        dice.choices(possible, weights)[0][0](world, box)
        world.victim = None
    world.check_records()


def _warm_up(world):
    """Have the daemon build what it keeps, such as booted checkpoints, before anything is counted."""
    Secret.set(operations.SECRET, "the soak's own secret", hosts=["host.torpor.internal"])
    operations.create(world, None)
    for operation in (errands.ask, errands.visit, errands.send, operations.stop, operations.start):
        operation(world, world.boxes[0])
    world.boxes[0].sandbox.pause("archive")
    _clear(world)


def _clear(world):
    """Check every sandbox and named checkpoint for the last time, and delete them."""
    for box in list(world.boxes):
        box.sandbox.start() if box.state == "stopped" else box.sandbox.resume()
        box.check()
        operations.terminate(world, box)
    while world.named:
        checkpoint, contents, _ = world.named.pop()
        with Sandbox.create(checkpoint=checkpoint.id) as sandbox:
            expect(f"checkpoint {checkpoint.id}", operations.Box(sandbox, False).look(), contents)
        checkpoint.delete()
    Sandbox.create().terminate()  # which refills the pool
    for path in (world.home.path / "archive").rglob(".*.tmp"):  # a killed upload's; gc spares new ones
        with contextlib.suppress(FileNotFoundError):
            os.utime(path, (0, 0))
    until(lambda: errands.collect(world, None) == 0, every=1)  # an upload may still hold a checkpoint


def _steady_census(home, root):
    seen = [None]
    for _ in range(120):
        seen.append(census.take(home, root))
        if not errands.request("GET", "/daemon")["pool"]["filling"] and seen[-1] == seen[-2]:
            return seen[-1]
        time.sleep(1)
    raise TimeoutError("the daemon did not come to rest")
