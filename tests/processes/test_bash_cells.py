"""`run_code` in Bash, and the choice of a language. JavaScript is in `test_notebook`."""

import functools

import pytest
from support.waiting import refused


@pytest.fixture
def bash(box):
    return functools.partial(box.run_code, language="bash")


def test_a_shells_state_lasts(box, bash):
    ran = bash(
        "x=41; declare -A m=([a]=b); f() { echo $((x + $1)); }\r\ncd /tmp; PS1='$ '; echo é >&2; printf a"
    )
    assert (ran.stdout, ran.stderr, ran.error, ran.results) == ("a", "é\n", None, [])
    ran = bash('f 1; pwd; cat; echo "${m[a]} hi! $FROM_SANDBOX"; sleep 0 & wait')
    assert (ran.stdout, ran.stderr, ran.execution_count) == ("42\n/tmp\nb hi! yes\n", "", 2)
    assert [bash("printenv A", env=env).stdout for env in ({"A": "it's\n\t$x"}, None)] == ["it's\n\t$x\n", ""]
    assert bash(f"wc -c <<'END'\n{'x' * 900_000}\nEND").stdout == "900001\n"
    assert box.exec("torpor code --language bash 'echo $x'").stdout == "41\n"
    assert box.exec("ls /.torpor/state | grep cell").stdout == ""


def test_errors_and_timeouts_keep_the_state(bash):
    bash("kept=1; sleep 998 & server=$!")
    assert str(bash("(exit 3)").error) == "ExitStatus: the last command exited with 3"
    for code, words in {"if": "syntax error", "echo 'open": "unexpected EOF", "${none?}": "none"}.items():
        ran = bash(code)
        assert ran.error.name == "ExitStatus" and words in ran.stderr
    for code in ("f() { while :; do :; done; }; f", "sleep 999"):
        ran = bash(f"echo before; {code}; echo after", timeout=0.5, env={"ONCE": "1"})
        assert (ran.timed_out, ran.error.name, ran.stdout) == (True, "TimeoutError", "before\n")
    assert "named 'a-b'" in bash("true", env={"a-b": "1"}).error.value
    assert bash("kill $server && echo $kept$ONCE").stdout == "1\n"
    assert "code 4" in bash("exit 4").error.value
    assert bash("echo ${kept-lost}").stdout == "lost\n"


def test_a_context_has_one_language(box, bash):
    context = box.create_context(cwd="/tmp", language="Bash")
    assert (context.language, box.run_code("pwd", context).stdout) == ("bash", "/tmp\n")
    bash("y=1", "named")
    assert box.run_code("echo $y", "named").stdout == "1\n"
    for call in (
        lambda: box.run_code("1", context, language="python"),
        lambda: bash("true", "default"),
        lambda: box.create_context("named", language="python"),
    ):
        with refused("wrong_language"):
            call()
    for call in (lambda: box.run_code("1", language="js"), lambda: box.create_context(language="javascript")):
        with refused("language_not_installed"):
            call()
    assert {each.language for each in box.contexts()} == {"python", "bash"}
