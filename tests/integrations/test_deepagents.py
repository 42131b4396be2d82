import os
from pathlib import Path

import pytest
from support.frameworks import passed_cases

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

CASES = "deepagents_cases.py"


def test_the_example_and_our_own_cases(home, tmp_path):
    assert "test_the_example" in passed_cases(CASES, tmp_path, "not TestStandard")


def test_the_whole_standard_suite_on_the_deepagents_that_it_describes(home, tmp_path):
    older = Path(os.environ["TORPOR_TEST_TOOLS"], "deepagents-0.6.12")
    assert len(passed_cases(CASES, tmp_path, "TestStandard", [older])) == 86


@pytest.mark.long
def test_the_standard_suite_on_the_newest_deepagents(home, tmp_path):
    """Seven cases expect that `write` refuses a file that exists, or that `glob` gives relative paths.

    deepagents 0.7 demands the opposite of a back end, and promises that to the model.
    """
    select = "TestStandard and not (test_write_existing_file_fails or test_glob)"
    select += " or test_glob_no_matches or test_glob_recursive_pattern"
    assert len(passed_cases(CASES, tmp_path, select)) == 79
