"""Import time, in a new interpreter each time."""

import subprocess
import sys

from harness import Bench

HOSTS = "import datasets, torch, transformers"
# What runs first, and what is timed.
STATEMENTS = {
    f"`{HOSTS}`": ("pass", HOSTS),
    "`import procfeatures`": ("pass", "import procfeatures"),
    "`import procfeatures` after those": (HOSTS, "import procfeatures"),
}


def times(bench: Bench) -> None:
    _seconds(HOSTS, "import procfeatures")  # compiles the modules and warms the page cache
    bench.report("Import time", bench.interleave(STATEMENTS, lambda name: _seconds(*STATEMENTS[name]), rounds=3))


def _seconds(first: str, statement: str) -> float:
    code = f"import time; {first}; began = time.perf_counter(); {statement}; print(time.perf_counter() - began)"
    return float(subprocess.check_output([sys.executable, "-c", code]))
