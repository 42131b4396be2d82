"""Killing a sandbox, cutting the power or shutting the host down, and what the manual allows to follow."""

from support.homes import kill
from support.waiting import until

from soak import expect, kills, model, operations, require
from soak.model import PATIENCE, RESTING


def kill_sandbox(world, box):
    """Kill its guest, mostly in the middle of a call on it."""
    instance = box.sandbox.info().instance_id
    if (keeper := world.home.keepers().get(instance)) is None:
        return
    name, call, acknowledge = _choose_call(world, box)
    outcome, under_way = kills.during(
        call, world.moment_in(name), lambda _: _kill_keeper(world, instance, keeper)
    )
    world.count_kill("sandbox", under_way)
    if "error" in outcome:
        world.trace(f"  {outcome['error']}")
        require(outcome["code"] not in (None, "internal"), f"{name} failed with {outcome['error']}")
        require(name != "write", f"a command was not recovered: {outcome['error']}")
        box.saved &= name != "resume"
    else:
        acknowledge()
    _follow(world, box, instance, unsure="error" in outcome)


def _kill_keeper(world, instance, pid):
    if world.home.keepers().get(instance) == pid:  # the call may have ended it
        kill(pid)


def _choose_call(world, box):
    if box.state in RESTING:
        if world.random.random() < 0.5:
            return "info", box.sandbox.info, lambda: None
        return "resume", world.keyed("resume", box.sandbox.resume), lambda: box.runs_with(box.contents)
    if box.recover and world.random.random() < 0.5:
        number = next(world.numbers)
        call = world.keyed("write", box.sandbox.exec, model.command(number), timeout=PATIENCE)
        return "write", call, lambda: box.runs_with(box.contents.after_write(number))
    name, options = operations.choose_rest(world, box)
    call = world.keyed(name, getattr(box.sandbox, name), **options)
    return name, call, lambda: operations.rested(box, name, options["wait"])


def shut_host_down(world):
    """A planned shutdown, after which every sandbox is as it was, with the same processes."""
    world.home.start_daemon()
    world.home.shut_down()
    world.count_kill("shutdown", False)
    for box in world.boxes:
        until(lambda box=box: box.sandbox.info().state in (box.state, "failed"), PATIENCE)
        expect(f"the state of {box.sandbox.id} after a shutdown", box.sandbox.info().state, box.state)
        box.is_durable()
        if box.state == "running":
            box.check()


def kill_host(world):
    """What a power cut does to processes: the daemon and every guest end at once."""
    instances = {box: box.sandbox.info().instance_id for box in world.boxes}
    world.home.wipe_processes()
    world.count_kill("host", False)
    for box, instance in instances.items():
        if instance is not None:
            _follow(world, box, instance)


def _follow(world, box, instance, *, unsure=False):
    """Only a sandbox that is neither saved nor recoverable may fail. Any other has lost nothing.

    `unsure` says that a call has failed, which may have had its effect.
    """

    def settled():
        info = box.sandbox.info()
        return info.instance_id != instance and "recovering" not in (info.awake_because or "") and info

    info = until(settled, PATIENCE)
    world.trace(f"  {box.sandbox.id} is {info.state}: {info.reason}")
    if info.state == "failed":
        require(not (box.saved or box.recover), f"{box.sandbox.id} failed, and need not have: {info.reason}")
        return _revive(world, box)
    if info.state != box.state:
        woken = box.recover and (box.state, info.state) == ("sleeping", "running")  # by its replay
        require((unsure or woken) and not box.saved, f"{box.sandbox.id} is {info.state}, not {box.state}")
        box.state = info.state
    if box.state == "running":
        box.check()


def _revive(world, box):
    box.state = "failed"
    if box.checkpoints and world.random.random() < 0.5:
        return operations.rollback(world, box)
    info = world.call("start", box.sandbox.start)
    expect("the state after a start", info.state, "running")
    require("it had failed" in (info.warning or ""), f"{box.sandbox.id} started with no word of its loss")
    found = box.look()
    require(found in box.fallbacks, f"{box.sandbox.id} started with {found}, not one of {box.fallbacks}")
    box.runs_with(found)
    box.is_durable()
    box.check()
