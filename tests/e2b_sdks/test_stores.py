"""Templates and volumes."""

import time

import pytest
from e2b import BuildException, Sandbox, SandboxException, Template, Volume, wait_for_file

import torpor

pytestmark = pytest.mark.slow


def test_a_template_is_built_tagged_and_used(tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/run.sh").write_text("echo $GREETING $USER > /tmp/started; sleep 600")
    template = (
        Template(file_context_path=tmp_path)
        .from_base_image()
        .set_envs({"GREETING": "hello"})
        .set_workdir("/srv/app")
        .copy("app", ".", mode=0o750)
        .run_cmd("whoami > built-by")
        .set_start_cmd("bash run.sh", wait_for_file("/tmp/started"))
    )
    log = []
    built = Template.build(
        template, "app:v1", memory_mb=512, on_build_logs=lambda each: log.append(each.message)
    )
    assert any("whoami" in line for line in log) and Template.exists("app") and not Template.exists("other")
    assert Template.assign_tags("app:v1", ["default", "old"]).build_id == built.build_id
    Template.remove_tags("app", ["old"])
    assert sorted(each.tag for each in Template.get_tags("app")) == ["default", "v1"]
    sandbox = Sandbox.create("app")
    said = sandbox.commands.run("pwd; cat /tmp/started built-by; stat -c '%U %a' run.sh").stdout
    assert said.splitlines() == ["/srv/app", "hello user", "user", "user 750"]
    assert sandbox.get_info().memory_mb == 512 and torpor.Image.get("app:v1").digest
    assert sandbox.commands.run("pwd", user="root").stdout == "/srv/app\n"
    assert "run.sh" in [each.name for each in sandbox.files.list("", user="root")]
    assert Sandbox.create(f"app:{built.build_id}").get_info().memory_mb == 512


def test_a_build_is_launched_by_its_id_once_it_has_finished():
    stuck = Template().from_base_image().run_cmd("sleep 600")
    running = Template.build_in_background(stuck, "slow:v1")
    assert [(each.tag, each.build_id) for each in Template.get_tags("slow")] == [("v1", running.build_id)]
    assert Template.exists("slow")
    for tag in (running.build_id, "v1"):
        with pytest.raises(SandboxException, match=f"404: tag '{tag}' does not exist .* has not finished"):
            Sandbox.create(f"slow:{tag}")

    plain = Template().from_base_image()
    first, again = (Template.build(plain, "pinned:v1").build_id for _ in range(2))
    assert [each.build_id for each in Template.get_tags("pinned")] == [again]
    Template.build(Template().from_template(f"pinned:{again}"), "child")
    for name in (f"pinned:{first}", "child"):  # neither names a working folder
        assert Sandbox.create(name).commands.run("pwd", user="root").stdout == "/root\n"
    Template.build(plain.set_workdir("/tmp"), "pinned:v1")
    for name in (f"pinned:{first}", f"pinned:{again}", f"child:{again}"):
        with pytest.raises(SandboxException, match=r"404: tag .* does not exist"):
            Sandbox.create(name)


def test_a_builds_variables_reach_its_steps_and_not_its_sandboxes(http, key):
    dockerfile = "FROM e2bdev/base\nARG TOKEN=s3cret\nENV PATH=/opt/bin:$PATH\nRUN echo ${#TOKEN} > /length\n"
    template = Template().from_dockerfile(dockerfile)
    Template.build(template.set_start_cmd("echo ${#TOKEN} > /tmp/up", wait_for_file("/tmp/up")), "argued")
    said = Sandbox.create("argued").commands.run("cat /length /tmp/up; env").stdout
    assert said.startswith("6\n6\n") and "s3cret" not in said
    shown = http.get("/v1/images/argued", headers={"x-api-key": key()})
    assert shown.json()["env"]["PATH"].startswith("/opt/bin:") and "s3cret" not in shown.text

    child = Template().from_template("argued").run_cmd("exit $((10 + ${#TOKEN}))")
    for api_key, status in [(key(), 16), (key("agent"), 10)]:
        with pytest.raises(BuildException, match=f"exited with {status}"):
            Template.build(child, "never", api_key=api_key)
    with pytest.raises(BuildException, match="bad value for env"):  # and no traceback logs the value
        Template.build(Template().from_base_image().set_envs({"A=B": "s3cret"}), "never")


def test_a_template_begins_from_a_local_image_with_a_registrys_name():
    name = "127.0.0.1:1/team/tools:1"
    torpor.Image.base().env(BELOW="local").build(name)
    Template.build(Template().from_dockerfile(f"FROM {name}\n"), "offline")
    assert Sandbox.create("offline").commands.run("echo $BELOW").stdout == "local\n"


def test_an_agent_changes_only_templates_that_agents_made(http, key, sandbox):
    agent, plain = key("agent"), Template().from_base_image()
    Template.build(plain, "ours:v1")
    Template.build(plain, "theirs", api_key=agent)
    Template.assign_tags("theirs", ["spare"], api_key=agent)
    Template.assign_tags("theirs", ["v1"])
    for method, path, body in [
        ("POST", "/v3/templates", {"name": "ours:v1"}),
        ("POST", "/v3/templates", {"name": "theirs", "tags": ["default", "v1"]}),
        ("POST", "/templates/tags", {"target": "ours:v1", "tags": ["default"]}),
        ("POST", "/templates/tags", {"target": "theirs", "tags": ["v1"]}),
        ("DELETE", "/templates/tags", {"name": "theirs", "tags": ["spare", "v1"]}),
        ("DELETE", "/templates/theirs", None),
    ]:
        assert http.request(method, path, json=body, headers={"x-api-key": agent}).status_code == 403
    assert sorted(each.tag for each in Template.get_tags("theirs")) == ["default", "spare", "v1"]
    Template.remove_tags("theirs", ["spare"], api_key=agent)

    sandbox.files.write("/tmp/note", "the admin's")
    sandbox.create_snapshot(name="golden")
    Template.build(plain, "golden", api_key=agent)
    assert Sandbox.create("golden").files.read("/tmp/note") == "the admin's"

    def link(key):
        return http.get("/templates/ours/files/claimed", headers={"x-api-key": key}).json()

    http.put(link(agent)["url"], content=b"other files than the hash says").raise_for_status()
    assert link(agent)["present"] and not link(key())["present"]


def test_a_failed_build_says_why():
    with pytest.raises(BuildException, match=r"(?s)step 2 .*exited with 3.*broken"):
        Template.build(
            Template().from_template("base").set_envs({"A": "1"}).run_cmd("echo broken; exit 3"), "bad"
        )
    assert not Template.exists("bad")


def test_a_start_command_that_fails_is_blamed_on_the_last_step():
    build = Template.build_in_background(
        Template().from_template("base").set_start_cmd("exit 4", "false"), "cold"
    )
    deadline = time.monotonic() + 120
    while (found := Template.get_build_status(build)).reason is None and time.monotonic() < deadline:
        time.sleep(0.2)
    assert found.reason.step == "finalize" and "did not become ready" in found.reason.message


def test_a_volumes_file_calls_keep_to_its_size(http):
    volume = Volume.create("small")
    native = torpor.Volume.get("small")
    native.update(size_mb=1)
    url, token = f"/volumecontent/{volume.volume_id}", {"authorization": f"Bearer {volume.token}"}
    volume.write_file("/full", bytes(1 << 20))
    for method, route in (("PUT", "file"), ("POST", "dir")):
        assert (
            http.request(method, f"{url}/{route}", params={"path": "/more"}, headers=token).status_code == 413
        )
    volume.remove("/full")
    with pytest.raises(Exception, match="is full"):
        volume.write_file("/large", bytes((1 << 20) + 1))
    volume.write_file("/small", "fits")
    assert native.used_bytes() == 4096
    native.delete()


def test_a_volume_is_shared_with_its_sandbox(tmp_path, http):
    volume = Volume.create("data")
    volume.make_dir("/a/b", force=True)
    assert volume.write_file("/a/note", "outside", mode=0o600).size == 7
    with pytest.raises(Exception, match="force"):
        volume.write_file("/a/note", "again")
    sandbox = Sandbox.create(volume_mounts={"/data": volume})
    (tmp_path / "host-file").write_text("the host's")
    script = f"cat /data/a/note; echo inside > /data/a/b/reply; ln -s {tmp_path} /data/out"
    assert sandbox.commands.run(script).stdout == "outside"
    assert volume.read_file("/a/b/reply") == "inside\n"
    assert [each.path for each in volume.list("/", depth=3)] == [
        "/a",
        "/a/b",
        "/a/b/reply",
        "/a/note",
        "/out",
    ]
    assert volume.update_metadata("/a/note", uid=0, mode=0o644).uid == 0
    assert sandbox.commands.run("stat -c '%U %a' /data/a/note").stdout == "root 644\n"

    # A guest's link leads nowhere on the host.
    url, token = f"/volumecontent/{volume.volume_id}", {"authorization": f"Bearer {volume.token}"}
    for method, route, path in (
        ("GET", "file", "/out/host-file"),
        ("GET", "file", "/../records.db"),
        ("GET", "dir", "/out"),
        ("PUT", "file", "/out/new"),
        ("POST", "dir", "/out/new"),
        ("DELETE", "path", "/out/host-file"),
    ):
        assert http.request(method, f"{url}/{route}", params={"path": path}, headers=token).status_code == 400
    assert http.get(f"{url}/file", params={"path": "/a/note"}).status_code == 401
    volume.remove("/out")
    volume.remove("/a")
    assert volume.list("/") == [] and [each.name for each in tmp_path.iterdir()] == ["host-file"]
    sandbox.kill()
    assert Volume.destroy(volume.volume_id) and Volume.list() == []
