"""Draws the README's chart from the JSON of `algorithms.py`: one file, or one per JAX version."""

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
STYLES = [("#1f6fb4", "o"), ("#d9730d", "s")]
TICKS = [0.125, 0.25, 0.5, 1, 2, 4, 8, 16, 32, 64, 128]


def peer_name(contender: str) -> str:
    library = contender.split()[0]
    return "a NumPy sampler" if library == "NumPy" else library


def draw_workload(axes: Axes, y: float, found: list[tuple[str, np.ndarray] | None]) -> None:
    for i, fastest in enumerate(found):
        if fastest is None:
            continue
        (color, marker), height = STYLES[i], y + 0.42 * (i - (len(found) - 1) / 2)
        low, middle, high = np.percentile(fastest[1], [25, 50, 75])
        axes.plot([1, middle], [height] * 2, color=color, alpha=0.18, lw=7, solid_capstyle="butt")
        axes.plot([low, high], [height] * 2, color=color, lw=1.6)
        axes.plot(middle, height, marker, color=color, markersize=4.5)
        label = f"{middle:.1f}\N{MULTIPLICATION SIGN} {peer_name(fastest[0])}"
        axes.annotate(
            label, (max(high, 1), height), (7, 0), textcoords="offset points", va="center", size=8.5
        )


def draw(runs: list[dict[str, Any]]) -> Figure:
    groups = {name: work["group"] for run in runs for name, work in run["workloads"].items()}
    figure = Figure(
        figsize=(8, 2.2 + 0.2 * (len(runs) + 1) * len(groups) * 0.8), layout="constrained"
    )
    axes, y, rows, ratios = figure.subplots(), 0.0, {}, [1.0]
    for group, title in GROUPS.items():
        if group not in groups.values():
            continue
        box = {"facecolor": "white", "edgecolor": "none", "pad": 2}
        axes.text(
            -0.14,
            y,
            title,
            transform=axes.get_yaxis_transform(),
            weight="bold",
            va="center",
            bbox=box,
        )
        for name in (name for name in groups if groups[name] == group):
            y += 1 if rows and max(rows.values()) == y else 0.8
            cells = [run["workloads"].get(name, {}).get("contenders", {}) for run in runs]
            found = [fastest_peer(cell) for cell in cells]
            draw_workload(axes, y, found)
            ratios += [q for peer in found if peer for q in np.percentile(peer[1], [25, 75])]
            rows[name] = y
        y += 1.1

    for run, (color, marker) in zip(runs, STYLES, strict=False):
        axes.plot([], [], marker=marker, color=color, markersize=4.5, label=run["machine"])
    figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=9)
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
    parser.add_argument("files", nargs="+", type=pathlib.Path)
    parser.add_argument("--output", type=pathlib.Path, default="speed.png")
    args = parser.parse_args()
    if len(args.files) > len(STYLES):
        parser.error(f"give at most {len(STYLES)} files")
    draw([json.loads(path.read_text()) for path in args.files]).savefig(args.output, dpi=130)


if __name__ == "__main__":
    main()
