"""A request waits for a service that is starting, and for nothing else."""

from support.ordinary_programs import SLOW_SERVER, holds_a_request_after_a_start
from support.programs import shell
from support.sites import PORT, RAW_PORT, dial, get, read_all
from support.threads import Threads

from torpor import Sandbox


def test_after_a_start_a_copy_and_a_restart_of_the_service(sandbox):
    holds_a_request_after_a_start(sandbox)

    copy = Sandbox.create(checkpoint=sandbox.checkpoint(memory=False))
    with dial(copy.listener(PORT, tcp=True)) as raw:
        raw.sendall(b"GET /page HTTP/1.0\r\n\r\n")
        assert read_all(raw).endswith(b"<h1>inside</h1>")

    (service,) = sandbox.processes()
    shell(sandbox, f"kill -9 {service.pid}")
    assert get(sandbox.listener(PORT)).status_code == 200


def test_after_a_recovery(home):
    sandbox = Sandbox.create(recover=True)
    web = sandbox.listener(PORT)
    sandbox.spawn(SLOW_SERVER)
    home.kill_guest(sandbox)
    assert get(web).status_code == 200


def test_the_wait_ends_with_the_service(sandbox):
    service = sandbox.spawn("sleep 600", service=True)
    with Threads(1) as threads:
        held = threads.submit(get, sandbox.listener(RAW_PORT), timeout=20)  # less than the whole wait
        shell(sandbox, "sleep 0.5")
        assert not held.done()
        service.kill()
        assert held.result().status_code == 502
