"""The state of a mix: its model, its dice and its counts, and the one way in which it makes a call."""

import functools
import itertools
import random
import time
from collections import Counter

from support.homes import kill

from soak import expect, kills
from torpor import Sandbox


class World:
    def __init__(self, home, server, seed, trace=lambda line: None):
        self.home, self.random, self.trace = home, random.Random(seed), trace
        self.server, self.sent = server, []  # a `CountingServer`, and what sandboxes have sent to it
        self.boxes, self.faults = [], []
        self.named = []  # checkpoints that outlive their sandbox, each with its contents and `recover`
        self.numbers = itertools.count(1)
        self.cycles, self.kills, self.calls = Counter(), Counter(), Counter()
        self.kills_in_mid_call = 0
        self.victim = None  # "client" or "daemon", to be killed during a coming call
        self._seconds = {}

    def keyed(self, name, call, *arguments, **options):
        """The call, bound to a new idempotency key."""
        self.calls[name] += 1
        self.trace(f"  {name} {arguments or ''!s:.40} {options or ''}")
        return functools.partial(call, *arguments, **options, idempotency_key=f"soak-{next(self.numbers)}")

    def moment_in(self, name):
        """A delay that will probably end while a call of this kind is under way."""
        return self.random.random() * self._seconds.get(name, 0.05)

    def call(self, name, call, /, *arguments, **options):
        """Make a call that must succeed, and have one effect, whoever is killed meanwhile."""
        keyed = self.keyed(name, call, *arguments, **options)
        victim, self.victim = self.victim, None
        if victim is None:
            began = time.monotonic()
            answer = keyed()
            self._seconds[name] = time.monotonic() - began
            return answer
        if victim == "daemon" and name in kills.POINTS and self.random.random() < 0.7:
            point = self.random.choice(kills.POINTS[name])
            outcome, died = kills.at_point(keyed, self.home, point)
            if died:
                self.count_kill(victim, True, point)
        else:
            strike = self._kill_daemon if victim == "daemon" else lambda client: kill(client.pid)
            outcome, under_way = kills.during(keyed, self.moment_in(name), strike)
            if under_way or victim == "daemon":
                self.count_kill(victim, under_way)
        return kills.repeat(keyed, outcome)

    def _kill_daemon(self, _):
        self.home.kill_daemon()

    def count_kill(self, victim, in_mid_call, point=""):
        self.trace(f"  killed the {victim} {'in mid-call' if in_mid_call else 'between calls'} {point}")
        self.kills[victim] += 1
        self.kills_in_mid_call += in_mid_call

    def check_records(self):
        """The daemon lists exactly the model's sandboxes, each in the model's state."""
        expect("what the server was sent", self.server.seen, self.sent)
        listed = {each.id: each.last_info for each in Sandbox.list()}
        expect(
            "the list of sandboxes",
            {name: (info.state, info.labels) for name, info in listed.items()},
            {box.sandbox.id: (box.state, box.labels) for box in self.boxes},
        )
        for box in self.boxes:
            if box.saved:
                expect(f"whether {box.sandbox.id} is saved", listed[box.sandbox.id].saved, True)
            elif listed[box.sandbox.id].saved:
                box.saved = True
                box.is_durable()
            box.files_are_saved(listed[box.sandbox.id])
