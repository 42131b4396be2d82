"""Templates and volumes."""

import pytest
from e2b import BuildException, Sandbox, Template, Volume, wait_for_file

import torpor


@pytest.mark.slow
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


def test_a_failed_build_says_why():
    with pytest.raises(BuildException, match=r"(?s)step 2 .*exited with 3.*broken"):
        Template.build(
            Template().from_template("base").set_envs({"A": "1"}).run_cmd("echo broken; exit 3"), "bad"
        )
    assert not Template.exists("bad")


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
