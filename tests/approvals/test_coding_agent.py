"""OpenCode does the example's task, across a rest on disk and the death of the daemon."""

import json
import runpy
from pathlib import Path

import pytest
from support.waiting import until

from torpor import Approval, Sandbox
from torpor.bench.model import Model

EXAMPLE = runpy.run_path(Path(__file__).parents[2] / "examples/coding_agent.py")


@pytest.mark.slow  # it needs an image
@pytest.mark.timeout(1500)
def test_it_ends_with_the_right_patch_and_each_prompt_is_sent_once(new_home, threads):
    home, key = new_home(TORPOR_MEMORY_TIER_TIME="0.2"), "the-real-key-0123456789"
    with Model(EXAMPLE["scripted"]) as model:
        patch = threads.submit(EXAMPLE["work"], f"{model.url}/v1", "stand-in", key, model.rule)
        try:
            (asked,) = until(lambda: patch.result() if patch.done() else Approval.list(), 1200, every=1)
            sandbox = Sandbox.get(asked.sandbox_id)
            until(lambda: sandbox.info().tier == "disk", 240)
            until(lambda: not home.keepers())
            assert "git commit" in asked.question
            home.kill_daemon()
            asked.approve()
            changed = [line for line in patch.result(600).splitlines() if line.startswith(("- ", "+ "))]
        finally:
            for each in Sandbox.list():
                each.terminate()
    assert changed == ["-    return v[half]", "+    return (v[half] + v[~half]) / 2"]
    prompts = [json.dumps(request["messages"]) for request in model.requests]
    assert len(set(prompts)) == len(prompts) == len(EXAMPLE["SCRIPT"]) + 2  # with the title and the last word
    assert model.keys == {f"Bearer {key}"} and key not in "".join(prompts)
