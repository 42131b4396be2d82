"""What release 0.1.0 stored opens whole. That release itself makes it, from this repository's history."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import counter, gvisor
from support.counter import add
from support.layered import MANY, is_in_layer, listing, restart
from support.waiting import refused

from torpor import Approval, Sandbox
from torpor.toolchain import image
from torpor.toolchain.runsc import builds

RELEASE = "5fb8ad1"
MAKE = f"""
import json, sys, time
from torpor import Approval, Sandbox

def begun(name):
    sandbox = Sandbox.create(name=name)
    sandbox.exec(["python3", "-c", {MANY!r}], check=True)
    sums[name] = sandbox.exec("cat many/*/* | md5sum", check=True).stdout
    who[name] = start_counter(sandbox)[1]
    add(sandbox, 5)
    return sandbox

who, sums = {{}}, {{}}
(paused := begun("paused")).checkpoint("earlier")
add(paused, 2)
paused.pause(tier="disk")
begun("archived").pause(tier="archive")
begun("stopped").stop()
(exported := begun("exported")).export(sys.argv[1])
exported.terminate()
(asking := begun("asking")).spawn("torpor ask 'Go on?' -- touch approved", name="ask")
for _ in range(600):
    if Approval.list(status="pending") and asking.info().state != "running":
        break
    time.sleep(0.1)
asking.sleep(tier="disk")
print(json.dumps([who, sums]))
"""


@pytest.mark.timeout(1200)
def test_its_sandboxes_archive_export_and_approval_go_on(new_home, tmp_path):
    home, repository = new_home(like=None), Path(__file__).parents[2]
    source = subprocess.run(
        ["git", "archive", RELEASE, "src"], cwd=repository, check=True, stdout=subprocess.PIPE
    )
    subprocess.run(["tar", "-x", "-C", tmp_path], input=source.stdout, check=True)
    recipe = tmp_path / "src/torpor/toolchain/image.py"  # it takes today's `base`, and so builds none
    recipe.write_text(recipe.read_text().replace("_RECIPE = 2", f"_RECIPE = {image._RECIPE}"))
    env = {name: value for name, value in os.environ.items() if name != "TORPOR_RUNSC"}
    env |= {"PYTHONPATH": str(tmp_path / "src")}
    if not gvisor.is_recent():  # which spares it a download
        env["PATH"] = f"{builds.executable(gvisor.artifact().path).parent}:{env['PATH']}"
    argv = [sys.executable, "-c", Path(counter.__file__).read_text() + MAKE, tmp_path / "export"]
    who, sums = json.loads(subprocess.run(argv, env=env, check=True, stdout=subprocess.PIPE).stdout)
    assert {
        json.loads(path.read_text())["version"] for path in home.path.glob("checkpoints/*/manifest.json")
    } == {1}
    home.stop_daemon()

    assert home.json("verify")["ok"] and Sandbox.get("paused").usage().stored_bytes > 0
    home.cli("import", tmp_path / "export", "--trust-runtime")
    (approval,) = Approval.list(status="pending")
    approval.approve()
    asking = Sandbox.get("asking")
    assert asking.process("ask").wait(120).exit_code == 0 and asking.files.exists("approved")
    assert asking.run_code("6 * 7").text == "42"
    with refused("agent_too_old"):  # and not run as Python
        asking.run_code("true", language="bash")
    with refused("agent_too_old"):
        asking.exec("#" * 300_000)
    Sandbox.get("stopped").start()
    for name, count in {"paused": 7, "archived": 5, "exported": 5, "asking": 5, "stopped": None}.items():
        sandbox = Sandbox.get(name)
        for _ in range(2 if count else 0):  # the second time from the new store
            sandbox.resume()
            assert add(sandbox, 0) == (count, tuple(who[name]))
            sandbox.pause("disk")
        sandbox.resume()
        before = listing(sandbox)
        assert listing(restart(sandbox)) == before and is_in_layer(sandbox, "/home/user/many/0/0")
        assert sandbox.exec("cat many/*/* | md5sum").stdout == sums[name]
        assert sandbox.files.read_text("/etc/hostname") == f"{sandbox.id}\n"  # and not the image's
    (paused := Sandbox.get("paused")).rollback("earlier")
    assert add(paused, 0) == (5, tuple(who["paused"]))
