import codecs
import json

import pytest

from torpor import Sandbox


@pytest.mark.slow
def test_a_sandboxs_life(home):
    made = home.json(
        "create", "--name", "box", "--label", "a=b=c", "--env", "X=1", "--memory", "512M", "--ttl", "2h"
    )
    assert (made["labels"], made["memory_mb"], round(made["expires_at"] - made["created_at"], -2)) == (
        {"a": "b=c"},
        512,
        7200,
    )
    done = home.cli("exec", "box", "--", "sh", "-c", "echo $X > f; cat f; exit 7", check=False)
    assert (done.returncode, done.stdout) == (7, "1\n")
    checkpoint = home.json("checkpoint", "box", "--name", "one")
    assert home.json("pause", "box", "--tier", "disk")["tier"] == "disk"
    assert home.cli("ls").stdout.splitlines()[1].split()[:4] == [made["id"], "box", "paused", "disk"]
    (fork,) = home.json("fork", "box")
    assert home.json("resume", "box")["state"] == "running"
    assert home.json("promote", fork["id"])["id"] == made["id"]
    assert home.json("rollback", "box", "one")["checkpoint_id"] == checkpoint["id"]
    assert "one" in home.cli("history", "box").stdout
    home.cli("checkpoint", "--delete", checkpoint["id"])
    assert home.json("daemon", "status")["pid"] == home.pid
    home.cli("rm", "box")
    assert home.json("show", made["id"])["state"] == "terminated"


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["show", "nothing\x1b[2J"], "sandbox_not_found"),
        (["create", "--memory", "lots"], "invalid_size"),
        (["create", "--ttl", "soon"], "invalid_duration"),
        (["create", "--name", "a b"], "invalid_name"),
        (["create", "--label", "novalue"], "invalid_argument"),
    ],
)
def test_an_error_is_one_line(home, arguments, code):
    done = home.cli(*arguments, "--json", check=False)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, json.loads(done.stdout)["error"]["code"]) == (1, code)
    assert code in line and line.isprintable()


def write_config(home, data):
    (folder := home.root / "config" / "torpor").mkdir(parents=True, exist_ok=True)
    (folder / "config.toml").write_bytes(data)


def test_settings_come_from_the_file_and_the_environment_wins(new_home, monkeypatch):
    home = new_home()
    write_config(
        home, codecs.BOM_UTF8 + b'# saved on Windows\r\nHost_Name = "filed"\r\nmemory-tier-time = "2h"\r\n'
    )
    assert Sandbox.create().info().host == "filed"
    home.cli("daemon", "stop")
    assert home.json("daemon", "status")["running"] is False
    with monkeypatch.context() as patch:
        patch.setenv("TORPOR_HOST_NAME", "exported")
        assert Sandbox.create().info().host == "exported"


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (b'memory_tier_time = "soon"', "memory_tier_time"),
        (b"pool_sise = 1", "pool_size"),
        (b"= broken", "config.toml"),
    ],
)
def test_a_bad_setting_is_named(new_home, text, named):
    write_config(home := new_home(), text)
    (line,) = home.cli("ls", check=False).stderr.splitlines()
    assert named in line and "invalid_setting" in line
    assert home.pid is None


@pytest.mark.slow
def test_the_demo(home):
    assert "no process is left" in home.cli("demo", timeout=280).stdout
    assert Sandbox.list() == []


@pytest.mark.slow
@pytest.mark.long
def test_the_bench_reports_ratios(home):
    rows = {
        row["name"]: row
        for row in json.loads(home.cli("bench", "lifecycle", "--quick", "--json", timeout=280).stdout)["rows"]
    }
    assert rows["create"]["ratio"] == rows["create"]["median"] / rows["create"]["baseline"]
    assert not list(home.path.glob("bench-*"))
