"""After a stop, or from a checkpoint of files, a sandbox mounts its files. They are what they were."""

import os
import time
from statistics import mean, median

import pytest
from support.autosaves import saved
from support.counter import add, start_counter
from support.damage import disk_used, flip, largest
from support.layered import MANY, is_in_layer, layered, listing, restart
from support.waiting import refused, until

from torpor import Image, Sandbox, Volume
from torpor.records import mirror, stamp

MIB = 1 << 20
PLAIN = "/home/user/many/3/345"
TOPS = "/home/user", "/usr/share/perl5", "/usr/share/misc", "/etc/apt", "/opt", "/srv"
ODD = r"""
cd /home/user; long=$(printf %0200d 0)
echo one > linked; ln linked many/0/linked; mkfifo fifo; ln -s nowhere dangling; : > empty
mkdir -m 1707 sticky
echo x > setuid; chown 4242:77777 setuid; chmod 4711 setuid; echo x > old; touch -d 1960-01-01 old
echo x > .wh.real; echo x > "$(printf 'bad\377\nname')"; echo x > marked; mkdir marked.d
python3 -c 'import os; [os.setxattr(each, "user.a", b"\0b") for each in ("marked", "marked.d")]'
mkdir names names/$long; for n in $(seq 40); do echo $n > names/$long$n; done; echo x > names/$long/inside
truncate -s 3G vast; echo x >> vast; (echo head; head -c 1M /dev/zero; echo tail) > holey
head -c 9M /dev/urandom > big
rm -r /usr/share/misc /etc/apt/apt.conf.d; mkdir /usr/share/misc; echo new > /usr/share/misc/new
rmdir /opt; echo file > /opt; rm -r /usr/share/perl5/Debconf; ln -s /tmp /usr/share/perl5/Debconf
"""
# Random changes, among them to what the image and earlier layers hold.
STIR = """
import os, random, shutil, sys
choose = random.Random(sys.argv[1])
for _ in range(60):
    top = choose.choice(["/home/user/many", "/home/user/many", "/usr/share/perl5", "/etc/apt", "/srv"])
    paths = [f"{at}/{name}" for at, *lists in sorted(os.walk(top)) for name in sorted(sum(lists, []))]
    folders = [top, *(each for each in paths if os.path.isdir(each) and not os.path.islink(each))]
    path = choose.choice(choose.choice([paths, folders[1:]]) or [f"{top}/first"])
    new, what = f"{choose.choice(folders)}/new{choose.randrange(9)}", choose.randrange(9)
    try:
        if what < 3:
            shutil.rmtree(path) if path in folders else os.unlink(path)
        if what == 1:
            os.makedirs(f"{path}/{choose.choice(['again', 'Debconf', 'sources.list.d'])}")
        elif what in (2, 3):
            open(path, "ab").write(choose.randbytes(choose.choice([0, 9, 4096, 200000])))
        elif what == 4:
            os.rename(path, new)
        elif what == 5:
            os.link(path, new, follow_symlinks=False)
        elif what == 6:
            os.chown(path, what, choose.randrange(9), follow_symlinks=False)
        elif what == 7:
            open(new, "wb").write(choose.randbytes(70000))
        elif what == 8:
            os.mkdir(new)
    except OSError:
        pass
"""


def out(sandbox, command, **options):
    return sandbox.exec(command, check=True, **options).stdout


def root_of(home):
    return largest((home.path / "mapped").rglob("layer.erofs"))


def test_every_kind_of_file_is_as_it_was(home):
    sandbox = Sandbox.create()
    out(sandbox, ["python3", "-c", MANY])
    out(sandbox, f"set -e; {ODD}", user="root")
    before = listing(sandbox, *TOPS)
    for _ in range(2):
        assert listing(restart(sandbox), *TOPS) == before
        assert all(
            is_in_layer(sandbox, f"/home/user/{name}") for name in ("many/3/345", "big", "holey", "setuid")
        )
    assert out(sandbox, "cd /home/user; echo two >> linked; cat many/0/linked", user="root") == "one\ntwo\n"
    assert out(sandbox, "hostname; cat /etc/hostname") == f"{sandbox.id}\n" * 2
    assert sandbox.exec("ls /.torpor/image/.torpor/root").exit_code


@pytest.mark.long
def test_random_changes_survive_stops_and_show_in_a_diff(home):
    sandbox = layered()
    plain = Sandbox.create()
    out(plain, ["python3", "-c", MANY])
    starts = [each.checkpoint(memory=False) for each in (sandbox, plain)]
    for seed in range(3):
        for each in (sandbox, plain):
            out(each, ["python3", "-c", STIR, str(seed)], user="root")
        before = listing(sandbox, *TOPS)
        assert listing(restart(sandbox), *TOPS) == before
    assert listing(plain, *TOPS).keys() == before.keys()
    diffs = [
        [(d.path, d.kind) for d in each.diff(start)]
        for each, start in zip((sandbox, plain), starts, strict=True)
    ]
    assert diffs[0] == diffs[1] and len(diffs[0]) > 50


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("rounds", [5, pytest.param(1000, marks=pytest.mark.stress)])
def test_a_stop_writes_what_changed_and_many_leave_nothing_behind(new_home, rounds):
    home, sandbox, sizes, times = new_home(TORPOR_POOL_SIZE="1"), Sandbox.create(), [], []
    out(sandbox, "head -c 40M /dev/urandom > large")
    for number in range(rounds):
        poke = f"dd if=/dev/urandom of=large bs=64K count=1 seek={number // 50} conv=notrunc"
        change, read = (poke, "md5sum large") if number % 50 < 3 else ("date +%N > small", "cat small")
        content = out(sandbox, f"{change}; echo > n{number}; {read}")
        began = time.monotonic()
        times.append(restart(sandbox) and time.monotonic() - began)
        sizes.append(sandbox.checkpoints()[-1].added_bytes)
        assert out(sandbox, read) == content
    assert is_in_layer(sandbox, "/home/user/large") and out(sandbox, "ls n* | wc -l") == f"{rounds}\n"
    print(f"a stop and a start: {median(times[1:51]):.2f} s at first, {median(times[-50:]):.2f} s at last")
    assert sizes[0] > 40 * MIB and mean(sizes[1:]) < MIB / 2
    sandbox.stop()
    until(lambda: len(os.listdir(home.path / "mapped")) == len(os.listdir(home.path / "checkpoints")) == 1)
    assert disk_used(home, "checkpoints", "mapped") < root_of(home).stat().st_size + 54 * MIB
    assert len(list(root_of(home).parent.iterdir())) < 50
    sandbox.terminate()
    until(lambda: not os.listdir(home.path / "mapped") and not os.listdir(home.path / "checkpoints"))


def test_a_guest_on_a_layer_rests_forks_and_outlives_the_checkpoint_that_it_came_from(new_home):
    home, source = new_home(), layered()
    files, before = source.checkpoint("files", memory=False), listing(source)
    source.terminate()
    used, sandbox = disk_used(home, "checkpoints", "mapped"), Sandbox.create(checkpoint="files")
    assert disk_used(home, "checkpoints", "mapped") < used + MIB  # a manifest, and no second layer
    _, who = start_counter(sandbox)
    sandbox.checkpoint()
    files.delete()
    home.kill_daemon()
    for tier in ("disk", "archive"):
        sandbox.pause(tier)
        home.wipe_processes()
        sandbox.resume()
    for each in (sandbox, *sandbox.fork()):
        assert (add(each, 1), listing(each), is_in_layer(each, PLAIN)) == ((1, who), before, True)


def test_a_crash_keeps_the_layer_and_the_background_save_over_it(new_home):
    home, sandbox = new_home(TORPOR_AUTOSAVE="2s"), layered()
    out(sandbox, "rm -r many/1; mkdir many/1; rm many/2/222; echo more >> many/4/444")
    before = listing(sandbox)
    saved(sandbox)
    home.wipe_processes()
    sandbox.start()
    assert listing(sandbox) == before and is_in_layer(sandbox, PLAIN)
    assert listing(restart(sandbox)) == before


def test_a_paused_guest_on_a_layer_is_stopped_and_exported(home, tmp_path):
    sandbox = layered()
    out(sandbox, "rm -r many/1")
    before, (_, who) = listing(sandbox), start_counter(sandbox)
    sandbox.pause("disk")
    sandbox.export(tmp_path / "paused")
    sandbox.stop()
    sandbox.export(tmp_path / "stopped")
    paused, stopped = (Sandbox.import_(tmp_path / name) for name in ("paused", "stopped"))
    assert add(paused, 1) == (1, who)
    for each in (paused, stopped):
        assert listing(each) == listing(restart(each)) == before and is_in_layer(each, PLAIN)


def test_damage_to_a_layer_is_mended_from_whichever_form_is_whole(new_home):
    home, sandbox = new_home(TORPOR_AUTOSAVE="off"), layered()
    before = listing(sandbox)
    for pattern in ("*.pack", "*.recipe"):
        flip(largest(root_of(home).parent.glob(pattern)))
        assert home.cli("verify", check=False).returncode
        sandbox.pause()
        sandbox.resume()
        assert listing(restart(sandbox)) == before
    sandbox.stop()
    home.stop_daemon()
    for at in (2000, 100 * MIB, root_of(home).stat().st_size - MIB):
        flip(root_of(home), at)
    sandbox.start()
    assert listing(sandbox) == before
    sandbox.stop()
    flip(largest(root_of(home).parent.glob("*.pack")))
    root_of(home).write_bytes(b"")
    with refused("checkpoint_damaged"):
        sandbox.start()


def test_a_lost_recipe_is_damage_and_never_an_empty_sandbox(new_home):
    home, sandbox = new_home(TORPOR_AUTOSAVE="off"), layered()
    recipe = home.path / "checkpoints" / sandbox.stop().checkpoint_id / "layer.erofs.recipe"
    home.stop_daemon()
    recipe.unlink()
    with refused("checkpoint_damaged"):
        sandbox.start()


def test_a_repair_keeps_a_guest_on_a_layer_and_a_committed_image(new_home):
    home, sandbox = new_home(TORPOR_AUTOSAVE="off"), layered()
    before = listing(sandbox)
    sandbox.commit("project")
    home.kill_daemon()
    for pattern in ("records.*", f"{mirror.NAME}*", stamp.NAME):
        for path in home.path.glob(pattern):
            path.unlink()
    home.cli("repair")
    (running,) = Sandbox.list(state="running")
    running.pause("disk")
    running.resume()
    assert listing(running) == listing(restart(running)) == before
    assert [listing(restart(each)) for each in Sandbox.list(state="stopped")] == [before, before]


@pytest.mark.long
def test_the_layer_takes_at_most_half_a_disk_so_the_files_always_fit_again(home):
    sandbox = Sandbox.create(disk_mb=96)
    fill = (
        "mkdir {0}; for n in $(seq 200); do head -c 1M /dev/urandom > {0}/$n || break; done; ls {0} | wc -l"
    )
    counts = []
    for folder in "abc":
        counts.append(int(sandbox.exec(fill.format(folder)).stdout))
        before = listing(sandbox)
        assert listing(restart(sandbox)) == before
    assert 90 <= counts[0] <= 97 and sum(counts) <= 96 * 1.5 + 3


@pytest.mark.parametrize("point", ["layer-written", "copy-recycled", "copy-begun"])
def test_a_crash_in_a_stop_loses_nothing(new_home, point):
    home, sandbox = new_home(TORPOR_AUTOSAVE="off"), layered()
    out(sandbox, "rm -r many/1; head -c 3M /dev/urandom > new")
    before = listing(sandbox)
    home.crash_at(point)
    assert listing(restart(sandbox)) == before and home.has_crashed() and home.json("verify")["ok"]


def test_a_commit_is_an_image_that_outlives_its_sandbox(new_home):
    home, source = new_home(), layered(env={"TOKEN": "private"})
    out(source, "rm -r many/1; echo one > note")
    before, (_, who) = listing(source), start_counter(source)
    image = source.commit("project")
    assert (image.name, image.user, add(source, 1)) == ("project", "user", (1, who))
    assert image == Image.get("project") and image.digest != Image.get("base").digest
    source.terminate()
    sandbox = Sandbox.create(image="project", cpus=2)
    assert listing(sandbox) == before and is_in_layer(sandbox, PLAIN) and out(sandbox, "echo $TOKEN") == "\n"
    assert (sandbox.info().image, sandbox.checkpoints()) == ("project", [])
    Image.from_image("project").run("echo two >> /home/user/note").build("further")
    built = Sandbox.create(image="further")
    assert out(built, "cat note; ls many | wc -l") == "one\ntwo\n11\n"
    out(sandbox, "echo three > note")
    assert home.cli("commit", sandbox.id, "project").stdout == "project\n"
    again = Sandbox.create(image="project")
    assert out(again, "cat note") == "three\n"
    with refused("image_built_in"):
        sandbox.commit("base")
    Image.remove("project")
    assert out(restart(again), "cat note") == "three\n"
    for each in (sandbox, built, again):
        each.terminate()
    until(lambda: not os.listdir(home.path / "checkpoints"))


GIT = """
git init -q . && echo a > a && echo b > b && touch -d 2020-01-01 a b && git add . &&
git -c user.name=u -c user.email=u@example.test commit -qm first && echo c >> a && git diff > ~/patch &&
git checkout -q a && touch -d 2020-01-01 a && git status -s
"""


@pytest.mark.parametrize("where", ["unpacked", "layer", "volume"])
def test_git_finds_a_clean_tree_clean_and_still_sees_a_replaced_file(home, where):
    volumes = {"/home/user/repo": Volume.create(f"repo-{os.getpid()}").name} if where == "volume" else {}
    sandbox = layered() if where == "layer" else Sandbox.create(volumes=volumes)
    out(sandbox, f"mkdir -p repo && cd repo && {GIT}")
    for command in ("diff-index --quiet HEAD", "apply --index --check ~/patch"):
        sandbox.pause("disk") and sandbox.resume() if volumes else restart(sandbox)
        out(sandbox, f"git -C repo {command}")
    assert out(sandbox, "cd repo; sleep 1; mv b a; git diff --name-only") == "a\nb\n"
