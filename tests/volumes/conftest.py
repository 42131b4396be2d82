import itertools

import pytest

from torpor import Sandbox, Volume

_numbers = itertools.count()


@pytest.fixture
def volume(home):
    return Volume.create(f"data{next(_numbers)}")


@pytest.fixture
def writer(volume):
    return Sandbox.create(volumes={"/data": volume})
