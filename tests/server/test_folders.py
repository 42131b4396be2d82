from support.waiting import refused

from torpor import Sandbox, Volume


def test_no_key_can_give_a_sandbox_a_folder_of_the_host(server, tmp_path):
    admin, agent = server.key("admin"), server.key("agent")
    with Sandbox.create(mounts={"/work": tmp_path}) as owners:
        point = owners.checkpoint()
        for key in (admin, agent):
            with server.acting_as(key):
                for options in ({"mounts": {"/work": tmp_path}}, {"checkpoint": point.id}):
                    with refused("forbidden"):
                        Sandbox.create(**options)
                with refused("forbidden"):
                    Sandbox.get(owners.id).fork()
        with server.acting_as(agent), refused("forbidden"):
            Sandbox.get(owners.id).exec("ls /work")
        with server.acting_as(admin), Sandbox.get(owners.id).fork(mounts={})[0] as fork:
            assert fork.info().mounts == {}


def test_an_update_gives_a_key_no_more_than_a_create(server, tmp_path):
    theirs, volume = Sandbox.create(), Volume.create("an-admins")
    with server.acting_as(server.key("agent")), Sandbox.create() as own:
        for changes in (
            {"secrets": ["any"]},
            {"volumes": {"/data": volume}},
            {"mounts": {"/work": tmp_path}},
        ):
            with refused("forbidden"):
                own.update(**changes)
        assert own.update(volumes={"/data": "an-admins:ro"}).applied == ["volumes"]
        for changes in ({"env": {"A": "1"}}, {"disk_mb": 64}, {"recover": True}):
            with refused("forbidden"):
                Sandbox.get(theirs.id).update(**changes)
    theirs.terminate()
    volume.delete()
