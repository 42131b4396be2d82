"""A gVisor guest that rests in memory or waits in the pool is not scheduled, and one in a crowd is less."""

import time
from pathlib import Path

from support.counter import add, start_counter
from support.crowds import check_a_crowd
from support.waiting import until

from torpor import Sandbox
from torpor.runtime.gvisor.timer_slack import slack_for


def is_stopped(keeper):
    children = Path(f"/proc/{keeper}/task/{keeper}/children").read_text().split()
    return any("State:\tT" in Path(f"/proc/{pid}/status").read_text() for pid in children)


def test_it_goes_on_with_the_right_time_even_under_another_daemon(new_home):
    home = new_home(TORPOR_POOL_SIZE="1", TORPOR_MEMORY_TIER_TIME="1h")
    sandbox = Sandbox.create()
    _, who = start_counter(sandbox)
    for number in (1, 2):
        sandbox.pause()
        until(lambda: len(keepers := home.keepers()) == 3 and all(map(is_stopped, keepers.values())))
        if number == 2:
            home.kill_daemon()
        else:
            assert Sandbox.create().terminate() and sandbox.fork()[0].terminate()  # both kinds from the pool
        sandbox.resume()
        before = time.time()
        assert before - 0.1 < float(sandbox.exec("date +%s.%N").stdout) < time.time() + 0.1
        assert add(sandbox, 1) == (number, who)


def test_the_slack_has_steps_and_eases_late():
    slack, seen = 0, {}
    for awake in (*range(1, 31), *range(29, 0, -1)):
        if slack != (slack := slack_for(awake, 2, slack)):
            seen[awake] = slack
    assert seen == {1: 50_000, 9: 2_000_000, 25: 10_000_000, 18: 2_000_000, 6: 50_000}


def test_timers_are_slack_only_in_a_crowd(new_home):
    check_a_crowd(new_home(TORPOR_POOL_SIZE="0"))
