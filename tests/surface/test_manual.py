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


def test_links_to_headings_find_them():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}

    links = [
        (page, *link) for page in PAGES for link in re.findall(r"\]\(([\w./-]*)#(.*?)\)", page.read_text())
    ]
    assert links
    assert [(p.name, to) for p, file, to in links if to not in anchors(p.parent / (file or p.name))] == []


def test_the_readme_leads_to_every_page():
    text = (ROOT / "README.md").read_text() + (ROOT / "CONTRIBUTING.md").read_text()
    assert [page.name for page in PAGES[2:] if f"](docs/{page.name}" not in text] == []
