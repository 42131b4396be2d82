"""Images that are built, and run, by a real daemon."""

import asyncio
import os
import shutil
import uuid
from pathlib import Path

import pytest
from support.archives import busybox, docker_save, entry, folder, hardlink, oci, tar
from support.images import busybox_recipe
from support.threads import Threads
from support.waiting import refused, until

from torpor import AsyncImage, AsyncSandbox, Image, Sandbox, config
from torpor.images.recipe import DEFAULT_PATH

pytestmark = pytest.mark.slow


@pytest.fixture
def tiny(home, tmp_path):
    return busybox_recipe(tmp_path, entry("etc/passwd", b"root:x:0:0::/root:\napp:x:7:7::/:\n"))


@pytest.fixture
def fresh():
    """A word that no cached step holds."""
    return uuid.uuid4().hex


def saved(tmp_path, data):
    (path := tmp_path / "saved.tar").write_bytes(data)
    return Image.from_archive(path)


def said(image, command, **options):
    with Sandbox.create(image=image) as sandbox:
        return sandbox.exec(command, check=True, **options).stdout


def names():
    return [image.name for image in Image.list()]


def test_steps_on_base(home, tmp_path, fresh):
    (tmp_path / "note").write_text(fresh)
    recipe = Image.base().copy(tmp_path / "note", "note").run("cp note /opt/note && rm /etc/issue")
    built = recipe.env(A="1 $B").build(name="dev")
    assert Image.get("dev") == built and {"base", "dev", "code-interpreter"} <= set(names())
    command = "cat /opt/note; echo; echo $A; pwd; whoami; stat -c %U note /opt/note; ls /etc/issue || env"
    *lines, environment = said(built, command).split("\n", 6)
    assert lines == [fresh, "1 $B", "/home/user", "user", "user", "root"] and "HOME=" in environment
    (
        config.cache() / "builds/v2/default/blobs" / built.digest
    ).unlink()  # large, and of no use to a later run


def test_the_settings_hold_in_terminals_forks_and_after_a_stop(tiny):
    sandbox = Sandbox.create(image=tiny.env({"A": "b"}).user("app").workdir("/srv/x").run("touch made"))
    command, expected = "echo $A $PWD $(id -u) $(stat -c %u made)", "b /srv/x 7 7"
    assert sandbox.spawn(command, pty=True).wait(60).stdout.strip() == expected
    assert sandbox.fork()[0].exec(command).stdout.strip() == expected
    sandbox.stop()
    sandbox.start()
    assert sandbox.exec(command).stdout.strip() == expected
    assert sandbox.files.write("f", "").uid == 7


def test_path_can_be_extended(tiny):
    built = tiny.env(PATH="/a:$PATH").env(PATH="${PATH}:/$PATHS", OTHER="$PATH").build()
    assert built.env == {"PATH": f"/a:{DEFAULT_PATH}:/$PATHS", "OTHER": "$PATH"}


def test_layers_keep_what_they_say(home, tmp_path):
    marked = entry("d/a", b"x", mode=0o640, uid=5, gid=6, pax_headers={"SCHILY.xattr.user.k": "v"})
    lower = tar(*busybox(), folder("d"), marked, entry("d/b", b"y"), hardlink("d/c", "d/b"), entry("d/gone"))
    recipe = saved(tmp_path, oci([lower, tar(entry("d/.wh.gone"))], Env=["E=1"], WorkingDir="/d"))
    with Sandbox.create(image=recipe) as sandbox:
        assert sandbox.exec("echo $E *; stat -c '%a %u:%g' a; stat -c %h c").stdout == "1 a b c\n640 5:6\n2\n"
        found = home.cli("exec", sandbox.id, "--", "stat", "-c", "%i", "b", "c").stdout.split()
        assert found[0] == found[1]
    assert said(saved(tmp_path, docker_save({"a:1": [lower]})), "cat /d/b") == "y"


def test_an_image_with_no_shell(home, tmp_path):
    program = entry("echo", Path("/bin/busybox").read_bytes(), mode=0o755)
    with Sandbox.create(image=saved(tmp_path, tar(program))) as sandbox:
        sandbox.files.write("/tmp/f", "kept")
        sandbox.pause(tier="disk")
        sandbox.resume()
        assert sandbox.exec(["/echo", "hi"]).stdout == "hi\n" and sandbox.files.read("/tmp/f") == b"kept"
        with refused("command_not_found"):
            sandbox.exec("echo $HOME")


def test_a_musl_image(home, tmp_path):
    (musl,) = Path("/lib").glob("ld-musl-*.so.1")  # its loader and C library, which is also a program
    library = entry(f"lib/{musl.name}", musl.read_bytes(), mode=0o755)
    with Sandbox.create(image=saved(tmp_path, tar(*busybox(), library))) as sandbox:
        assert "musl libc" in sandbox.exec([f"/lib/{musl.name}"]).stderr
        assert sandbox.exec("torpor id", check=True).stdout.strip() == sandbox.id


def test_logs_stream_and_steps_are_cached_by_content(tiny, tmp_path, fresh):
    (source := tmp_path / "source").write_text(fresh)
    recipe = tiny.copy(source, "/source").run(
        "cat /source; sleep 1; cat /proc/uptime /dev/null > /t; echo end"
    )

    def build():
        log = []
        return recipe.build("cached", on_log=log.append), log

    first, log = build()
    assert any(fresh in text and "end\n" not in text.partition(fresh)[2] for text in log)
    os.utime(source, (5, 5))
    again, log = build()
    assert again == first and fresh not in "".join(log)
    source.write_text(f"{fresh}2")
    assert build()[0].digest != first.digest


def test_two_builds_at_once_do_the_work_once(tiny, fresh):
    recipe, logs = tiny.run(f"sleep 1; echo ran-$((1+1)) {fresh}; head -c9 /dev/urandom > /r"), []
    with Threads() as pool:
        digests = set(pool.map(lambda _: recipe.build("twin", on_log=logs.append).digest, range(2)))
    assert len(digests) == 1 and "".join(logs).count("ran-2") == 1


def test_a_failed_step_shows_its_output_and_leaves_the_former_image(tiny):
    former, failing = tiny.build("kept"), tiny.run("echo oh-$((1+1)) >&2; exit 3")
    for name in ("kept", "never"):
        with refused("build_step_failed") as caught:
            failing.build(name)
        assert "oh-2" in str(caught.value) and "exited with 3" in str(caught.value)
    assert Image.get("kept") == former and "never" not in names()


def test_hanging_up_stops_the_build(new_home, tmp_path):
    home = new_home()

    def impatient(text):
        if "began-2" in text:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        busybox_recipe(tmp_path).run("echo began-$((1+1)); sleep 200").build("never", on_log=impatient)
    until(lambda: not home.keepers())
    assert "never" not in names()


def test_bad_input_names_its_cause(tiny, tmp_path):
    whole = oci([tar(*busybox())])
    for code, attempt in [
        ("image_not_found", lambda: Image.from_image("nope").build()),
        ("image_not_found", lambda: Image.remove("nope")),
        ("path_not_found", lambda: Image.from_archive(tmp_path / "nope").build()),
        ("path_not_found", lambda: tiny.copy(tmp_path / "nope", "/").build()),
        ("path_not_found", lambda: Image.from_dockerfile(tmp_path).build()),
        ("archive_damaged", lambda: saved(tmp_path, whole[: len(whole) // 2]).build()),
        ("archive_unsafe", lambda: saved(tmp_path, tar(entry("../out"))).build()),
        ("wrong_architecture", lambda: saved(tmp_path, oci([tar(entry("a"))], "s390x")).build()),
        ("user_not_found", lambda: tiny.user("nobody-here").build()),
        ("invalid_name", lambda: tiny.build("a b")),
        ("image_built_in", lambda: tiny.build("base")),
        ("image_built_in", lambda: Image.remove("base")),
        ("invalid_argument", lambda: tiny.apt().build()),
        ("bad_path", lambda: tiny.workdir("~/app").build()),
        ("bad_path", lambda: tiny.copy(tmp_path, "~").build()),
        ("invalid_reference", lambda: Image.from_registry("oci:/etc").build()),
    ]:
        before = names()
        with refused(code):
            attempt()
        assert names() == before


def test_limits_on_size_and_time(new_home, tmp_path):
    new_home(TORPOR_IMAGE_MAX_SIZE="16M")
    for data in (tar(entry("a", os.urandom(17 << 20))), oci([tar(entry("a", b"a" * (17 << 20)))])):
        with refused("image_too_large"):
            saved(tmp_path, data).build()
    new_home(TORPOR_BUILD_TIMEOUT="2s")
    with refused("build_timeout"):
        busybox_recipe(tmp_path).run("sleep 200").build()


def test_removing_an_image_strands_nothing(new_home, tmp_path, fresh):
    home = new_home()
    built = busybox_recipe(tmp_path, entry("word", fresh.encode())).build("brief")
    home.stop_daemon()
    home.cli("gc")
    sandbox = Sandbox.create(image="brief")
    point = sandbox.checkpoint("kept")
    sandbox.terminate()
    home.cli("image", "rm", "brief")
    (config.cache() / "builds/v2/default/blobs" / built.digest).unlink()
    home.cli("gc")
    with refused("image_not_found"):
        Sandbox.create(image="brief")
    with Sandbox.create(checkpoint=point.id) as again:
        assert again.files.read_text("/word") == fresh
    point.delete()
    home.cli("gc")
    assert not (home.path / "artifacts" / built.digest).exists()


SERVER = "mkdir -p /www; head -c9 /dev/urandom | base64 > /www/index.html; sleep 1; httpd {} -p 8000 -h /www"
QUERY = "wget -qY off -O- http://127.0.0.1:8000"


@pytest.mark.parametrize("foreground", ["-f", ""])
def test_a_warm_image_begins_serving(tiny, foreground):
    built = tiny.start(SERVER.format(foreground), ready=QUERY).build("warm")
    sandbox = Sandbox.create(image=built)
    assert (first := sandbox.exec(QUERY, check=True).stdout) == said(built, QUERY)
    sandbox.stop()
    sandbox.start()
    assert until(lambda: sandbox.exec(QUERY).stdout) != first


def test_a_warm_image_that_never_gets_ready(tiny):
    for recipe, words in [
        (tiny.start("echo no-$((1+1)); exit 4", ready="false"), "exited with 4\nno-2"),
        (tiny.start("sleep 200", ready="echo not-$((1+1)); false", timeout=3), "not-2"),
        (tiny.start(["/no/such"]), "/no/such"),
    ]:
        with refused("image_not_ready") as caught:
            recipe.build("never")
        assert words in str(caught.value)
    assert "never" not in names()


DOCKERFILE = """ARG BELOW=nothing
FROM $BELOW
ARG WORD=default
ENV GREETING="hello $WORD" \\
# a comment
    OTHER=2
WORKDIR /app
COPY . src/
ADD files.tar /unpacked
SHELL ["/bin/sh", "-ec"]
RUN echo $WORD > built
USER app
EXPOSE 8000
LABEL team=a
ENTRYPOINT ["sleep"]
CMD ["200"]
"""


def test_a_dockerfile_on_the_command_line(home, tiny, tmp_path):
    tiny.build("below")
    (context := tmp_path / "context").mkdir()
    for name, data in {".dockerignore": b"*\n!kept\n!*.tar", "kept": b"", "secret": b""}.items():
        (context / name).write_bytes(data)
    (context / "files.tar").write_bytes(tar(entry("inner")))

    def build(data, *options):
        (context / "Dockerfile").write_bytes(data)
        arguments = "--build-arg=BELOW=below", "--build-arg=WORD=you", *options
        return home.json("image", "build", context, "-t", "app", *arguments)

    clean = build(DOCKERFILE.encode())
    assert (clean["ports"], clean["labels"], clean["cmd"]) == (["8000/tcp"], {"team": "a"}, ["200"])
    shown = said("app", "echo $GREETING $OTHER $(cat built) $(whoami) $(ls -A src) /unpacked/*")
    assert shown == "hello you 2 you app files.tar kept /unpacked/inner\n"
    assert build(DOCKERFILE.replace("RUN", "run").replace("\n", "\r\n").encode("utf-8-sig")) == clean
    assert build(DOCKERFILE.encode(), "--ready", "pidof sleep")["start"] == ["sleep", "200"]
    assert "app" in home.cli("image", "ls").stdout and "team" in home.cli("image", "show", "app").stdout
    (context / "Dockerfile").write_text("FROM base\n\nONBUILD RUN true\n")
    assert "line 3" in home.cli("image", "build", context, check=False).stderr
    assert home.cli("image", "import", tmp_path / "busybox.tar", "--name", "bb").stdout == "bb\n"


def test_an_oci_folder_and_the_asynchronous_form(home, tmp_path):
    (tmp_path / "oci.tar").write_bytes(oci([tar(*busybox())]))
    shutil.unpack_archive(tmp_path / "oci.tar", tmp_path / "layout")

    async def main():
        built = await AsyncImage.from_archive(tmp_path / "layout").run("echo 1 > /one").build("async")
        assert built in await AsyncImage.list()
        sandbox = await AsyncSandbox.create(image=built)
        await AsyncImage.remove(built)
        return await sandbox.files.read("/one")

    assert asyncio.run(main()) == b"1\n"
