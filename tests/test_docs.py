"""The examples in the README and under docs/ run, and print what the pages say that they print."""

import inspect
import re
from pathlib import Path

import pytest

import procfeatures

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.slow
@pytest.mark.newest
@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_examples(page, tmp_path, monkeypatch, capsys, examples):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for code in examples(page):
        exec(compile(code, page.name, "exec"), names)
    printed = capsys.readouterr().out
    assert [output for output in examples(page, "text") if output not in printed] == [], printed


def anchors(page):
    """The anchors that GitHub makes of a page's headings."""
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "MIGRATION.md", ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    links = [(page.parent / path if path else page, anchor) for path, anchor in links]
    assert [path for path, _ in links if not path.exists()] == []
    assert [(path.name, anchor) for path, anchor in links if anchor and anchor not in anchors(path)] == []


@pytest.mark.parametrize("name", ["map_with_processor", "with_format", "Collator", "loader", "check", "pack", "show"])
def test_the_reference_names_every_option(name):
    reference = (ROOT / "docs/api.md").read_text()
    options = inspect.signature(getattr(procfeatures, name)).parameters
    assert [option for option in options if f"`{option}`" not in reference] == []
