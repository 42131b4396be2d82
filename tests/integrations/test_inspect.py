from support.evals import run_cases


def test_evals(home, tmp_path):
    run_cases("inspect_cases.py", tmp_path)
