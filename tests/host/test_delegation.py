"""Control groups and logouts under each way to start a daemon, on the emulated host."""

import json
import os
from pathlib import Path

import pytest
from support.emulated import USER, EmulatedHost

pytestmark = [pytest.mark.slow, pytest.mark.hosts, pytest.mark.timeout(1800)]

CREATE = "box = Sandbox.create(name='box', cpus=0.8, memory_mb=256); _, who = start_counter(box)"
LIMITS = {"cpu.max": "80000", "memory.max": str(2 * (2 * 256 + 768) << 20), "memory.swap.max": "0"}
END = (
    "[each.terminate() for each in Sandbox.list()]; subprocess.run(['torpor', 'daemon', 'stop'], check=True)"
)
NOMAD_JOB = """
job "torpor" {
  group "host" {
    restart { delay = "1s" }
    task "daemon" {
      driver = "raw_exec"
      config {
        command = "/usr/local/bin/torpor"
        args    = ["serve"]
      }
      env { HOME = "/root" }
      resources { memory = 1500 }
    }
  }
}
"""


def within_minutes(command):
    return f"for n in $(seq 100); do {command} && exit; sleep 2; done; exit 1"


@pytest.fixture(scope="module")
def machine():
    files = {"nomad": Path(os.environ["TORPOR_TEST_TOOLS"], "conda/bin/nomad")}
    with EmulatedHost(python_only=True, settings='pool_size = 0\nautosave = "off"\n', files=files) as host:
        yield host


@pytest.fixture
def host(machine):
    yield machine
    machine.evaluate("None", f"if wire.daemon_pid(config.home()):\n    {END}")


@pytest.fixture(scope="module")
def roots_cache(machine):
    machine.set_up(root=True, self_test=True)


def test_doctor_reports_the_daemons_limits_and_swap_is_not_used(host):
    host.run("fallocate -l 256M /swap && chmod 600 /swap && mkswap /swap && swapon /swap", root=True)
    group = host.evaluate("str(guest_group(box))", CREATE)
    assert host.evaluate("limits_of(Sandbox.get('box'))") == LIMITS
    # The caller is in a login session, where it could make no group.
    checks = json.loads(host.run("torpor doctor --json").stdout)["checks"]
    assert "CPU by cgroup v2, memory by polling and cgroup v2" in [check["detail"] for check in checks]
    squeeze = f"cd {group}; timeout 10 sh -c 'echo 30M > memory.reclaim'; cat memory.swap.current"
    assert int(host.run(squeeze).stdout) == 0
    assert int(host.run(f"echo max > {group}/memory.swap.max; {squeeze}").stdout) > 0
    host.run("swapoff /swap", root=True)


def test_guests_keep_to_the_limits_of_a_unit_of_the_users_own(host):
    host.run(f"loginctl enable-linger {USER}", root=True)
    host.run("systemd-run --user --unit=mine -p MemoryMax=1500M -p TimeoutStopSec=7min torpor serve")
    above = "(guest_group(box).parents[1] / 'memory.max').read_text()"
    own, limits, cap = host.evaluate(
        f"[group_of(pid).name, limits_of(box), {above}]", f"pid = await_daemon(); {CREATE}"
    )
    assert (own, limits, int(cap)) == ("mine.service", LIMITS, 1500 << 20)
    assert host.run("systemctl --user show --value -p TimeoutStopUSec 'torpor-*.scope'").stdout == "7min\n"


def kill_at_logout(host, answer):
    rule = f"[Login]\nKillUserProcesses={answer}\n"
    host.run("cat > /etc/systemd/logind.conf; systemctl restart systemd-logind", root=True, input=rule)


@pytest.mark.parametrize("lingers", [True, False])
def test_a_logout_that_kills_processes_keeps_the_sandbox(host, lingers):
    host.run(f"loginctl {'enable' if lingers else 'disable'}-linger {USER}", root=True)
    kill_at_logout(host, "yes")
    try:
        *before, who = host.evaluate("[await_daemon(), box.info().instance_id, who]", CREATE)
        host.run(within_minutes(f"! pgrep -u {USER} -f torpor-holder"), root=True)
    finally:
        kill_at_logout(host, "no")
    answer, *after = host.evaluate(
        "[add(box := Sandbox.get('box'), 1), await_daemon(), box.info().instance_id]"
    )
    assert answer == [1, who]
    assert (after == before) is lingers  # otherwise it has been saved, and a new daemon has woken it


def test_guests_outlive_their_daemon_and_the_last_session(host):
    host.run(f"loginctl disable-linger {USER}", root=True)
    instance, who = host.evaluate("[box.info().instance_id, who]", CREATE)
    host.run("torpor daemon stop")
    host.run("sleep 20", root=True)  # logind stops a user's manager 10 s after the last session
    assert host.evaluate("[add(box := Sandbox.get('box'), 1), box.info().instance_id]") == [
        [1, who],
        instance,
    ]


def test_a_root_daemon_has_limits_and_volumes(host, roots_cache):
    write = "import os; open('/data/f', 'w').close(); print(os.stat('/data/f').st_uid)"
    work = f"""{CREATE}
limits = limits_of(box)
other = Sandbox.create(volumes={{'/data': Volume.create('data')}})
said = other.exec(['python3', '-c', {write!r}]).stdout
owners = [each.stat().st_uid for each in config.home().glob('volumes/*/f')]
{END}"""
    assert host.evaluate("[limits, said, owners]", work, root=True) == [LIMITS, "1000\n", [1000]]


def test_nomad_restarts_a_daemon_in_the_same_group(host, roots_cache):
    host.run("systemd-run --unit=nomad /opt/torpor/nomad agent -dev -log-level=warn", root=True)
    submit = within_minutes("/opt/torpor/nomad job run -detach job.hcl")
    host.run(f"cat > job.hcl; {submit}", root=True, input=NOMAD_JOB)
    work = f"""import os
former = await_daemon()
group = group_of(former)
{CREATE}
box.pause()
os.kill(former, 9)
same = group_of(await_daemon(former)) == group
box.resume()
within = "nomad.slice" in group.parts and guest_group(box).parent == group
found = [same, within, limits_of(box), add(box, 1) == (1, who)]
box.terminate()"""
    try:
        assert host.evaluate("found", work, root=True) == [True, True, {"cpu.max": "80000"}, True]
    finally:
        host.run("/opt/torpor/nomad job stop torpor; systemctl stop nomad", root=True)
