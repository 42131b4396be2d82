"""`torpor backup` and `torpor restore`."""

import json
import os
import shutil

import httpx
import pytest
from support.asking import asks, falls_asleep
from support.images import busybox_recipe
from support.storing import counting, files_in, flip
from support.waiting import refused

from torpor import Approval, Sandbox, Secret, Volume

FILL = """set -e; cd /data
mkdir -p deep/er locked; head -c 3M /dev/urandom > deep/er/random; ln deep/er/random twin
ln -s /etc/passwd link; truncate -s 5G sparse; echo end >> sparse; touch "$(printf 'odd\\377')"
chown -R 1234:99 deep; chmod 4750 twin; chmod 500 locked; touch -d 2001-02-03 deep
"""
LIST = """cd /data
find . -printf '%p %y %m %U:%G %n %T@ %l\\n' | sort | cat -v; md5sum twin; tail -c 6 sparse | od
"""
# Between any two of its steps, `b` is `a` or one behind.
WRITER = """
import itertools, os
files = [os.open(f"/busy/{name}", os.O_WRONLY | os.O_CREAT) for name in "ab"]
for count in itertools.islice(itertools.count(), 10**8):
    for file in files:
        os.pwrite(file, b"%12d" % count, 0)
    os.system("sleep 0.001") if count % 10 == 0 else None
"""


def error_of(home, *arguments, **options):
    return json.loads(home.cli(*arguments, "--json", check=False, **options).stdout)["error"]["code"]


def test_a_restored_host_goes_on(new_home, tmp_path):
    archive = {"TORPOR_ARCHIVE_URL": f"file://{tmp_path / 'archive'}"}
    # With no background saves, the files of a running sandbox can only come from the backup's own.
    home, target = new_home(**archive, TORPOR_AUTOSAVE="off"), tmp_path / "backups"
    key = home.json("key", "create", "--role", "admin")["key"]
    Secret.set("token", "hunter2hunter2", hosts=["example.com"])
    busybox_recipe(tmp_path).build("tiny")
    for name in ("data", "busy"):
        Volume.create(name)
    (paused, goes_on), (archived, wakes) = counting(secrets=["token"]), counting(image="tiny")
    paused.pause()
    paused.checkpoint("twin")
    archived.pause(tier="archive")
    asker = Sandbox.create()
    process, approval = asks(asker, "'Go?' -- echo went")
    falls_asleep(asker)
    replayed = Sandbox.create(recover=True)
    replayed.files.write("large", large := os.urandom(300_000))
    running = Sandbox.create(name="running", volumes={"/data": "data", "/busy": "busy"})
    running.exec(FILL, user="root", check=True)
    listed = running.exec(LIST, user="root", check=True).stdout
    running.spawn(["python3", "-c", WRITER])

    first = home.json("backup", target)
    running.files.write("newest", "just now")
    assert "holds the operator key" in home.cli("backup", target, "--no-verify").stdout
    assert sum(files_in(target).values()) < first["new_bytes"] + (3 << 20)
    assert (archived.info().tier, running.exec("echo thawed").stdout) == ("archive", "thawed\n")
    assert error_of(home, "restore", target) == "home_not_empty"
    (tmp_path / "link").symlink_to(tmp_path)
    (tmp_path / "home").symlink_to(home.path)
    for place in (home.path / "inside", f"file://{tmp_path}/home/inside", f"file://{tmp_path}/link/archive"):
        assert error_of(home, "backup", place) == "invalid_argument"
    remote = os.environ | {"TORPOR_URL": f"unix://{home.path}/daemon.sock"}
    assert error_of(home, "backup", target, env=remote) == "local_only"
    home.wipe_processes()
    former = files_in(tmp_path / "archive")

    restored = new_home("restored", **archive)
    assert "running" in restored.json("restore", target)["were_running"]
    assert [Sandbox.get(each.id).info().tier for each in (paused, archived)] == ["disk", "archive"]
    (paused := Sandbox.get(paused.id)).resume()
    goes_on(paused)
    (archived := Sandbox.get(archived.id)).resume()
    wakes(archived)
    archived.terminate()
    Approval.get(approval.id).approve()
    assert Sandbox.get(asker.id).process(process.id).wait(60).stdout == "went\n"
    assert Sandbox.get(replayed.id).files.read("large") == large
    (running := Sandbox.get("running")).start()
    assert running.exec("cat newest").stdout == "just now"
    assert running.exec(LIST, user="root").stdout == listed
    ahead, behind = map(int, running.exec("cat /busy/a /busy/b").stdout.split())
    assert ahead - behind in (0, 1)
    assert Sandbox.create(image="tiny").exec(["echo", "up"]).stdout == "up\n"
    assert restored.json("gc")["removed_checkpoints"] >= 1
    assert former.items() <= files_in(tmp_path / "archive").items()

    headers = {"authorization": f"Bearer {key}"}
    url = restored.json("open")["url"].split("/console")[0]
    assert (
        httpx.post(f"{url}/v1/backup/prepare", json={}, headers=headers, trust_env=False).status_code == 403
    )


@pytest.fixture
def small(new_home):
    """A home with no sandbox, whose backups need not hold an image."""
    home = new_home(like=None)
    Volume.create("data")
    (folder,) = (home.path / "volumes").glob("vol*")
    (folder / "file").write_bytes(os.urandom(1 << 20))
    os.mkfifo(folder / "pipe")  # which a backup must not wait on
    return home, folder / "file"


def restores(home, source, *options, **env):
    """What the volume's file holds in a new home."""
    new = home.root / "new"
    try:
        done = home.cli(
            "restore",
            source,
            *options,
            "--json",
            check=False,
            env=os.environ | {"TORPOR_HOME": str(new)} | env,
        )
        if done.returncode:
            assert {path.name for path in new.iterdir()} <= {"start.lock", "daemon.lock", "artifacts"}
            return json.loads(done.stdout)["error"]["code"]
        return next(new.glob("volumes/*/file")).read_bytes()
    finally:
        shutil.rmtree(new, ignore_errors=True)


def test_interruptions_and_damage(small, new_home, tmp_path):
    home, file = small
    before, first = file.read_bytes(), home.json("backup", tmp_path)["name"]
    file.write_bytes(after := os.urandom(1 << 20))
    home.crash_at("backup-stored")
    assert home.cli("backup", tmp_path, check=False).returncode == -9
    assert restores(home, tmp_path) == before
    assert home.json("backup", tmp_path)["new_bytes"] < 100_000
    assert restores(home, tmp_path, "--name", first) == before

    for pack, size in files_in(tmp_path).items():
        if size > 1 << 20:
            flip(pack)
    assert restores(home, tmp_path) == "backup_damaged"
    assert len(home.json("backup", tmp_path, "--keep", "1")["damage"]) == 2
    assert sum(files_in(tmp_path).values()) < 1.5 * len(after)

    other = new_home("other", like=None)
    other.crash_at("restore-written")
    assert other.cli("restore", tmp_path, check=False).returncode == -9
    with refused("restore_incomplete"):
        other.start_daemon()
    other.cli("restore", tmp_path)
    assert next(other.path.glob("volumes/*/file")).read_bytes() == after
    foreign = new_home("foreign", like=None)
    assert error_of(foreign, "backup", tmp_path) == "backup_foreign"
    (foreign.path / "records.db").unlink()
    assert error_of(foreign, "backup", tmp_path) == "records_missing"


def test_an_encrypted_backup_in_a_bucket_leaves_the_key_out(small, new_home, bucket_url):
    home, file = small
    assert "does not hold the operator key" in home.cli("backup", bucket_url, "--encrypt").stdout
    assert restores(home, bucket_url, TORPOR_OPERATOR_KEY="0" * 64) == "backup_key_mismatch"
    key = (home.path / "operator.key").read_text()
    assert restores(home, bucket_url, TORPOR_OPERATOR_KEY=key) == file.read_bytes()

    restored = new_home("restored", like=None)
    restored.cli("restore", bucket_url, env=os.environ | {"TORPOR_OPERATOR_KEY": key})
    restored.start_daemon()  # without the variable
    kept = restored.path / "operator.key"
    assert (kept.read_text(), kept.stat().st_mode & 0o777) == (key, 0o600)
