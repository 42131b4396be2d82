"""Every point at which the daemon can be made to die has a test that CI runs."""

import ast
from pathlib import Path

import torpor

TESTS = Path(__file__).parents[1]


def nodes(paths):
    return (node for path in paths for node in ast.walk(ast.parse(path.read_text())))


def names_given_to(paths, *functions):
    paths = [path for path in paths if any(name in path.read_text() for name in functions)]
    calls = (node for node in nodes(paths) if isinstance(node, ast.Call))
    return [call.args[0] for call in calls if ast.unparse(call.func).endswith(functions)]


def test_every_point_is_in_a_test_and_every_test_names_a_real_point():
    given = names_given_to(Path(torpor.__file__).parent.rglob("*.py"), "faults.point")
    points = {ast.literal_eval(name) for name in given}
    crashing = [
        path
        for path in TESTS.rglob("test_*.py")
        if path.parent.name != "soak" and names_given_to([path], "crash_at", "killed_at")
    ]
    mentioned = {node.value for node in nodes(crashing) if isinstance(node, ast.Constant)}
    assert len(points) > 40 and points - mentioned == set()
    named = names_given_to(crashing, "crash_at", "killed_at")
    assert {name.value for name in named if isinstance(name, ast.Constant)} - points == set()
