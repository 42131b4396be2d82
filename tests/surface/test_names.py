"""Programs are written against these names. Add to them freely; never remove or rename one."""

import inspect

import pytest
import typer

import torpor
from torpor import plugins
from torpor.cli.app import app

CALLS = {
    "Sandbox.create": "image name runtime cpus memory_mb disk_mb env labels egress secrets volumes "
    "idle_timeout ttl recover if_exists checkpoint group alias ports idempotency_key",
    "Sandbox.create_service": "command ports",
    "Sandbox.get": "id_or_name",
    "Sandbox.list": "state labels",
    "Sandbox.info": "",
    "Sandbox.update": "name labels idle_timeout ttl memory_mb idempotency_key",
    "Sandbox.exec": "cwd env user stdin timeout check idempotency_key",
    "Sandbox.spawn": "name pty service cwd env user stdin timeout idempotency_key",
    "Sandbox.process": "id_or_name",
    "Sandbox.processes": "",
    "Sandbox.run_code": "idempotency_key",
    "Sandbox.pause": "tier wait idempotency_key",
    "Sandbox.sleep": "tier wake_after idempotency_key",
    **{
        f"Sandbox.{name}": "idempotency_key"
        for name in ("resume", "stop", "start", "terminate", "promote", "rollback")
    },
    "Sandbox.checkpoint": "name memory idempotency_key",
    "Sandbox.checkpoints": "",
    "Sandbox.diff": "",
    "Sandbox.fork": "count labels ttl idempotency_key",
    "Sandbox.set_egress": "unlisted idempotency_key",
    "Sandbox.listener": "public tcp host_header idempotency_key",
    "Sandbox.request": "json blocking idempotency_key",
    "Sandbox.ask": "action guard expires_in idempotency_key",
    "Sandbox.events": "after follow",
    "Sandbox.usage": "since until",
    "Process.write": "data idempotency_key",
    "Process.output": "offset",
    "Process.wait": "timeout",
    "Process.kill": "idempotency_key",
    "Process.resize": "rows cols idempotency_key",
    "Checkpoint.delete": "idempotency_key",
    "Listener.link": "expires_in",
    "Listener.close": "idempotency_key",
    "Secret.set": "hosts header basic_user env idempotency_key",
    "Group.create": "name idempotency_key",
    "Group.get": "id_or_name",
    "Group.list": "",
    "Group.sandboxes": "",
    "Group.pause": "tier idempotency_key",
    "Group.fork": "count idempotency_key",
    **{f"Group.{name}": "idempotency_key" for name in ("resume", "checkpoint", "rollback", "terminate")},
    "Volume.create": "idempotency_key",
    "Image.build": "name idempotency_key",
    **{
        f"Image.{name}": "" for name in ("base", "apt", "pip", "npm", "run", "copy", "env", "workdir", "user")
    },
    **{f"Image.from_{name}": "" for name in ("registry", "dockerfile", "archive")},
    "Approval.get": "",
    "Approval.list": "status",
    "Approval.approve": "comment idempotency_key",
    "Approval.deny": "comment idempotency_key",
    "Approval.wait": "timeout",
}
COMMANDS = """
demo setup doctor bench open serve daemon.status daemon.stop daemon.install key.create key.list key.revoke
run create ls show exec shell attach cp logs events usage pause sleep resume stop start fork promote rm
checkpoint history diff rollback export import verify gc approvals approve deny listener egress secret volume
hosts group.ls group.show group.pause group.resume group.checkpoint group.rollback group.fork group.rm
image.build image.import image.ls image.rm mcp e2b.env
"""


@pytest.mark.parametrize("call", CALLS)
def test_calls(call):
    owner, name = call.split(".")
    assert set(CALLS[call].split()) <= set(
        inspect.signature(getattr(getattr(torpor, owner), name)).parameters
    )


@pytest.mark.parametrize("words", COMMANDS.split())
def test_commands(words):
    plugins.modules("torpor.cli.commands")
    command = typer.main.get_command(app)
    for word in words.split("."):
        assert word in command.commands
        command = command.commands[word]
