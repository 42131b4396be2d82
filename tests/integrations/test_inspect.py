import pytest
from support.frameworks import passed_cases

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def test_evals(home, tmp_path):
    assert "test_every_case_of_the_self_check" in passed_cases("inspect_cases.py", tmp_path)
