"""The manual against the product."""

import re
import subprocess
import sys

import pytest
from support.generated import FILES, ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("name", FILES)
def test_generated_pages_are_up_to_date(name):
    # In a fresh interpreter, which has none of the settings and runtimes that other tests define.
    program = f"from support.generated import FILES; print(FILES[{name!r}](), end='')"
    made = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT / "tests", text=True)
    assert made == (ROOT / "docs" / name).read_text(), "run scripts/generate"


def test_links_lead_somewhere():
    links = [
        (page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    ]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("page", ["README.md", "docs/lifecycle.md"])
def test_the_first_example_runs(home, page):
    example = re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)[1]
    assert subprocess.run([sys.executable, "-c", example], timeout=200).returncode == 0
