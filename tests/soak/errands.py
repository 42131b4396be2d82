"""The operations of a mix that use the features around the lifecycle."""

import httpx
from support.counting import EGRESS
from support.waiting import until

from soak import expect
from soak.model import ALIVE, PATIENCE, Box
from soak.operations import admit, has_room, operation, rested, write
from torpor import Approval, Sandbox
from torpor.cli.app import request

_PORT = 3000


@operation(3, {"running"})
def ask(world, box):
    approval = world.call("ask", box.sandbox.ask, "Go on?", guard=["ledger"])
    rested(box, "sleep", True)
    world.check_records()
    decide, status = world.random.choice([(approval.approve, "approved"), (approval.deny, "denied")])
    world.call("decide", decide, "because")
    expect("the decision", (approval.wait(PATIENCE).status, approval.comment), (status, "because"))
    write(world, box)


@operation(1, {"running"})
def visit(world, box):
    """A request to a listener wakes it, and reads the ledger."""
    server = world.call("spawn", box.sandbox.spawn, ["python3", "-um", "http.server", str(_PORT)])
    until(lambda: any(b"Serving" in chunk.data for chunk in server.output(follow=False)), PATIENCE)
    listener = world.call("listener", box.sandbox.listener, _PORT)
    world.call("sleep", box.sandbox.sleep, world.random.choice(["memory", "disk"]))
    rested(box, "sleep", True)
    page = httpx.get(f"{listener.url}/ledger", headers=listener.headers, timeout=PATIENCE, trust_env=False)
    expect("the page", (page.status_code, page.text.split()), (200, list(map(str, box.contents.ledger))))
    box.runs_with(box.contents)
    world.call("close", listener.close)
    world.call("kill", server.kill)
    server.wait(PATIENCE)


@operation(2, {"running"})
def send(world, box):
    """An outside effect. No later replay may repeat it."""
    world.sent.append(body := str(next(world.numbers)))
    world.calls["request"] += 1
    box.sandbox.exec(["torpor", "request", "-d", body, world.server.url], check=True, timeout=PATIENCE)


@operation(2, {"running"})
def post(world, box):
    """An outside effect that is recorded only if the sandbox has the secret."""
    world.sent.append(body := str(next(world.numbers)))
    world.calls["post"] += 1
    box.sandbox.exec(["curl", "-sfd", body, world.server.url], check=True, timeout=PATIENCE)


@operation(3, {"running"})
def run_approved(world, box):
    """One yes has one effect, even if the guest dies between the effect and the command's end."""
    sandbox, body = box.sandbox, str(next(world.numbers))
    allow = ["--allow", f"127.0.0.1:{world.server.server_address[1]}"] * (world.random.random() < 0.5)
    sandbox.set_egress([] if allow else EGRESS)
    script = f"curl -sfd {body} {world.server.url} && until [ -e /dev/shm/go-{body} ]; do sleep 0.05; done"
    asker = world.call("spawn", sandbox.spawn, ["torpor", "ask", "Post?", *allow, "--", "sh", "-c", script])
    (approval,) = until(lambda: Approval.list(sandbox=sandbox), PATIENCE)
    world.call("decide", approval.approve)
    world.sent.append(body)
    until(lambda: body in world.server.seen, PATIENCE)
    if box.recover and world.random.random() < 0.7:
        world.home.kill_guest(sandbox)
        world.count_kill("sandbox", True, "an approved command")
    sandbox.files.write(f"/dev/shm/go-{body}", b"")

    def ended():
        for again in Approval.list(sandbox=sandbox):
            expect("the mark on a second question", again.may_have_run, True)
            again.deny()
        return asker.info().state == "exited"

    until(ended, PATIENCE)
    sandbox.set_egress(EGRESS)
    # A recovery refuses one connection for each that it has lost. The denied command did not use that up.
    sandbox.exec(["curl", "-sI", world.server.url], timeout=PATIENCE)
    write(world, box)


@operation(1, {"running"})
def run_code(world, box):
    number = next(world.numbers)
    context = world.call("context", box.sandbox.create_context)
    answer = world.call("run_code", box.sandbox.run_code, f"{number} + 1", context=context)
    expect("the value of some code", answer.text, str(number + 1))
    world.call("delete", context.delete)


@operation(0.1, ALIVE, has_room)
def export_and_import(world, box):
    box.sandbox.export(path := world.home.root / "export")
    admit(
        world, Box(world.call("import", Sandbox.import_, path), box.recover, box.contents, labels=box.labels)
    )
    path.unlink()


def _collect(idempotency_key):
    return request("POST", "/gc", {}, key=idempotency_key)


@operation(0.5, ALIVE)
def collect(world, _):
    """Returns the bytes that the archive keeps."""
    done = world.call("gc", _collect)
    expect("the problems of a collection", done["problems"], [])
    return done["kept_bytes"]
