"""The examples in the README and under docs/ run, and print what the pages say that they print."""

import ast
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


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name}) |" not in readme] == []


def package_strings():
    """Every string but the docstrings. The parser has joined adjacent literals, also in f-strings."""
    for path in (ROOT / "procfeatures").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        constants = [node.value for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
        yield from (value for value in constants if isinstance(value, str))


def test_troubleshooting_quotes_our_messages():
    page = (ROOT / "docs/troubleshooting.md").read_text()
    tables = re.findall(r"^\| Message .*\n.*\n((?:\|.*\n)+)", page, re.MULTILINE)
    fragments = [line.split("|")[1].strip(" `") for line in "".join(tables).splitlines()]
    messages = "\n".join(package_strings())
    assert fragments
    assert [fragment for fragment in fragments if fragment not in messages] == []
