"""Processes across rests and daemon restarts, and the rests that keep files only."""

import time

import pytest
from support.counter import add, start_counter
from support.waiting import refused, until

from torpor import Sandbox, TorporError

GATE = "until [ -e go ]; do sleep .05; done"


def text(process, **options):
    return b"".join(chunk.data for chunk in process.output(**options)).decode()


@pytest.mark.parametrize("rest", ["pause", "sleep"])
def test_waiting_calls_go_on_across_a_rest_and_a_restart_and_wake_nothing(home, sandbox, threads, rest):
    script = rf"printf 'a\xe2\x82'; echo >> began; {GATE}; printf '\xacb'; exit 5"
    process = sandbox.spawn(script)
    calls = [threads.submit(sandbox.exec, script), threads.submit(process.wait)]
    followed = process.output()
    first = next(followed).data
    rest_of_it = threads.submit(lambda: b"".join(chunk.data for chunk in followed))
    until(lambda: sandbox.exec("wc -l < began").stdout == "2\n")
    state = getattr(sandbox, rest)(tier="disk").state
    home.kill_daemon()
    until(lambda: home.pid)  # the waiting calls start another
    time.sleep(1)
    assert (sandbox.info().state, sandbox.info().tier) == (state, "disk")
    sandbox.resume()
    sandbox.pause(tier="disk")
    sandbox.resume()
    sandbox.exec("touch go")
    assert [(call.result(60).stdout, call.result().exit_code) for call in calls] == [("a€b", 5)] * 2
    assert first + rest_of_it.result(60) == "a€b".encode()
    assert sandbox.exec("wc -l < began").stdout == "2\n"


def test_no_byte_is_lost_or_repeated_in_a_flowing_output(home, sandbox):
    script = "for i in $(seq 0 19); do seq $((i*50000+1)) $((i*50000+50000)); sleep .05; done"
    upsets = [home.kill_daemon, lambda: (sandbox.pause(tier="disk"), sandbox.resume()), home.stop_daemon]
    received = bytearray()
    for chunk in sandbox.spawn(script).output():
        assert chunk.offset == len(received)
        received += chunk.data
        if upsets and len(received) > (4 - len(upsets)) << 20:
            upsets.pop()()
    assert not upsets and received.split() == [b"%d" % number for number in range(1, 1_000_001)]


def test_a_pause_does_not_use_up_a_timeout(sandbox):
    process = sandbox.spawn("cat", timeout=4)
    sandbox.pause()
    time.sleep(4.5)
    sandbox.resume()
    process.write("in time", close=True)
    assert (process.wait().stdout, process.wait().timed_out) == ("in time", False)


@pytest.mark.parametrize("ending", ["terminate", "stop", "rollback", "crash"])
def test_an_exit_code_is_never_invented(home, sandbox, threads, ending):
    point = sandbox.checkpoint()
    call = threads.submit(sandbox.exec, "touch began; sleep 4000")
    until(lambda: sandbox.exec("ls began").exit_code == 0)
    moves = {"rollback": lambda: sandbox.rollback(point.id), "crash": lambda: home.kill_guest(sandbox)}
    (moves.get(ending) or getattr(sandbox, ending))()
    codes = {"terminate": "sandbox_terminated", "stop": "sandbox_stopped", "rollback": "process_lost"}
    assert isinstance(error := call.exception(60), TorporError)
    assert error.code == codes.get(ending, "sandbox_failed")


def test_a_service_restarts_with_back_off(sandbox):
    service = sandbox.spawn("date +%s.%N; exit 1", name="flaky", service=True)
    until(lambda: service.info().restarts >= 5)
    times = [float(line) for line in text(service, follow=False).split()]
    assert times[4] - times[3] >= 0.8
    service.kill()
    assert service.info().state == "exited"


def test_stop_keeps_files_and_services_only(sandbox):
    start_counter(sandbox)
    sandbox.exec("echo kept > file; echo temporary > /tmp/file; sudo rm /usr/bin/yes", check=True)
    options = {"name": "web", "service": True, "env": {"WORD": "up"}, "cwd": "/tmp", "user": "root"}
    before = sandbox.spawn("echo $WORD $PWD $USER; sleep 4000", **options)
    sandbox.spawn("sleep 4001", name="retired", service=True).kill()
    for rest in (lambda: None, lambda: sandbox.pause(tier="disk"), sandbox.sleep):
        rest()
        assert sandbox.stop().state == "stopped"
        with refused("sandbox_stopped"):
            sandbox.exec("true")
        sandbox.start()
        assert [(each.id, each.name) for each in sandbox.processes()] == [(before.id, "web")]
        assert next(sandbox.process("web").output()).data == b"up /tmp root\n"
        assert sandbox.exec("cat file /tmp/file; ls /usr/bin/yes").stdout == "kept\ntemporary\n"


def test_a_damaged_list_of_services_does_not_lock_the_files_in(sandbox):
    sandbox.spawn("sleep 4000", service=True)
    sandbox.exec("echo kept > file; echo '{' | sudo tee /var/lib/torpor/services.json", check=True)
    sandbox.stop()
    sandbox.start()
    assert "damaged" in text(sandbox.process("services"))
    assert sandbox.exec("cat file").stdout == "kept\n"


def test_a_files_only_checkpoint(sandbox):
    _, who = start_counter(sandbox)
    sandbox.spawn("sleep 4000", name="web", service=True)
    sandbox.exec("echo then > file")
    point = sandbox.checkpoint(memory=False)
    assert add(sandbox, 2) == (2, who)
    sandbox.exec("echo now > file")
    sandbox.rollback(point.id)
    for each in (sandbox, Sandbox.create(checkpoint=point.id)):
        assert [process.name for process in each.processes()] == ["web"]
        assert each.exec("cat file").stdout == "then\n"
