"""The headline ratios as one chart."""

from collections.abc import Sequence
from pathlib import Path
from statistics import median

import matplotlib
from matplotlib.figure import Figure

FASTER = "#2a6fb0"
SLOWER = "#c8702a"
INK = "#333333"


def draw(headlines: Sequence[tuple[str, str, list[float]]], path: Path) -> None:
    if not headlines:
        raise SystemExit("These suites have no headline figures to draw.")
    works = list(dict.fromkeys(work for work, _, _ in headlines))
    # Each kind of work has a line for its heading, and one for each rival.
    lines = [line for work in works for line in [(work, []), *((r, s) for w, r, s in headlines if w == work)]]
    every = [1.0, *(speedup for _, speedups in lines for speedup in speedups)]
    figure = Figure(figsize=(8, 0.9 + 0.27 * len(lines)), layout="constrained")
    axes = figure.subplots()
    for y, (_, speedups) in enumerate(lines):
        if speedups:
            middle = median(speedups)
            low = min(speedups)
            high = max(speedups)
            axes.barh(y, middle - 1, left=1, height=0.7, color=FASTER if middle >= 1 else SLOWER)
            axes.plot([low, high], [y, y], color=INK, linewidth=1)
            label = f"{middle:.0f}" if middle >= 10 else f"{middle:#.2g}"
            axes.annotate(f"{label}\u00d7", (max(high, 1), y), (5, 0), textcoords="offset points", va="center")
    axes.axvline(1, color=INK, linewidth=0.8)
    axes.set_xscale("log")
    ticks = [0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500]
    axes.set_xticks(ticks, [f"{tick:g}\u00d7" for tick in ticks])
    axes.set(xlim=(min(every) / 1.3, max(every) * 2), ylim=(len(lines) - 0.3, -0.6))
    axes.set_xlabel("Speed of procfeatures relative to each plain recipe or rival")
    axes.set_yticks(range(len(lines)), [name for name, _ in lines])
    for text, (_, speedups) in zip(axes.get_yticklabels(), lines, strict=True):
        text.set_fontweight("normal" if speedups else "bold")
    axes.minorticks_off()
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.grid(axis="x", color="#e6e6e6")
    axes.set_axisbelow(True)
    with matplotlib.rc_context({"svg.hashsalt": "procfeatures"}):  # the same figures give the same file
        figure.savefig(path, metadata={"Date": None})
