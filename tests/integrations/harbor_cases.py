"""The environment's calls, as an agent makes them. `test_harbor.py` runs this where Harbor is installed."""

import asyncio

import pytest
from harbor.models.task.config import EnvironmentConfig, NetworkPolicy
from harbor.models.trial.paths import TrialPaths
from support.frameworks import write

from torpor import Group
from torpor.integrations.harbor import TorporEnvironment


def environment(folder, config=None, **options):
    (folder / "environment").mkdir(exist_ok=True)
    config = EnvironmentConfig(docker_image="base", **config or {})
    return TorporEnvironment(folder / "environment", "task", "trial", TrialPaths(folder), config, **options)


@pytest.mark.parametrize(
    ("config", "options", "said"),
    [
        ({"gpus": 1}, {}, "GPU"),
        ({"os": "windows"}, {}, "Windows"),
        ({}, {"network_policy": NetworkPolicy(network_mode="allowlist", allowed_hosts=["::1"])}, "IPv6"),
        ({"cpus": 1}, {"cpu_enforcement_policy": "guarantee"}, "CPU resource requests"),
        ({}, {"auto_mounting": True}, "automatic host mounts"),
        ({}, {"colour": "red"}, "colour"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, config, options, said):
    with pytest.raises((ValueError, RuntimeError), match=said):
        environment(tmp_path, config, **options)


def test_commands_and_files(tmp_path):
    write(tmp_path, {"up/one": "1", "extra.yaml": "services: {main: {environment: {A: extra, B: extra}}}"})
    logs = [{"type": "bind", "source": str(tmp_path), "target": "/logs/agent"}]
    env = environment(
        tmp_path,
        extra_docker_compose=[tmp_path / "extra.yaml"],
        persistent_env={"B": "job"},
        auto_mounts=logs,
    )
    streamed = []

    async def hear(text, stream):
        streamed.append((stream, text))

    async def use():
        await env.start(force_build=True)
        with env.scoped_output_callback(hear):
            result = await env.exec(r"printf '\303'; sleep 0.1; printf '\251'; echo $A $B >&2; exit 3")
        assert (result.stdout, result.stderr, result.return_code) == ("é", "extra job\n", 3)
        assert sorted(streamed) == [("stderr", "extra job\n"), ("stdout", "é")]
        with pytest.raises(RuntimeError, match="timed out after 1 seconds"):
            await env.exec("sleep 600", timeout_sec=1)
        assert "may not use sudo" in (await env.exec("sudo true", user="user")).stderr
        absent = await env.exec("true", user="absent")
        assert absent.return_code == 126 and "absent" in absent.stderr

        # When an agent's time is up, its command ends, and a daemon that it has started does not.
        agent = asyncio.create_task(env.exec("setsid sleep 601 > /dev/null 2>&1 & sleep 602"))
        await env.exec(
            "until pgrep -fx 'sleep 601' && pgrep -fx 'sleep 602'; do sleep 0.1; done", timeout_sec=60
        )
        agent.cancel()
        await env.exec("while pgrep -fx 'sleep 602'; do sleep 0.1; done", timeout_sec=60)
        assert (await env.exec("pgrep -fx 'sleep 601'")).return_code == 0

        await env.upload_dir(tmp_path / "up", "/logs/agent")
        await env.upload_file(tmp_path / "extra.yaml", "/logs/agent")
        assert (await env.exec("echo 2 > /logs/agent/two", user="nobody")).return_code == 0
        await env.download_dir_with_exclusions(
            source_dir="/logs/agent", target_dir=tmp_path / "a", exclude=["o*"]
        )
        await env.download_dir("/logs/agent", tmp_path / "a/b/c")
        await env.download_file("/logs/agent/two", tmp_path / "d/e/two")
        await env.stop(delete=False)

    try:
        asyncio.run(use())
        assert sorted(each.name for each in (tmp_path / "a").iterdir()) == ["b", "extra.yaml", "two"]
        assert (tmp_path / "a/b/c/one").read_text() + (tmp_path / "d/e/two").read_text() == "12\n"
    finally:
        (kept,) = Group.list({"framework": "harbor"})
        kept.terminate()
