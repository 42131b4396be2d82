"""Background saves on a real kernel, which tells of changes and stalls writers in its own ways."""

import pytest
from support import autosaves
from support.machines import EMULATED, create

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture
def home(new_home, machines_home):
    return new_home(like=machines_home, **EMULATED, TORPOR_AUTOSAVE="4s")


@pytest.mark.long
def test_random_changes_come_back_exactly(home):
    autosaves.survives_random_changes(home, create(), seed=0, rounds=3)


def test_writers_that_never_stop_are_saved_at_one_moment_and_notice_nothing(home):
    autosaves.survives_writers_that_never_stop(home, create(), saves=1)
