"""`torpor forward`, `ssh -L` and `ssh -D`, and the tunnel under them."""

import json
import random
import signal
import socket

import pytest
from support.ports import free_port
from support.ssh import dial, echoed, forwarding, ping
from support.waiting import until
from websockets.sync.client import unix_connect

from torpor import Sandbox

DATA = random.Random(0).randbytes(5 << 20)


def test_forward(box, threads):
    with forwarding(box, 7000, 7001) as (process, port, closed):
        assert list(threads.map(echoed, [dial(port) for _ in range(3)], [DATA] * 3)) == [DATA] * 3
        box.sleep("disk")
        ping(held := dial(port))
        box.sleep("disk")
        assert echoed(held, b"after") == b"after"
        with pytest.raises(ConnectionResetError), dial(closed) as refused:
            refused.recv(1)
        assert "[port_closed]" in process.stderr.readline()
        assert box.listeners() == []
        ping(held := dial(port))
        process.send_signal(signal.SIGINT)
        with pytest.raises(ConnectionResetError), held:
            held.recv(1)
        assert (process.wait(60), process.stderr.read().strip()) == (130, "")


@pytest.mark.parametrize(
    ("ports", "code"),
    [
        *((each, "invalid_port") for each in ("0", "http", "70000:80", "1:2:3", "0:15080")),
        ("{taken}:80", "local_port_taken"),
    ],
)
def test_forward_refuses(box, home, ports, code):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = home.cli("forward", box.id, ports.format(taken=taken.getsockname()[1]), check=False)
    assert done.returncode == 1 and done.stderr.endswith(f"[{code}]\n")


def test_ssh_forwards_a_port(ssh, box):
    ssh.run("ssh", "-O", "forward", "-L", f"127.0.0.1:{(port := free_port())}:localhost:7000", ssh.host)
    assert echoed(dial(port), DATA) == DATA
    ping(held := dial(port))
    box.sleep("disk")
    assert echoed(held, b"after") == b"after"


def test_ssh_forwards_by_socks_as_an_editor_does(ssh):
    ssh.run("ssh", "-O", "forward", "-D", f"127.0.0.1:{(port := free_port())}", ssh.host)
    connection = dial(port)
    connection.sendall(b"\4\1" + (7000).to_bytes(2) + socket.inet_aton("127.0.0.1") + b"\0")
    assert connection.recv(8)[1] == 0x5A
    assert echoed(connection, b"socks") == b"socks"


@pytest.mark.parametrize(
    ("to", "code"), [("localhost:7001", "port_closed"), ("db.invalid:80", "not_loopback")]
)
def test_ssh_says_why_it_cannot_forward(ssh, to, code):
    assert ssh.run("ssh", "-W", to, ssh.host, check=False).returncode == 255
    assert f"[{code}]".encode() in ssh.master.stderr.readline()


def tunnel(home, box):
    return unix_connect(str(home.path / "daemon.sock"), f"ws://x/v1/sandboxes/{box.id}/ports/7000/tunnel")


@pytest.mark.parametrize("messages", [["hello"], ['{"type": "close"}', b"more"]])
def test_a_tunnel_refuses_other_messages(home, messages):
    holds = "import socket, time; s = socket.create_server(('127.0.0.1', 7000)); time.sleep(600)"
    (sandbox := Sandbox.create()).spawn(["python3", "-c", holds], service=True)
    with tunnel(home, sandbox) as connection:
        assert json.loads(connection.recv(60)) == {"type": "opened"}
        for message in messages:
            connection.send(message)
        assert json.loads(connection.recv(60))["error"]["code"] == "invalid_argument"


def test_a_client_that_goes_leaves_no_connection_in_the_sandbox(home, box):
    def established():
        return box.exec(["grep", "-c", ":1B58 .* 01 ", "/proc/net/tcp"]).stdout != "0\n"

    with tunnel(home, box) as connection:
        connection.recv(60)
        assert established()
    until(lambda: not established())
