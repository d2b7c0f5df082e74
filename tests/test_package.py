"""The package as it is imported and installed."""

import ast
import graphlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import run_python, script
from test_docs import examples

import procfeatures

ROOT = Path(__file__).parent.parent
MODULES = {path.stem: ast.parse(path.read_text()) for path in (ROOT / "procfeatures").rglob("*.py")}


def imports(tree):
    return [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]


def test_the_public_names():
    names = ["Collator", "ProcFeaturesError", "infer_features", "loader", "map_with_processor", "with_format"]
    assert procfeatures.__all__ == names


def test_imports_point_one_way():
    graph = {
        name: {node.module or alias.name for node in imports(tree) if node.level for alias in node.names}
        for name, tree in MODULES.items()
    }
    assert list(graphlib.TopologicalSorter(graph).static_order())[-1] == "__init__"


def test_only_the_host_module_reaches_into_datasets_and_transformers():
    private = re.compile(r"\._(data|indices|info|fingerprint|format_\w+|ex_iterable|formatting|tokenizer)\b")
    for path in (ROOT / "procfeatures").rglob("*.py"):
        inner = [
            n.module for n in imports(MODULES[path.stem]) if re.match(r"(datasets|transformers)\.", n.module or "")
        ]
        assert path.stem == "host" or (inner, private.findall(path.read_text())) == ([], []), path.name


@pytest.mark.newest
def test_importing_changes_nothing(tmp_path):
    code = """
        import sys, datasets, torch
        from datasets import formatting
        def state():
            classes = datasets.Dataset, datasets.IterableDataset, datasets.DatasetDict, datasets.Features
            return [dict(vars(cls)) for cls in classes], dict(formatting._FORMAT_TYPES), torch.get_num_threads()
        before = state()
        import procfeatures
        assert state() == before
        print([name for name in ("transformers", "torchvision", "torchcodec", "ray") if name in sys.modules])
    """
    assert run_python(script(tmp_path, code)).stdout == "[]\n"


@pytest.mark.newest
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_installed_elsewhere_it_runs_the_first_example(way, tmp_path):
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
