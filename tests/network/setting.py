"""What the tests of sandboxes on the network share."""

from egress.servers import WEB_CA

ALLOWED = ["api.test", "other.test", "git.test", "pkg.test", "127.0.0.1"]

# Prints what a connection to the echo server says, and sends it each line of input.
TALKER = """
import os, socket, sys, threading
port, proxied = int(sys.argv[1]), sys.argv[2] == "proxied"
if proxied:
    link = socket.create_connection(("127.0.0.1", int(os.environ["HTTPS_PROXY"].rpartition(":")[2])))
    link.sendall(b"CONNECT api.test:%d HTTP/1.1\\r\\nHost: api.test\\r\\n\\r\\n" % port)
else:
    link = socket.create_connection(("api.test", port))
threading.Thread(target=lambda: [link.sendall(line) for line in sys.stdin.buffer], daemon=True).start()
try:
    while data := link.recv(1000):
        os.write(1, data)
except ConnectionError:
    os.write(1, b"reset")
os._exit(0)
"""


def daemon_variables(folder):
    """Every name under .test is loopback, and nothing goes to a proxy that the host may have."""
    (folder / "ca.pem").write_bytes(WEB_CA.certificate)
    return {
        "SSL_CERT_FILE": str(folder / "ca.pem"),
        "TORPOR_STATIC_HOSTS": "*.test=127.0.0.1",
        "TORPOR_UPSTREAM_PROXY": "none",
        "TORPOR_POOL_SIZE": "0",
    }


def curl(sandbox, *arguments):
    return sandbox.exec(["curl", "-sS", "-m", "60", *arguments])


def read_until(process, text):
    seen = b""
    for chunk in process.output():
        if text in (seen := seen + chunk.data):
            return seen
    raise AssertionError(f"it ended after {seen!r}")


def talker(sandbox, echo, way):
    process = sandbox.spawn(["python3", "-c", TALKER, str(echo.port), way])
    read_until(process, b"hi\n")
    return process


def kinds(sandbox):
    return [event.kind for event in sandbox.events()]


def place(sandbox):
    info = sandbox.info()
    return info.state, info.tier
