"""Groups and `update`, as an agent may use them."""

from support.mcp_client import in_process

from torpor import Group, Sandbox

ASK = "curl -s --retry 60 --retry-all-errors --retry-delay 1 http://db:8000/price"


async def test_a_model_builds_forks_and_rolls_back_a_group(home):
    async with in_process() as model:
        made = await model("create_group", name="mcp-shop")
        assert (await model("create_group", name="mcp-shop"))["id"] == made["id"]
        db = await model("create_sandbox", name="mcp-db", group="mcp-shop", alias="db", ports=[8000])
        assert (db["group_id"], db["alias"], db["ports"], db["created"]) == (made["id"], "db", [8000], True)
        assert not (await model("create_sandbox", name="mcp-db", group="mcp-shop"))["created"]
        await model("write_file", sandbox="mcp-db", path="price", content="10")
        await model("start_process", sandbox="mcp-db", command="python3 -m http.server 8000")
        await model("create_sandbox", name="mcp-app", group=made["id"])
        assert await model("exec", sandbox="mcp-app", command=ASK) == "exit code 0\n10"

        await model("checkpoint_group", group="mcp-shop", name="ten")
        await model("write_file", sandbox="mcp-db", path="price", content="12")
        (copy,) = (await model("fork_group", group="mcp-shop"))["forks"]
        await model("rollback_group", group="mcp-shop", checkpoint="ten")
        assert await model("exec", sandbox="mcp-app", command=ASK) == "exit code 0\n10"
        assert (
            await model("exec", sandbox=copy["sandboxes"]["mcp-app"]["id"], command=ASK) == "exit code 0\n12"
        )
        points = (await model("list_group_checkpoints", group="mcp-shop"))["checkpoints"]
        assert [each["kind"] for each in points] == ["manual", "undo"]
        listed = {each["id"]: set(each["sandboxes"]) for each in (await model("list_groups"))["groups"]}
        assert listed[copy["id"]] == {"db", "mcp-app"}

        assert "outside that group" in await model.error("create_sandbox", name="mcp-db", group=copy["id"])
        for group in (copy["id"], "mcp-shop"):
            assert (await model("terminate_group", group=group))["state"] == "terminated"
        assert "list_groups" in await model.error("create_sandbox", group="mcp-shop")


async def test_update_changes_only_what_is_given(home):
    async with in_process() as model:
        made = (await model("create_sandbox", env={"A": "1", "B": "2"}))["id"]
        said = await model("update", sandbox=made, name="mcp-new", env={"B": None, "C": "3"}, ttl=600)
        assert set(said["applied"]) == {"name", "env", "ttl"} and "expires_at" in said
        assert await model("exec", sandbox="mcp-new", command="echo $A$B$C") == "exit code 0\n13\n"
        await model("update", sandbox=made, ttl="never", idle_timeout=99, name=None)
        info = Sandbox.get(made).last_info
        assert (info.name, info.expires_at, info.idle_timeout) == ("mcp-new", None, 99)
        assert "at least one" in await model.error("update", sandbox=made)
        assert "memory_mb" in await model.error("update", sandbox=made, memory_mb=1)


async def test_groups_and_updates_stay_within_the_ceiling(home):
    home.cli("secret", "set", "mcp-token", "--host", "api.test", input="a-long-enough-value")
    try:
        with Group.create() as group:
            admins = Sandbox.create(group=group)
            async with in_process() as model:

                async def forbidden(tool, **arguments):
                    assert "[forbidden]" in await model.error(tool, **arguments)

                own = (await model("create_sandbox", group=group.id))["id"]
                await forbidden("update", sandbox=own, secrets=["mcp-token"])
                for change in ({"env": {"A": "1"}}, {"name": "taken"}, {"ttl": 1}, {"disk_mb": 64}):
                    await forbidden("update", sandbox=admins.id, **change)
                await forbidden("terminate_group", group=group.id)
                await forbidden("rollback_group", group=group.id, checkpoint=group.checkpoint().id)

                admins.update(secrets=["mcp-token"])
                for tool in ("fork_group", "checkpoint_group", "create_sandbox"):
                    await forbidden(tool, group=group.id)
                await forbidden("update", sandbox=own, memory_mb=512)
                await forbidden("restart", sandbox=own)
    finally:
        home.cli("secret", "rm", "mcp-token")
