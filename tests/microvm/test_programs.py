"""What ordinary programs expect, on a microVM."""

import pytest
from support import ordinary_programs
from support.machines import create
from support.programs import shell

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def test_ordinary_programs(home):
    sandbox = create(env={"PATH": "/tools:/usr/bin:/bin"})
    ordinary_programs.outlives_the_parent_of_its_commands(sandbox)
    ordinary_programs.edit_etc(sandbox)
    ordinary_programs.holds_a_request_after_a_start(sandbox)
    ordinary_programs.assert_etc(sandbox)
    assert ":/tools:" in shell(sandbox, "bash -lc 'echo $PATH'")
