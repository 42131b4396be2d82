import pytest

from torpor import Group


@pytest.fixture
def group(home):
    with Group.create() as made:
        yield made
