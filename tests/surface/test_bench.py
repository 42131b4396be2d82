"""What `torpor bench` writes. No test here looks at how fast anything was."""

import json
import signal
import subprocess
import xml.etree.ElementTree as xml

import pytest
from support.homes import TORPOR
from support.waiting import until

from torpor.bench.measure import Row
from torpor.bench.results import Result, Results

SVG = "{http://www.w3.org/2000/svg}"


def save(path, suite, *rows):
    path.write_text(Results(rows=[Result.of(suite, row) for row in rows]).model_dump_json())
    return str(path)


def bars(path):
    found = xml.parse(path).iter(f"{SVG}rect")
    return [(bar.get("class"), float(bar.get("width"))) for bar in found if bar.get("class") != "paper"]


def test_a_run_writes_json_and_a_chart(home):
    printed = json.loads(home.cli("bench", "startup", "--quick", "--json", timeout=280).stdout)
    assert json.loads((home.path / "bench.json").read_text()) == printed
    limits = {row["name"]: row["limit"] for row in printed["rows"] if row["limit"]}
    assert (limits["torpor --help"], limits["import torpor"]) == (300, 150)
    assert len(bars(home.path / "bench.svg")) == len(limits)


def test_one_chart_is_drawn_from_several_runs(home, tmp_path):
    (runs := tmp_path / "runs").mkdir()
    save(runs / "1.json", "a", Row("<again> & again", [80], limit=10), Row("no target", [1]))
    save(runs / "2.json", "b", Row("rate", [50], limit=100, at_least=True), Row("absent", [], limit=1))
    save(runs / "3.json", "a", Row("none", [0], limit=0), Row("less than none", [-1], limit=5))
    later = save(tmp_path / "later.json", "a", Row("<again> & again", [1, 2.5, 9], limit=10))
    chart = tmp_path / "all.svg"
    table = home.cli("bench", "--load", str(runs), "--load", later, "--chart", str(chart)).stdout
    assert bars(chart) == [("met", 80), ("met", 2), ("met", 120), ("missed", 40)]
    assert xml.parse(chart).find(f"{SVG}title").text == "Torpor meets 3 of 4 targets"
    assert "MISSED" in table and "NOT MEASURED" in table and "no target" in table


@pytest.mark.parametrize("text", ["", "{}", "[]", '{"rows": [{"name": "x"}]}', "\xff"])
def test_other_files_are_refused(home, tmp_path, text):
    (file := tmp_path / "other.json").write_text(text, encoding="latin-1")
    (line,) = home.cli("bench", "--load", str(file), check=False).stderr.splitlines()
    assert "other.json is not what `torpor bench` writes" in line


def test_a_place_that_cannot_be_written_is_refused_before_the_run(home, tmp_path):
    done = home.cli("bench", "startup", "--chart", str(tmp_path / "absent/chart.svg"), check=False)
    assert done.stderr.startswith("error: cannot write")


def test_a_run_that_is_told_to_end_leaves_nothing(new_home):
    home = new_home(like=None)
    with subprocess.Popen([*TORPOR, "bench", "lifecycle"], stderr=subprocess.DEVNULL) as bench:
        try:
            until(home.keepers, 120)
        finally:
            bench.terminate()
    assert bench.returncode == 128 + signal.SIGTERM
    until(lambda: not home.keepers())  # one that was still starting ends a moment after its daemon
    assert not list(home.path.glob("bench-*"))
