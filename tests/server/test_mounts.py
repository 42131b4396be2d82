from support.waiting import refused

from torpor import Sandbox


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
