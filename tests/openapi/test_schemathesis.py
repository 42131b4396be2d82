"""schemathesis against a real daemon, both in a network namespace with nothing but a loopback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.homes import TORPOR
from support.images import cache_without_steps
from support.waiting import until

from torpor import Sandbox, Volume

CHECKS = "no_internal_error,status_code_conformance,content_type_conformance,response_schema_conformance"


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_no_request_gives_a_500_or_a_reply_outside_the_schema(new_home, tmp_path):
    home = new_home(TORPOR_MEMORY_BUDGET="1G", TORPOR_CACHE=cache_without_steps(tmp_path / "cache"))
    as_root = ["--map-root-user"] if os.geteuid() else []
    script = 'PATH=$PATH:/usr/sbin; ip link set lo up && exec "$@"'
    serve = [
        "unshare",
        "--net",
        *as_root,
        "sh",
        "-c",
        script,
        "sh",
        *TORPOR,
        "serve",
        "--listen",
        "127.0.0.1:8420",
    ]
    with (home.root / "log").open("w") as log, subprocess.Popen(serve, stderr=log) as daemon:
        try:
            until(lambda: home.pid == daemon.pid, 120)
            sandbox, spare = Sandbox.create(name="fuzzed"), Sandbox.create(name="spare")
            sandbox.spawn("echo done", name="done").wait()
            spare.checkpoint("point")
            Volume.create("data")
            approval = spare.ask("May I?").deny()
            key = home.json("key", "create")["key"]
            inside = [
                "nsenter",
                f"--target={daemon.pid}",
                "--net",
                *(["--user", "--preserve-credentials"] if as_root else []),
            ]
            run = [
                Path(sys.executable).with_name("schemathesis"),
                "run",
                "http://127.0.0.1:8420/v1/openapi.json",
            ]
            run += ["--header", f"Authorization: Bearer {key}", "--checks", CHECKS, "--phases", "fuzzing"]
            run += [
                "--max-examples",
                os.environ.get("TORPOR_TEST_EXAMPLES", "4"),
                "--seed",
                "1",
                "--no-shrink",
            ]
            run += ["--request-timeout", "120", "--suppress-health-check", "all", "--warnings", "off"]
            env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
            env |= {"SCHEMATHESIS_HOOKS": str(Path(__file__).with_name("hooks.py")), "APPROVAL": approval.id}
            done = subprocess.run(
                [*inside, *run], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=1100
            )
        finally:
            daemon.kill()
    assert done.returncode == 0, (
        done.stdout[-20000:] + done.stderr[-2000:] + (home.root / "log").read_text()[-8000:]
    )
