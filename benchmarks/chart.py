"""Draws the README's chart from the JSON of `algorithms.py`."""

import argparse
import json
import pathlib
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from report import fastest_peer

GROUPS = {
    "scan": "Vectors, inside a compiled scan",
    "python": "Vectors, from a Python loop",
    "pixels": "Pixels, from a Python loop",
}
BLUE = "#1f6fb4"
TICKS = [0.125, 0.25, 0.5, 1, 2, 4, 8, 16, 32, 64, 128]


def peer_name(contender: str) -> str:
    library = contender.split()[0]
    return "a NumPy sampler" if library == "NumPy" else library


def draw_workload(axes: Axes, y: float, peer: str, quartiles: np.ndarray) -> None:
    low, middle, high = quartiles
    axes.plot([1, middle], [y, y], color=BLUE, alpha=0.18, lw=11, solid_capstyle="butt")
    axes.plot([low, high], [y, y], color=BLUE, lw=1.6)
    axes.plot(middle, y, "o", color=BLUE, markersize=4.5)
    label = f"{middle:.1f}\N{MULTIPLICATION SIGN} {peer_name(peer)}"
    axes.annotate(label, (max(high, 1), y), (7, 0), textcoords="offset points", va="center")


def draw(run: dict[str, Any]) -> Figure:
    workloads = run["workloads"]
    figure = Figure(figsize=(8, 2 + 0.3 * len(workloads)), layout="constrained")
    axes, y, rows, ratios = figure.subplots(), 0.0, {}, [1.0]
    for group, title in GROUPS.items():
        names = [name for name in workloads if workloads[name]["group"] == group]
        if not names:
            continue
        box = {"facecolor": "white", "edgecolor": "none", "pad": 2}
        place = axes.get_yaxis_transform()
        axes.text(-0.14, y, title, transform=place, weight="bold", va="center", bbox=box)
        for name in names:
            rows[name] = y = y + 1
            if fastest := fastest_peer(workloads[name]["contenders"]):
                quartiles = np.percentile(fastest[1], [25, 50, 75])
                draw_workload(axes, y, fastest[0], quartiles)
                ratios += list(quartiles)
        y += 1.4

    figure.supxlabel(run["machine"], fontsize=9, color="0.4")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.set_xticks(TICKS, [f"{tick:g}\N{MULTIPLICATION SIGN}" for tick in TICKS])
    axes.set_yticks(list(rows.values()), list(rows))
    # The labels need about a quarter of the width.
    left, right = min(ratios) / 1.15, max(ratios)
    axes.set(xlim=(left, right * max(right / left, 2) ** 0.36), ylim=(y - 0.5, -0.5))
    axes.minorticks_off()
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x", color="0.92")
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.set_xlabel("Times as fast at adding steps and drawing batches (median and quartiles)")
    figure.suptitle("jaxreplay beside the fastest peer, at each algorithm's published batch sizes")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=pathlib.Path)
    parser.add_argument("--output", type=pathlib.Path, default="speed.png")
    args = parser.parse_args()
    draw(json.loads(args.file.read_text())).savefig(args.output, dpi=130)


if __name__ == "__main__":
    main()
