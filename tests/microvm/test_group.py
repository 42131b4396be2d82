"""A group whose members have different runtimes."""

import pytest
from support.groups import serve, who_answers
from support.machines import create
from support.programs import Dialogue

from torpor import Group, Sandbox

pytestmark = pytest.mark.slow


@pytest.mark.long
def test_a_microvm_and_a_gvisor_guest_keep_their_connection_in_a_fork(home):
    with Group.create() as group:
        machine, other = create(group=group, alias="machine"), Sandbox.create(group=group, alias="other")
        serve(machine, 8000), serve(other, 8001)
        assert who_answers(other, "machine", 8000) == machine.id
        holder = "bash -c 'exec 3<>/dev/tcp/other/8001; cat <&3 & cat >&3'"
        Dialogue.start(machine, "holder", holder).expect(other.id)
        with group.fork()[0] as fork:
            Dialogue(fork["machine"], "holder").ask("still here", "still here")
