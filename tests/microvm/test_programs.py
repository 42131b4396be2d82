"""What ordinary programs expect, on a microVM."""

import pytest
from support import ordinary_programs
from support.commands import out
from support.gvisor import other_warning
from support.machines import create
from support.programs import shell

from torpor import Sandbox
from torpor.images.recipe import DEFAULT_PATH

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.mark.long
def test_ordinary_programs_and_files_across_a_stop(home):
    """A start is a whole emulated boot, so everything that needs one is checked here."""
    sandbox = create(env={"PATH": f"/tools:{DEFAULT_PATH}"})
    ordinary_programs.outlives_the_parent_of_its_commands(sandbox)
    ordinary_programs.edit_etc(sandbox)
    out(sandbox, "echo kept > note; sudo rm -r /usr/share/doc; sudo mkdir /usr/share/doc")
    ordinary_programs.holds_a_request_after_a_start(sandbox)
    ordinary_programs.assert_etc(sandbox)
    assert ":/tools:" in shell(sandbox, "bash -lc 'echo $PATH'")
    assert out(sandbox, "cat note; ls -A /usr/share/doc") == "kept"
    moved = Sandbox.create(checkpoint=sandbox.checkpoint(memory=False), runtime="gvisor")
    assert (moved.files.read("note"), other_warning(moved.info())) == (b"kept\n", None)
