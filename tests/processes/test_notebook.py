"""`run_code` in the built-in `code-interpreter` image, which has IPython and Node."""

import base64

import pytest

from torpor import Image, Sandbox

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def notebook(shared_home):
    with Sandbox.create(image="code-interpreter") as sandbox:
        yield sandbox


def test_new_sandboxes_begin_loaded_and_draw_their_own_numbers(notebook, home):
    assert Image.get("code-interpreter").digest
    look = """import sys; loaded = {'numpy', 'pandas'} <= set(sys.modules), {'numpy', 'pandas'} & set(dir())
import numpy, os, random
[str(loaded), os.environ['WHO'], os.getpid(), random.random(), numpy.random.rand()]"""
    ran = [Sandbox.create(image="code-interpreter", env={"WHO": who}).run_code(look) for who in "ab"]
    first, second = (each.results[0].json for each in ran)
    assert [each.execution_count for each in ran] == [1, 1]
    assert first[:2] == ["(True, set())", "a"] and second[:3] == [first[0], "b", first[2]]
    assert first[3] != second[3] and first[4] != second[4]


def test_cells_and_errors(notebook):
    ran = notebook.run_code("x = 41; x + 1")
    assert (ran.text, ran.stdout, ran.stderr) == ("42", "", "")
    ran = notebook.run_code("print('a')\n1 / 0")
    assert (ran.stdout, ran.error.name) == ("a\n", "ZeroDivisionError") and "1 / 0" in ran.error.traceback
    names = {"1 +": "SyntaxError", "raise SystemExit": "SystemExit", "%nothing": "UsageError"}
    assert {code: notebook.run_code(code).error.name for code in names} == names
    for code in ("while True: pass", "!sleep 999"):
        assert notebook.run_code(code, timeout=1).error.name == "TimeoutError"
    assert notebook.run_code("x").text == "41"
    assert notebook.run_code("x", "other").error.name == "NameError"


def test_rich_results(notebook):
    table = notebook.run_code("import pandas; pandas.DataFrame({'a': [7]})").results[0]
    assert "<td>7</td>" in table.html and table.is_main_result
    for ending in ("plt.show()", "None", "%matplotlib inline"):
        (figure,) = notebook.run_code(f"import matplotlib.pyplot as plt\nplt.plot([1, 2])\n{ending}").results
        assert base64.b64decode(figure.png).startswith(b"\x89PNG") and not figure.is_main_result
    ran = notebook.run_code(
        "from IPython.display import HTML, JSON\ndisplay(HTML('<b>'), JSON({'a': 1})); [2]"
    )
    assert [(each.html, each.json) for each in ran.results] == [("<b>", None), (None, {"a": 1}), (None, [2])]


def test_shell_escapes(notebook):
    assert notebook.run_code("word = 'hi'\n!echo {word}").stdout == "hi\n"
    assert notebook.run_code("!pip --version").stdout.startswith("pip ")
    for magic, package in (("!pip", "tomli"), ("%pip", "iniconfig")):
        assert notebook.run_code(f"import {package}").error.name == "ModuleNotFoundError"
        ran = notebook.run_code(f"{magic} install {package}\nimport {package}")
        assert ran.error is None, ran


def test_javascript(notebook):
    def run(code, **options):
        return notebook.run_code(code, language="javascript", **options)

    ran = run("const x = 41; console.log('é'); console.error(process.env.A); x + 1", env={"A": "a"})
    assert (ran.text, ran.stdout, ran.stderr, ran.error) == ("42", "é\n", "a\n", None)
    notebook.files.write("node_modules/own/index.js", "exports.n = 7")
    imports = "import path, {\n join as j } from 'path'; import * as own from \"own\"\n"
    for code, text in {
        "const x = 2; x": "2",
        "let nothing; process.env.A": None,
        "await new Promise((done) => setTimeout(done, 1, x))": "2",
        "Promise.resolve(10n)": "10n",
        "require('own').n + (await import('own')).n": "14",
        imports + "j('a', path.sep, `import('b')`) + own.n": "\"a/import('b')7\"",
    }.items():
        assert ((ran := run(code)).text, ran.error) == (text, None), code
    assert run("({ a: [1, null] })").results[0].json == {"a": [1, None]}
    assert run("console.log('x'.repeat(300000))").stdout == "x" * 300_000 + "\n"
    assert (ran := run("'x'.repeat(9e6)")).truncated and ran.text.startswith("'xxx")

    error = run("function f() { throw new TypeError('no') }\nf()").error
    assert str(error) == "TypeError: no" and "at f " in error.traceback and "torpor" not in error.traceback
    assert [run(code).error.name for code in ("1 +", "throw 5")] == ["SyntaxError", "Error"]
    assert "Uncaught Error: stray" in run("void Promise.reject(new Error('stray'))").stderr
    for code in ("while (true);", "await new Promise(() => {})"):
        assert run(code, timeout=0.5).error.name == "TimeoutError"
    assert run("x").text == "2"


def test_every_language_survives_a_pause_and_a_fork_and_only_a_new_sandbox_is_reseeded(notebook, home):
    cells = {
        "python": ("import numpy; numpy.random.seed(1); n = 0", "print(n + 1, numpy.random.rand())"),
        "javascript": ("let n = 0", "console.log(++n, Math.random())"),
        "bash": ("n=0", "echo $((++n)) $RANDOM$RANDOM"),
    }
    for language, (first, _) in cells.items():
        notebook.run_code(first, language=language)
    notebook.pause("disk")
    notebook.resume()
    copies = [*notebook.fork(), Sandbox.create(checkpoint=notebook.checkpoint().id)]
    for language, (_, then) in cells.items():
        own, fork, fresh = (each.run_code(then, language=language).stdout for each in (notebook, *copies))
        assert own == fork != fresh and own[:2] == fresh[:2] == "1 "
