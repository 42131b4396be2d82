"""Harbor's own command on tasks of ours, through Torpor's environment and through Harbor's E2B one."""

import functools
import http.server
import json
import re
import signal
import subprocess
import threading

import pytest
from support.frameworks import leaving_nothing, offline, passed_cases, write
from support.generated import ROOT
from support.waiting import until

from torpor import Group, Sandbox

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

EXAMPLE = re.search(r"```sh\n(.*?)```", (ROOT / "docs/harbor.md").read_text(), re.S)[1]
MAKE_HELLO, _, RUN = EXAMPLE.strip().rpartition("\n")
BASE = '[environment]\ndocker_image = "base"\n'


def task(folder, config, solution="true", check="true", **environment):
    """A task whose reward is 1 if every line of `check` succeeds."""
    verify = f"#!/bin/bash\n(\nset -ex\n{check}\n)\necho $(( $? == 0 )) > /logs/verifier/reward.txt\n"
    files = {"instruction.md": "Do it.", "task.toml": config, "tests/test.sh": verify}
    files["solution/solve.sh"] = f"#!/bin/bash\nset -ex\n{solution}\n"
    (write(folder, files) / "environment").mkdir()
    names = {"compose": "docker-compose.yaml"}
    write(folder / "environment", {names.get(name, name): text for name, text in environment.items()})


def outcomes(folder, command, **variables):
    """Run a job into `jobs/last`. By task, give its reward, or its error if it has none."""
    with leaving_nothing(), offline(folder) as env:
        script = f"rm -rf jobs; exec {command} --job-name last"
        subprocess.run(["sh", "-c", script], cwd=folder, env=env | variables, check=True, timeout=840)
    for log in [*folder.glob("jobs/last/*/*/*.txt")]:
        print(log, log.read_text()[-1500:])  # shown when the test fails
    found = {}
    for file in folder.glob("jobs/last/*/result.json"):
        trial = json.loads(file.read_text())
        verdict, error = trial["verifier_result"], trial["exception_info"]
        found[trial["task_name"]] = verdict["rewards"]["reward"] if verdict else error["exception_message"]
    return found


@pytest.fixture
def outside(tmp_path):
    """The URL at which a sandbox finds a server of the host, if its rules allow 127.0.0.1."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://host.torpor.internal:{server.server_port}/"
        server.shutdown()


def several_services(folder, outside):
    config = """
    artifacts = [{source = "/home/user/orders", service = "shop"}, "/logs/artifacts"]
    [environment]
    network_mode = "no-network"
    env = {PRICE = "$5 each"}
    [verifier]
    network_mode = "allowlist"
    allowed_hosts = ["127.0.0.1"]
    [[verifier.collect]]
    service = "shop"
    command = "echo collected >> orders"
    """
    compose = """
    services:
      main:
        depends_on: {shop: {condition: service_healthy}}
        networks: [default, inner]
        environment: [SHOP=http://shop:8000]
        volumes: ["${HOST_VERIFIER_LOGS_PATH}:${ENV_VERIFIER_LOGS_PATH}"]
      shop:
        image: base
        networks: [inner]
        volumes: ["./shop:/srv/shop.py:ro"]
        command: python3 /srv/shop.py
        healthcheck: {test: "curl -fs localhost:8000"}
    networks: {inner: {internal: true}}
    """
    shop = f"""
    import http.server, os
    class Shop(http.server.SimpleHTTPRequestHandler):
        def do_POST(self):
            with open("orders", "ab") as orders:
                orders.write(self.rfile.read(int(self.headers["Content-Length"])) + b"\\n")
            self.do_HEAD()
        def do_PUT(self):
            self.send_error(409 if os.system("curl -fs {outside}") else 410)
    http.server.HTTPServer(("", 8000), Shop).serve_forever()
    """
    solution = f'curl -fs {outside} && exit 1\ncurl -fs -d "$PRICE" $SHOP'
    check = f"""curl -fs {outside}
    [ $(curl -s -o /dev/null -w '%{{http_code}}' -X PUT $SHOP) = 409 ]
    curl -fs $SHOP/orders | grep -Fx '$5 each'"""
    task(folder, config, solution, check, Dockerfile="FROM base", compose=compose, shop=shop)


def users_and_limits(folder):
    config = """
    [agent]
    user = "nobody"
    [verifier]
    user = 0
    [environment]
    docker_image = "base"
    workdir = "/tmp"
    cpus = 0.5
    memory_mb = 512
    storage_mb = 300
    """
    check = """[ $(id -u) = 0 ]
    [ $(df -m --output=size / | tail -1) -le 300 ]
    [ "$(cat /tmp/answer)" = "given nobody /tmp" ]"""
    solution = "sudo true && exit 1\necho $(cat given) $(whoami) $PWD > answer"
    task(folder, config, solution, check, given="given")


def test_the_oracle_scores_1_and_an_agent_that_does_nothing_0(home, tmp_path, outside):
    subprocess.run(["sh", "-ec", MAKE_HELLO], cwd=tmp_path, check=True)
    several_services(tmp_path / "tasks/services", outside)
    users_and_limits(tmp_path / "tasks/settings")
    names = "hello", "services", "settings"
    assert outcomes(tmp_path, RUN) == dict.fromkeys(names, 1)
    (orders,) = tmp_path.glob("jobs/last/services*/artifacts/**/orders")
    assert orders.read_text() == "$5 each\ncollected\n"
    assert outcomes(tmp_path, RUN.replace("oracle", "nop")) == dict.fromkeys(names, 0)


def test_refusals_failures_and_timeouts_leave_nothing(home, tmp_path):
    tasks, other = tmp_path / "tasks", "services:\n  other:\n    image: base\n    "
    task(tasks / "privileged", BASE, compose=other + "privileged: true")
    task(tasks / "build", "", Dockerfile="FROM base\nONBUILD RUN true")
    task(tasks / "start", BASE + "build_timeout_sec = 2", compose=other + "healthcheck: {test: 'false'}")
    task(tasks / "late", BASE + "[agent]\ntimeout_sec = 1", "sleep 600")  # which Harbor still verifies
    # The verifier has a sandbox of its own, and `main` is stopped before the other service is read.
    apart = 'artifacts = [{source = "/etc/passwd", service = "other"}, "/tmp/made"]\n' + BASE
    apart += '[verifier]\nenvironment_mode = "separate"'
    solution, check = "touch /tmp/made /tmp/left", "[ -e /tmp/made ]\n[ ! -e /tmp/left ]"
    task(tasks / "apart", apart, solution, check, compose=other)
    found = outcomes(tmp_path, RUN)
    assert (found.pop("late"), found.pop("apart")) == (1, 1)
    expected = {
        "privileged": "docker-compose.yaml, line 4: services.other.privileged",
        "build": "ONBUILD",
        "start": "timed out",
    }
    assert {name: said for name, said in expected.items() if said not in found[name]} == {}


def test_the_environments_own_calls(home, tmp_path):
    with leaving_nothing():
        assert passed_cases("harbor_cases.py", tmp_path)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_nothing(home, tmp_path, number):
    """One trial is in its agent's command, and the other is still starting."""
    limits = BASE + "cpus = 0.5\nmemory_mb = 512\n"
    task(tmp_path / "tasks/running", limits, "touch /tmp/begun; sleep 600")
    task(tmp_path / "tasks/starting", BASE, compose="services: {main: {healthcheck: {test: 'false'}}}")
    write(tmp_path, {"data/note": "mounted"})
    mounts = json.dumps([{"type": "bind", "source": "data", "target": "/data", "read_only": True}])

    def members():
        found = Sandbox.list(labels={"framework": "harbor"})
        return len(found) == 2 and next((each for each in found if each.files.exists("/tmp/begun")), None)

    command = [*RUN.split(), "--mounts", mounts]
    with (
        leaving_nothing(),
        offline(tmp_path) as env,
        subprocess.Popen(command, cwd=tmp_path, env=env) as harbor,
    ):
        try:
            main = until(members, 120, 0.2)
            assert (main.last_info.cpus, main.last_info.memory_mb, main.last_info.egress) == (0.5, 512, None)
            assert main.files.read_text("/data/note") == "mounted"
            assert len(Group.list({"framework": "harbor"})) == 2
            harbor.send_signal(number)
            harbor.wait(120)
        finally:
            harbor.kill()


@pytest.mark.long
def test_unmodified_harbor_passes_through_its_e2b_environment(new_home, tmp_path):
    variables = new_home().json("e2b", "env")
    # Through E2B's API, this is the name of the built-in image. Any other could be pulled.
    dockerfile = "FROM e2bdev/base\nUSER root\nWORKDIR /app\nRUN echo built > given"
    check = '[ "$(cat /app/answer)" = "built /app" ]'
    task(tmp_path / "tasks/built", "", "echo $(cat given) $PWD > answer", check, Dockerfile=dockerfile)
    for agent, reward in (("oracle", 1), ("nop", 0)):
        assert outcomes(tmp_path, f"harbor run -p tasks -a {agent} -e e2b", **variables) == {"built": reward}
