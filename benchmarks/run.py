"""Run benchmark suites, each in a process of its own, and print Markdown tables. Needs Linux."""

import argparse
import importlib
import os
import platform
import subprocess
import sys
import tempfile
import time
from importlib.metadata import distributions, version
from pathlib import Path

import loopback
from harness import CORES, Bench

SUITES = {
    "short": "short.features",
    "short-jobs": "short_jobs.jobs",
    "whisper-disk": "short_jobs.whisper_disk",
    "serving": "serving.requests",
    "map-images": "mapping.images",
    "floor": "floor.images",
    "map-text": "mapping.text",
    "map-gpt2": "chats.text",
    "map-chats": "chats.conversations",
    "map-audio": "mapping.audio",
    "segments": "segments.segments",
    "small-jobs": "mapping.small_jobs",
    "new-rows": "caching.new_rows",
    "bad-rows": "caching.bad_rows",
    "reads": "reading.rows",
    "epochs": "reading.epochs",
    "float32": "reading.float32",
    "workers": "reading.workers",
    "cold": "reading.cold",
    "augment": "augmenting.epoch",
    "text-epoch": "ragged.text_epoch",
    "ragged": "ragged.rows",
    "packing": "language.packing",
    "sharing": "sharing.epoch",
    "sharing-turns": "sharing.epoch_by_turn",
    "sharing-masks": "sharing.dense_masks",
    "sharing-packing": "sharing.packing",
    "compact": "compacting.images",
    "scale-images": "scaling.images",
    "scale-text": "scaling.text",
    "import": "importing.times",
    "ray": "ray_engine.images",
}
PACKAGES = (
    "datasets",
    "transformers",
    "torch",
    "pyarrow",
    "litdata",
    "tensordict",
    "pylance",
    "ray",
    "trl",
    "spdl",
    "gigatoken",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)} (default: all)")
    parser.add_argument("--quick", action="store_true", help="tiny sizes: a smoke test whose figures mean nothing")
    parser.add_argument("--rounds", type=int, help="repeat every measurement this often")
    parser.add_argument("--chart", type=Path, metavar="PATH", help="draw the headline ratios in this SVG file")
    parser.add_argument("--folder", type=Path, help="where to put up to 15 GB of temporary files; not a RAM disk")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := [name for name in args.suites if name not in SUITES]:
        parser.error(f"no suite is named {unknown[0]}. Choose from {', '.join(SUITES)}.")
    if args.inside:
        module, function = SUITES[args.suites[0]].split(".")
        getattr(importlib.import_module(module), function)(Bench(args.inside, args.quick, args.rounds))
        return

    if os.getloadavg()[0] > CORES / 2:
        print("The machine is busy. Torch's threads then wait for each other, which ruins timings.", file=sys.stderr)
    print(machine())
    print("Figures are medians, with the lowest and highest in brackets. A ratio is that of two medians.")
    print("This is a quick run: its figures mean nothing.\n" if args.quick else "", flush=True)
    with tempfile.TemporaryDirectory(prefix="bench-", dir=args.folder) as folder:
        bench = Bench(Path(folder).absolute(), args.quick, args.rounds)
        failed = [name for name in args.suites or SUITES if not launch(name, bench)]
        if args.chart:
            import chart

            chart.draw(bench.headlines(), args.chart)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


def launch(suite: str, bench: Bench) -> bool:
    """Run one suite, and say whether it ended well. A missed goal is a result, and not a failure."""
    here = Path(__file__).absolute()
    command = [sys.executable, str(here), suite, "--inside", str(bench.folder)]
    command += ["--quick"] * bench.quick + ["--rounds", str(bench.fixed_rounds)] * bool(bench.fixed_rounds)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(here.parent), os.environ.get("PYTHONPATH")])),
        "HF_DATASETS_CACHE": str(bench.folder / "datasets"),
        "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "LITDATA_DISABLE_VERSION_CHECK": "1",
        "DATA_OPTIMIZER_CACHE_FOLDER": str(bench.folder / "litdata-chunks"),
        "DATA_OPTIMIZER_DATA_CACHE_FOLDER": str(bench.folder / "litdata-data"),
    }
    print(f"## {suite}\n", flush=True)
    began = time.perf_counter()
    if suite == "ray":
        subprocess.run([sys.executable, "-c", "import samples; samples.vit()"], env=environment)  # while online
        command, environment = loopback.confine(command, environment, bench.folder / "home")
    succeeded = subprocess.run(command, env=environment).returncode == 0
    print(f"{suite} took {time.perf_counter() - began:.0f} s\n", file=sys.stderr)
    return succeeded


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    packages = ", ".join(f"{name} {version(name)}" for name in PACKAGES if any(distributions(name=name)))
    return f"{CORES} cores of {model}, {memory:.0f} GiB of memory. Python {platform.python_version()}, {packages}."


if __name__ == "__main__":
    main()
