"""Agent loops that wait on a slow stand-in for a model, and on approvals: metered against wall time."""

import http.server
import json
import random
import threading
import time

from support.counting import EGRESS

from soak import expect, require
from torpor import Approval, Sandbox

SETTINGS = {}
WAYS = ("unmodified", "torpor request")  # frozen in place while it waits, or asleep
TURNS_PER_APPROVAL = 3

AGENT = """
import json, subprocess, sys, urllib.request
url, way, name, turns, every = *sys.argv[1:4], *map(int, sys.argv[4:])
heard = []
for turn in range(1, turns + 1):
    prompt = f"{name}/{turn}"
    if way == "unmodified":
        command = urllib.request.urlopen(url, prompt.encode()).read().decode()
    else:
        command = subprocess.check_output(["torpor", "request", "POST", url, "-d", prompt], text=True)
    risky = ["torpor", "ask", prompt, "--"] if turn % every == 0 else []
    subprocess.run([*risky, "sh", "-c", command], check=True, stdout=subprocess.DEVNULL)
    heard.append(command)
print(json.dumps([heard, open("log").read().split()]))
"""


def reply_to(prompt):
    return f"echo {prompt} >> log"


def _around(seconds, prompt):
    """Between half and one and a half times, and the same in every run."""
    return seconds * random.Random(prompt).uniform(0.5, 1.5)


class Model(http.server.ThreadingHTTPServer):
    """It thinks for about `seconds`, and answers with a command."""

    def __init__(self, seconds):
        super().__init__(("127.0.0.1", 0), _Thinker)
        self.seconds, self.prompts = seconds, []
        self.url = f"http://{EGRESS[0]}:{self.server_address[1]}/"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Thinker(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        prompt = self.rfile.read(int(self.headers["Content-Length"])).decode()
        self.server.prompts.append(prompt)
        time.sleep(_around(self.server.seconds, prompt))
        self.send_response(200)
        self.send_header("Content-Length", str(len(reply := reply_to(prompt).encode())))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *arguments):
        pass


class Agent:
    def __init__(self, number, model, turns):
        self.name, self.way = f"agent{number}", WAYS[number % len(WAYS)]
        self.prompts = [f"{self.name}/{turn}" for turn in range(1, turns + 1)]
        self._began, self.wall_seconds = time.monotonic(), None
        self.sandbox = Sandbox.create(name=self.name, egress=EGRESS)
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
        """Each reply was heard, and each command run, once and in order."""
        expect(f"the error of {self.name}", self.error, None)
        expect(f"the end of {self.name}", (self._result.exit_code, self._result.stderr), (0, ""))
        wanted = [list(map(reply_to, self.prompts)), self.prompts]
        expect(f"the work of {self.name}", json.loads(self._result.stdout), wanted)
        used = self.sandbox.usage()
        accounted = used.active_seconds + used.frozen_seconds + used.resting_seconds
        require(0 < accounted <= self.wall_seconds, f"{self.name} has {accounted} s on its meter")


def run(home, report, *, agents, turns, think, review):
    Sandbox.create().terminate()  # so that no agent's time includes building the booted checkpoint
    with Model(think) as model:
        swarm = [Agent(number, model, turns) for number in range(agents)]
        approved = []
        deadline = time.monotonic() + 120 + 2 * turns * (think + review + agents)
        while any(agent.is_working() for agent in swarm):
            require(time.monotonic() < deadline, "an agent is stuck")
            for approval in Approval.list():
                if time.time() - approval.created_at >= _around(review, approval.question):
                    approved.append(approval.approve().question)
            report.update(model_calls=len(model.prompts), approvals=len(approved))
            time.sleep(0.25)
    for agent in swarm:
        agent.check()
    expect("what the model was asked", sorted(model.prompts), sorted(p for a in swarm for p in a.prompts))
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
