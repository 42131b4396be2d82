import time

import pytest
from support.threads import Threads
from support.waiting import refused, until

from torpor import AsyncSandbox, Sandbox

GATE = "import os, time\nwhile not os.path.exists('go'): time.sleep(.05)\n"


def test_variables_last_and_the_last_expression_is_the_result(box):
    assert box.run_code("x = 41; x + 1").text == "42"
    quiet = box.run_code("def f():\n    return x\n")
    assert (quiet.text, quiet.results, quiet.error, quiet.stdout) == (None, [], None, "")
    assert box.run_code("\ufeffy = '''a\r\nb'''\r\ny, f()\r\n").text == "('a\\nb', 41)"
    assert box.run_code("{'a': [1, None]}").results[0].json == {"a": [1, None]}
    assert box.run_code("[float('nan'), '\\ud800']").text == "[nan, '\\ud800']"
    assert box.run_code("").error is None
    assert box.run_code("import asyncio; await asyncio.sleep(0, 'awaited')").text == "'awaited'"
    who = box.run_code("import getpass, os; getpass.getuser(), os.getuid() > 0, os.getcwd(), __name__")
    assert who.text == "('user', True, '/home/user', '__main__')"
    assert box.exec("torpor code 'x + 2'").stdout == "43\n"
    assert "may not" in box.exec("torpor code 1", user="nobody").stderr


def test_errors_keep_the_state(box):
    ran = box.run_code("kept = 1\nprint('before')\ndef f(): 1 / 0\nf()")
    assert (ran.stdout, ran.error.name, ran.error.value) == (
        "before\n",
        "ZeroDivisionError",
        "division by zero",
    )
    assert "def f(): 1 / 0" in ran.error.traceback and "torpor" not in ran.error.traceback
    names = {"1 +": "SyntaxError", "raise SystemExit(3)": "SystemExit", "input()": "EOFError"}
    names["raise ValueError('\\ud800')"] = "ValueError"
    assert {code: box.run_code(code).error.name for code in names} == names
    assert box.run_code("kept").text == "1"


def test_output_of_every_kind_is_caught_and_streams(box):
    seen = []

    def on_stdout(text):
        seen.append(text)
        box.exec("touch go")

    rest = "import sys; os.system('echo child'); os.write(1, b'\\xff'); print('é', end='', file=sys.stderr)"
    ran = box.run_code(f"print('first')\n{GATE}{rest}", on_stdout=on_stdout)
    assert (seen[0], ran.stdout, ran.stderr) == ("first\n", "first\nchild\n\ufffd", "é")


def test_large_output_and_results_are_cut_and_say_so(box):
    ran = box.run_code("for i in range(50000): print(i)")
    assert ran.stdout.split() == list(map(str, range(50000))) and not ran.truncated
    ran = box.run_code("'x' * 9_000_000")
    assert ran.truncated and ran.text.startswith("'xxx")


@pytest.mark.parametrize("code", ["while True: pass", "time.sleep(999)", "os.system('sleep 999')"])
def test_a_timeout_interrupts_the_cell_and_keeps_the_state(box, code):
    ran = box.run_code(f"import os, time; mark = {code!r}; print('so far')\n{code}", timeout=1)
    assert (ran.timed_out, ran.error.name, ran.stdout) == (True, "TimeoutError", "so far\n")
    assert box.run_code("mark").text == repr(code)


def test_a_death_is_reported_and_the_next_cell_runs(box):
    deaf = "import signal, time; signal.signal(2, signal.SIG_IGN); time.sleep(999)"
    assert "variables are lost" in box.run_code(deaf, "doomed", timeout=1).error.value
    ran = box.run_code("import os; print('last words'); os._exit(3)", "doomed")
    assert (ran.error.name, ran.stdout) == ("InterpreterDied", "last words\n") and "code 3" in ran.error.value
    pid = box.run_code("import os; os.getpid()", "doomed").text
    box.exec(f"kill -9 {pid}; while kill -0 {pid}; do sleep .05; done")
    ran = box.run_code("1", "doomed")
    assert ran.text == "1" and "variables are lost" in ran.stderr


def test_cells_can_use_processes_and_new_modules(box):
    code = "import multiprocessing as m\ndef twice(n): return 2 * n\n"
    code += "with m.Pool(2) as p: r = p.map(twice, [1, 2])\nr"
    assert box.run_code(code).text == "[2, 4]"
    assert box.run_code("import os\nif os.fork(): os.wait()\n'once'").text == "'once'"
    box.exec("mkdir own; cd own; echo 'a = 5' > guest.py; echo 'raise Exception' > json.py", check=True)
    assert box.run_code("import guest; guest.a", box.create_context(cwd="own")).text == "5"


def test_contexts(box):
    context = box.create_context(cwd="/tmp")
    assert box.run_code("import os; only = 1; os.getcwd()", context).text == "'/tmp'"
    assert box.run_code("only").error.name == "NameError"
    assert {"default", context.id} <= {each.id for each in box.contexts()}
    with Threads(1) as pool:
        stuck = pool.submit(box.run_code, f"open('began', 'w').close()\n{GATE}", context)
        until(lambda: box.exec("ls /tmp/began").exit_code == 0)
        assert box.run_code("2").text == "2"
        context.interrupt()
        assert stuck.result(60).error.name == "KeyboardInterrupt"
    context.restart()
    assert box.run_code("only", context).error.name == "NameError"
    context.delete()
    with refused("context_not_found"):
        box.run_code("1", context)


def test_variables_of_the_environment_and_keys(box):
    code = "import os; os.environ.get('A'), os.environ['FROM_SANDBOX']"
    assert [box.run_code(code, env=env).text for env in ({"A": "1"}, None)] == [
        "('1', 'yes')",
        "(None, 'yes')",
    ]
    box.run_code("n = 0")
    assert [box.run_code("n += 1; n", idempotency_key="k").text for _ in range(2)] == ["1", "1"]
    with refused("idempotency_key_reused"):
        box.run_code("n", idempotency_key="k")


def test_bad_input(box):
    for code, call in {
        "input_too_large": lambda: box.run_code("#" * (2 << 20)),
        "unsupported_language": lambda: box.run_code("1", language="cobol"),
        "invalid_argument": lambda: box.run_code(5),
        "invalid_duration": lambda: box.run_code("1", timeout=-1),
        "cwd_not_found": lambda: box.create_context(cwd="/no/where"),
    }.items():
        with refused(code):
            call()


async def test_the_asynchronous_form(box):
    seen = []

    async def note(text):
        seen.append(text)

    ran = await (await AsyncSandbox.get(box.id)).run_code("print('a'); 1", on_stdout=note)
    assert (ran.text, seen) == ("1", ["a\n"])


def test_a_fork_copies_the_generator_and_a_new_sandbox_reseeds_it(sandbox):
    sandbox.run_code("import random; random.seed(1); x = 1")
    sandbox.pause(tier="disk")
    sandbox.resume()
    point, (fork,) = sandbox.checkpoint(), sandbox.fork()
    fresh = Sandbox.create(checkpoint=point.id)
    draws = [each.run_code("x += 1; x, random.random()").text for each in (sandbox, fork, fresh)]
    assert draws[0] == draws[1] != draws[2] and all(draw.startswith("(2, ") for draw in draws)


def test_a_cell_goes_on_across_a_sleep_and_a_restart(home, sandbox):
    seen = []
    with Threads(1) as pool:
        call = pool.submit(sandbox.run_code, f"print('a')\n{GATE}print('b'); 3", on_stdout=seen.append)
        until(lambda: seen)
        sandbox.sleep(tier="disk")
        home.kill_daemon()
        until(lambda: home.pid)
        time.sleep(1)
        assert sandbox.info().state == "sleeping"
        sandbox.exec("touch go")
        assert (call.result(60).stdout, call.result().text) == ("a\nb\n", "3")


def test_an_image_without_python_uses_the_agents(sandbox):
    sandbox.exec("sudo rm /usr/bin/python3", check=True)
    assert sandbox.run_code("import sys; sys.executable").text == "'/.torpor/python/bin/python3'"
