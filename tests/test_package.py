"""The package as it is imported and installed."""

import ast
import doctest
import graphlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import procfeatures

ROOT = Path(__file__).parent.parent
SOURCES = sorted((ROOT / "procfeatures").rglob("*.py"))


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def nodes(path, kind):
    return [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, kind)]


def imported_by(path):
    """Each module that a file imports from, and each name that it imports, which may be a module too."""
    found = nodes(path, ast.ImportFrom)
    return {node.module for node in found} | {f"{node.module}.{name.name}" for node in found for name in node.names}


def test_the_public_names():
    names = [
        "Collator",
        "Preprocessor",
        "ProcFeaturesError",
        "check",
        "infer_features",
        "loader",
        "map_with_processor",
        "pack",
        "show",
        "with_format",
    ]
    assert procfeatures.__all__ == names


def test_imports_point_one_way():
    modules = set(map(module_name, SOURCES))
    graph = {module_name(path): imported_by(path) & modules for path in SOURCES}
    assert list(graphlib.TopologicalSorter(graph).static_order())[-1] == "procfeatures"


def test_only_compat_reaches_into_datasets_and_transformers():
    private = re.compile(r"\._(data|indices|info|fingerprint|format_\w+|ex_iterable|formatting|tokenizer)\b")
    for path in SOURCES:
        inner = [n.module for n in nodes(path, ast.ImportFrom) if re.match(r"(datasets|transformers)\.", n.module)]
        assert path.parent.name == "compat" or (inner, private.findall(path.read_text())) == ([], []), path.name


@pytest.mark.parametrize("path", [path for path in SOURCES if path.parent.name != "compat"], ids=module_name)
def test_no_module_uses_the_underscored_names_of_another(path):
    own = {node.name for node in nodes(path, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef))}
    own |= {"_replace", "_asdict", "_fields", "_exit", "_getframe"}  # public names of the standard library
    own |= {node.id for node in nodes(path, ast.Name) if isinstance(node.ctx, ast.Store)}
    own |= {node.attr for node in nodes(path, ast.Attribute) if isinstance(node.ctx, ast.Store)}
    used = {node.attr for node in nodes(path, ast.Attribute)} | {name.rpartition(".")[2] for name in imported_by(path)}
    assert [name for name in used - own if re.match("_[^_]", name)] == []


def test_any_is_rare():
    uses = sum(node.id == "Any" for path in SOURCES for node in nodes(path, ast.Name))
    assert uses <= 30 / 1000 * sum(len(path.read_text().splitlines()) for path in SOURCES)


def test_tests_do_not_import_each_other():
    assert [name for path in (ROOT / "tests").rglob("*.py") for name in imported_by(path) if "test_" in name] == []
    tests = list((ROOT / "tests").rglob("test_*.py"))
    assert [path.name for path in tests if any(name.startswith("support") for name in imported_by(path))] == []


@pytest.mark.slow
def test_importing_changes_nothing(tmp_path, run_python, script):
    code = """
        import sys, datasets, torch
        from datasets import formatting
        def state():
            classes = datasets.Dataset, datasets.IterableDataset, datasets.DatasetDict, datasets.Features
            return [dict(vars(cls)) for cls in classes], dict(formatting._FORMAT_TYPES), torch.get_num_threads()
        before = state()
        from procfeatures import *
        assert state() == before
        print([name for name in ("transformers", "torchvision", "torchcodec", "ray") if name in sys.modules])
    """
    assert run_python(script(tmp_path, code)).stdout == "[]\n"


@pytest.mark.slow
@pytest.mark.newest
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_installed_elsewhere_it_runs_the_first_example(way, tmp_path, examples, run_python, script):
    def run(*command):
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)

    shutil.copytree(ROOT / "procfeatures", tmp_path / "project/procfeatures", ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path / "project")
    if way == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", "dist", "project")
        (source,) = (tmp_path / "dist").glob("*.whl")
    else:
        git = ("git", "-C", "project", "-c", "user.name=test", "-c", "user.email=test@example.com")
        for step in (["init"], ["add", "."], ["commit", "-m", "Test"]):
            run(*git, *step)
        source = f"git+{(tmp_path / 'project').as_uri()}"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", "site", source)
    code = f"{examples(ROOT / 'README.md')[0]}\nimport procfeatures\nprint(procfeatures.__file__)"
    output = run_python(script(tmp_path, code), PYTHONPATH=str(tmp_path / "site")).stdout
    assert output.splitlines()[-1] == str(tmp_path / "site/procfeatures/__init__.py")
    assert (tmp_path / "site/procfeatures/py.typed").exists()


@pytest.mark.parametrize("path", [*SOURCES, *sorted((ROOT / "benchmarks").glob("*.py"))], ids=module_name)
def test_statements_are_plain(path):
    """One assignment a line, and no conditional expression inside another."""
    doubles = [n for n in nodes(path, ast.Assign) if {type(n.targets[0]), type(n.value)} == {ast.Tuple}]
    nested = [n for n in nodes(path, ast.IfExp) if sum(isinstance(each, ast.IfExp) for each in ast.walk(n)) > 1]
    assert [node.lineno for node in doubles + nested] == []


@pytest.mark.slow
@pytest.mark.newest
@pytest.mark.parametrize("name", [name for name in procfeatures.__all__ if name != "ProcFeaturesError"])
def test_the_example_in_each_docstring_runs(name):
    example = doctest.DocTestParser().get_doctest(getattr(procfeatures, name).__doc__, {}, name, None, None)
    outcome = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert outcome.attempted
    assert not outcome.failed


@pytest.mark.parametrize("variable", ["HF_DATASETS_CACHE", "HF_HOME", "XDG_CACHE_HOME", None])
def test_the_command_line_finds_the_cache_without_the_large_libraries(variable, tmp_path, run_python, script):
    code = f"""
        import os, runpy, sys
        from importlib.util import find_spec
        for name in ("HF_DATASETS_CACHE", "HF_HOME", "XDG_CACHE_HOME"):
            os.environ.pop(name, None)
        os.environ[{variable or "HOME"!r}] = {str(tmp_path)!r}
        from procfeatures.cli import main
        main(["cache", "ls"])
        assert not {{"torch", "datasets", "numpy", "pyarrow"}} & set(sys.modules)
        config = os.path.join(os.path.dirname(find_spec("datasets").origin), "config.py")
        print(runpy.run_path(config)["HF_DATASETS_CACHE"])
    """
    listing, folder = run_python(script(tmp_path, code)).stdout.splitlines()
    assert f"in {folder}/procfeatures," in listing
