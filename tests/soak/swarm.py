"""Agent loops with real clients, which stream from a stand-in for a model, run tests and await approvals."""

import json
import os
import random
import threading
import time
from pathlib import Path

from soak import expect, require
from torpor import Approval, Image, Sandbox
from torpor.bench.model import Model, Reply

SETTINGS = {}
WAYS = ("openai", "anthropic")
TURNS_PER_APPROVAL = 3

# The model's last word names a function. The agent writes it and a test, runs all tests, and commits.
AGENT = """
import json, subprocess, sys
url, way, name, turns, every = *sys.argv[1:4], *map(int, sys.argv[4:])
if way == "openai":
    import openai
    create = openai.OpenAI(base_url=f"{url}/v1", api_key="none").chat.completions.create
    text_of = lambda each: each.choices[0].delta.content or ""
else:
    import anthropic
    create = anthropic.Anthropic(base_url=url, api_key="none").messages.create
    text_of = lambda each: each.delta.text if each.type == "content_block_delta" else ""
def run(*argv):
    return subprocess.run(argv, check=True, capture_output=True, text=True).stdout
run("sh", "-c", "git init -q && git config user.name Agent && git config user.email agent@example.test")
heard = []
for turn in range(1, turns + 1):
    prompt = f"{name}_{turn}"
    messages = [{"role": "user", "content": prompt}]
    events = create(model="stand-in", max_tokens=999, stream=True, messages=messages)
    heard.append("".join(map(text_of, events)))
    function = heard[-1].split()[-1]
    with open("work.py", "a") as code, open("test_work.py", "a") as tests:
        code.write(f"def {function}(values): return sorted(values)[{turn}]\\n")
        tests.write(f"def test_{function}(): import work; assert work.{function}(range(99)) == {turn}\\n")
    run("pytest", "-q", "test_work.py")
    run("git", "add", "work.py", "test_work.py")
    run(*(["torpor", "ask", prompt, "--"] if turn % every == 0 else []), "git", "commit", "-qm", function)
print(json.dumps([heard, run("git", "log", "--reverse", "--format=%s").split()]))
"""


def _around(mean, prompt):
    """Between half and one and a half times, and the same in every run."""
    return mean * random.Random(prompt).uniform(0.5, 1.5)


def reply_to(prompt, tokens):
    return "word " * round(_around(tokens, prompt)) + prompt


def _busy_seconds():
    user, nice, system, _, _, irq, soft = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + irq + soft) / os.sysconf("SC_CLK_TCK")


def _available_mib():
    return int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]) / 1024


class Agent:
    def __init__(self, number, model, turns, tokens):
        self.name, self.way = f"agent{number}", WAYS[number % len(WAYS)]
        self.prompts = [f"{self.name}_{turn}" for turn in range(1, turns + 1)]
        self._replies = [reply_to(prompt, tokens) for prompt in self.prompts]
        self._began, self.wall_seconds = time.monotonic(), None
        self.sandbox = Sandbox.create("swarm", self.name, egress=[model.rule])
        arguments = [model.url, self.way, self.name, str(turns), str(TURNS_PER_APPROVAL)]
        self.error = None
        self._thread = threading.Thread(target=self._run, args=[arguments], daemon=True)
        self._thread.start()

    def _run(self, arguments):
        try:
            with self.sandbox:
                self._result = self.sandbox.exec(["python3", "-c", AGENT, *arguments])
            self.wall_seconds = time.monotonic() - self._began
        except Exception as error:
            self.error = error

    def is_working(self):
        return self._thread.is_alive()

    def check(self):
        """Each reply was heard, and each commit made, once and in order."""
        expect(f"the error of {self.name}", self.error, None)
        expect(f"the end of {self.name}", (self._result.exit_code, self._result.stderr), (0, ""))
        wanted = [self._replies, self.prompts]
        expect(f"the work of {self.name}", json.loads(self._result.stdout), wanted)
        used = self.sandbox.usage()
        accounted = used.active_seconds + used.frozen_seconds + used.resting_seconds
        require(0 < accounted <= self.wall_seconds, f"{self.name} has {accounted} s on its meter")


def run(home, report, *, agents, turns, think, tokens, review):
    def script(request):
        prompt = request["messages"][0]["content"]
        return Reply(reply_to(prompt, tokens), think=_around(think, prompt))

    Image.base().pip("openai", "anthropic", "pytest").build("swarm")
    Sandbox.create("swarm").terminate()  # so that no agent's time includes building the booted checkpoint
    began, busy, available, used = time.monotonic(), _busy_seconds(), _available_mib(), []
    with Model(script) as model:
        swarm = [Agent(number, model, turns, tokens) for number in range(agents)]
        approved = []
        deadline = time.monotonic() + 120 + 2 * turns * (think + tokens / 30 + review + 3 * agents)
        while any(agent.is_working() for agent in swarm):
            require(time.monotonic() < deadline, "an agent is stuck")
            for approval in Approval.list():
                if time.time() - approval.created_at >= _around(review, approval.question):
                    approved.append(approval.approve().question)
            report.update(model_calls=len(model.requests), approvals=len(approved))
            used.append(available - _available_mib())
            time.sleep(0.25)
    host = {"seconds": time.monotonic() - began, "cpu_seconds": _busy_seconds() - busy}
    host |= {"mean_mib": sum(used) / len(used), "peak_mib": max(used)}
    report.update(host={name: round(value) for name, value in host.items()})
    for agent in swarm:
        agent.check()
    asked = [request["messages"][0]["content"] for request in model.requests]
    expect("what the model was asked", sorted(asked), sorted(p for a in swarm for p in a.prompts))
    risky = [each for agent in swarm for each in agent.prompts[TURNS_PER_APPROVAL - 1 :: TURNS_PER_APPROVAL]]
    expect("what was approved", sorted(approved), sorted(risky))
    require("Traceback" not in home.log(), "the daemon's log has a traceback")
    groups = {way: [agent for agent in swarm if agent.way == way] for way in WAYS[:agents]} | {"all": swarm}
    report.update(**{name: _figures(group) for name, group in groups.items()})
    report.show()


def _figures(agents):
    used = [agent.sandbox.usage() for agent in agents]
    sums = {"wall_seconds": sum(agent.wall_seconds for agent in agents)}
    for name in ("active_seconds", "frozen_seconds", "resting_seconds"):
        sums[name] = sum(getattr(each, name) for each in used)
    share = sums["active_seconds"] / sums["wall_seconds"]
    return {name: round(value, 1) for name, value in sums.items()} | {"metered_share": round(share, 4)}
