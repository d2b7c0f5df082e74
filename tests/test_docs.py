"""The examples in the README and under docs/ run, and print what the pages say that they print."""

import inspect
import re
from pathlib import Path

import pytest

import procfeatures

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

pytestmark = pytest.mark.newest


def examples(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for code in examples(page):
        exec(compile(code, page.name, "exec"), names)
    printed = capsys.readouterr().out
    assert [output for output in examples(page, "text") if output not in printed] == [], printed


@pytest.mark.parametrize("page", [*PAGES, ROOT / "MIGRATION.md"], ids=lambda page: page.name)
def test_links(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("name", ["map_with_processor", "with_format", "Collator", "loader"])
def test_the_reference_names_every_option(name):
    reference = (ROOT / "docs/api.md").read_text()
    options = inspect.signature(getattr(procfeatures, name)).parameters
    assert [option for option in options if f"`{option}`" not in reference] == []
