"""Import time, in a new interpreter each time."""

import subprocess
import sys

from harness import Bench

HOSTS = "import datasets, torch, transformers"
PACKAGE = "from procfeatures import *"  # Its modules are imported when a name is first used.
# What runs first, and what is timed.
STATEMENTS = {
    f"`{HOSTS}`": ("pass", HOSTS),
    f"`{PACKAGE}`": ("pass", PACKAGE),
    f"`{PACKAGE}` after those": (HOSTS, PACKAGE),
}


def times(bench: Bench) -> None:
    _seconds(HOSTS, PACKAGE)  # compiles the modules and warms the page cache
    bench.report("Import time", bench.interleave(STATEMENTS, lambda name: _seconds(*STATEMENTS[name]), rounds=3))


def _seconds(first: str, statement: str) -> float:
    code = f"import time; {first}; began = time.perf_counter(); {statement}; print(time.perf_counter() - began)"
    return float(subprocess.check_output([sys.executable, "-c", code]))
