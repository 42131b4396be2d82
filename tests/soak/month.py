"""Thirty days on an injected clock: a sandbox asks, sinks through every tier, and is answered at last."""

import math

from support.asking import asks, falls_asleep
from support.counter import add, start_counter
from support.waiting import until

from soak import expect, require
from soak.clocked import ClockedDaemon
from torpor import Approval, Sandbox

HOUR, DAY = 3600, 86400
DAYS, WORK_BEFORE, WORK_AFTER = 30, 600, 300
KILL_DAY, REBOOT_DAY = 10, 20
VCPU_HOUR, GIB_HOUR, STORED_GB_HOUR = 0.04, 0.01, 0.0002
SETTINGS = {
    "TORPOR_POOL_SIZE": "0",
    "TORPOR_AUTOSAVE": "off",  # it runs on real time, so the stored bytes could not be foretold
    "TORPOR_PRICE_VCPU_HOUR": str(VCPU_HOUR),
    "TORPOR_PRICE_GIB_HOUR": str(GIB_HOUR),
    "TORPOR_PRICE_STORED_GB_HOUR": str(STORED_GB_HOUR),
}


def run(home, report):
    with ClockedDaemon(home) as daemon:
        sandbox = Sandbox.create(cpus=2, memory_mb=512)
        _, who = start_counter(sandbox)
        add(sandbox, 7)
        sandbox.files.write("plan", "the plan\n")
        daemon.advance(WORK_BEFORE)
        process, approval = asks(
            sandbox, "'Go on?' --guard plan --expires-in 31d -- sh -c 'cat plan >> done'"
        )
        falls_asleep(sandbox)

        _wait_a_month(home, daemon, sandbox, report)
        stored = sandbox.usage().stored_bytes
        expect("the approval on the last day", Approval.get(approval.id).status, "pending")
        approval.approve("at last")
        until(lambda: sandbox.info().state == "running")  # by the decision, since no call has woken it
        result = process.wait(120)
        expect("what `torpor ask` gave", (result.exit_code, result.stdout), (0, "at last\n"))
        expect("what the approved command wrote", sandbox.files.read("done"), b"the plan\n")
        expect("the program that was running", add(sandbox, 1), (8, who))

        daemon.advance(WORK_AFTER)
        sandbox.terminate()
        daemon.advance(DAY)
        report.update(**_check_the_bill(sandbox, stored))
    require("Traceback" not in home.log(), "the daemon's log has a traceback")
    report.show()


def _wait_a_month(home, daemon, sandbox, report):
    asked = daemon.now

    def check(rested, tier):
        daemon.advance(asked + rested - daemon.now)
        until(lambda: sandbox.info().tier == tier, 120)
        used = sandbox.usage()
        found = sandbox.info().state, used.active_seconds, used.resting_seconds
        expect(f"the state and the meter after {rested} s", found, ("sleeping", WORK_BEFORE, rested))
        report.update(days=rested // DAY)

    check(59, "memory")
    check(60, "disk")
    until(lambda: not home.keepers())
    check(DAY - 1, "disk")
    for day in range(1, DAYS + 1):
        if day in (KILL_DAY, REBOOT_DAY):
            daemon.be_down(HOUR / 2, reboot=day == REBOOT_DAY)
        check(day * DAY + (day < DAYS) * HOUR, "archive")
    expect("the local checkpoints", list(home.path.glob("checkpoints/*")), [])
    sank = {event.data["tier"]: event.at - asked for event in sandbox.events(kinds=["sank"])}
    expect("when it sank", sank, {"disk": 60, "archive": DAY + HOUR})


def _check_the_bill(sandbox, stored):
    """Against sums made here, from the times that this module chose."""
    used, active, resting = sandbox.usage(), WORK_BEFORE + WORK_AFTER, DAYS * DAY
    expect(
        "the meter", (used.active_seconds, used.resting_seconds, used.frozen_seconds), (active, resting, 0)
    )
    awake_hour, gb_hours = 2 * VCPU_HOUR + 0.5 * GIB_HOUR, stored / 1e9 * (resting + WORK_AFTER) / HOUR
    days = Sandbox.project_usage("day").rows
    for what, found, wanted in [
        ("storage", used.stored_gb_hours, gb_hours),
        ("the cost", used.cost, active / HOUR * awake_hour + gb_hours * STORED_GB_HOUR),
        ("the saving", used.saved, resting / HOUR * awake_hour),
        ("the days' active time", sum(row.active_seconds for row in days), active),
        ("the days' resting time", sum(row.resting_seconds for row in days), resting),
        ("the days' cost", sum(row.cost for row in days), used.cost),
    ]:
        require(wanted and math.isclose(found, wanted, rel_tol=1e-9), f"{what} is {found}, not {wanted}")
    names = ("active_seconds", "resting_seconds", "cost", "saved")
    return {name: getattr(used, name) for name in names} | {"stored_bytes": stored}
