import math

import pytest
from support.waiting import refused

from torpor import Sandbox, TorporError
from torpor.units import parse_duration, parse_size


@pytest.mark.parametrize(
    "reference",
    ["nothing", "a/b", "..", ".", "x y?#%", "\N{SNOWMAN}", "\0", "\ud800", "x" * 99999],
    ids=range(9),
)
def test_an_unknown_sandbox(home, reference):
    with refused("sandbox_not_found") as caught:
        Sandbox.get(reference)
    assert len(str(caught.value)) < 400 and not caught.value.retryable


@pytest.mark.parametrize(
    ("options", "code"),
    [
        *(({"name": name}, "invalid_name") for name in ("", "a b", "../x", "-x", "x" * 65, "x\n")),
        *(({"memory_mb": size}, "invalid_size") for size in (0, -1, "lots", 1.5, 1 << 60)),
        ({"cpus": 0.1}, "invalid_size"),
        ({"disk_mb": 0}, "invalid_size"),
        *(({"ttl": ttl}, "invalid_duration") for ttl in (-1, 0, "soon", math.nan, math.inf, 1e18)),
        ({"idle_timeout": "5 parsecs"}, "invalid_duration"),
        ({"env": {"A=B": "c"}}, "invalid_env"),
        ({"env": {"A": "\0"}}, "invalid_env"),
        ({"env": {"A": "x" * 70000}}, "invalid_env"),
        ({"env": {"A": "x" * (5 << 20)}}, "body_too_large"),
        ({"env": {"A": 1}}, "invalid_argument"),
        ({"env": {"A": object()}}, "invalid_argument"),
        ({"labels": {"": "x"}}, "invalid_label"),
        ({"labels": {"\ud800": "x"}}, "invalid_label"),
        ({"if_exists": "maybe"}, "invalid_argument"),
        ({"if_exists": "get"}, "invalid_argument"),
        ({"image": "nothing"}, "image_not_found"),
        ({"image": "\ud800"}, "invalid_argument"),
        ({"runtime": "docker"}, "unknown_runtime"),
        ({"checkpoint": "nothing"}, "checkpoint_not_found"),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_a_bad_create_makes_nothing(home, options, code):
    with refused(code):
        Sandbox.create(**options)
    assert Sandbox.list() == []


def test_bad_moves_change_nothing(sandbox):
    Sandbox.create(name="taken")
    before = sandbox.info()
    for code, call in [
        ("invalid_argument", lambda: sandbox.pause(tier="tape")),
        ("invalid_argument", lambda: sandbox.fork(0)),
        ("invalid_argument", lambda: sandbox.fork(10**6)),
        ("invalid_name", lambda: sandbox.checkpoint("a b")),
        ("checkpoint_not_found", lambda: sandbox.rollback("nothing")),
        ("name_taken", lambda: sandbox.update(name="taken", labels={"a": "b"})),
        ("invalid_argument", lambda: Sandbox.list(state="dozing")),
    ]:
        with refused(code):
            call()
    assert vars(sandbox.info()) | {"awake_because": None} == vars(before) | {"awake_because": None}


def test_labels_are_text_and_select_exactly(home):
    odd = {"a'; DROP TABLE labels; --": '%_"\\', "\N{SNOWMAN}": "a=b&c"}
    one, two = Sandbox.create(labels=odd | {"n": "1"}), Sandbox.create(labels={"n": "1"})
    assert (Sandbox.list(labels=odd), Sandbox.list(labels={"n": "1"}), Sandbox.list(labels={"n": "%"})) == (
        [one],
        [one, two],
        [],
    )
    two.update(name="two", labels={"n": "2"})
    two.pause()
    assert Sandbox.list(labels={"n": "2"}) == Sandbox.list(state="paused") == [Sandbox.get("two")]


@pytest.mark.parametrize(
    "name", ["with spaces, 'quotes' & \N{SNOWMAN}%", "/".join(["long" * 20] * 4)], ids=["odd", "long"]
)
def test_an_unusual_home(new_home, name):
    home = new_home(name)
    with Sandbox.create() as sandbox:
        sandbox.exec("echo kept > note")
        sandbox.pause(tier="disk")
        sandbox.resume()
        home.kill_daemon()
        assert sandbox.fork()[0].exec("cat note").stdout == "kept\n"
    assert (home.path / "daemon.sock").stat().st_mode & 0o077 == 0


def test_durations_and_sizes():
    assert [parse_duration(text) for text in ("90", "30m", " 2H ", "1h30m", "250ms", 1.5)] == [
        90,
        1800,
        7200,
        5400,
        0.25,
        1.5,
    ]
    assert [parse_size(text) for text in ("512M", "2GiB", "1.5 kb", "7B")] == [512 << 20, 2 << 30, 1536, 7]
    for parse in (parse_duration, parse_size):
        for text in ("", "-1", "1e9", "nan", "3x", "٣", "9" * 5000):
            with pytest.raises(TorporError):
                parse(text)
