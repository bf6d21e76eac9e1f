"""The table and the chart of a run."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

HEADER = (
    "| Cell | µs | Fastest peer | µs | Speed-up | Floor, µs | Compile, s | Memory, MB |\n"
    + "|---" * 8
    + "|"
)


def fastest_peer(cell: dict[str, Any]) -> tuple[str, np.ndarray] | None:
    """Its name, and our speed-up over it in each round."""
    peers = [name for name in cell if name not in ("jaxreplay", "floor")]
    if not peers:
        return None
    peer = min(peers, key=lambda name: np.median(cell[name]["microseconds"]))
    return peer, np.divide(cell[peer]["microseconds"], cell["jaxreplay"]["microseconds"])


def row(name: str, cell: dict[str, Any]) -> str:
    def show(who: str, figure: str, digits: int) -> str:
        value = cell.get(who, {}).get(figure)
        return "-" if value is None else f"{np.median(value):.{digits}f}"

    peer, speed_up = "none", "-"
    if fastest := fastest_peer(cell):
        peer, (low, middle, high) = fastest[0], np.percentile(fastest[1], [25, 50, 75])
        speed_up = f"**{middle:.2f}** ({low:.2f} to {high:.2f})"
    columns = [
        name.replace("*", r"\*"),
        show("jaxreplay", "microseconds", 1),
        peer,
        show(peer, "microseconds", 1),
        speed_up,
        show("floor", "microseconds", 1),
        " / ".join(show(who, "compile_seconds", 1) for who in ("jaxreplay", peer)),
        " / ".join(show(who, "megabytes", 0) for who in ("jaxreplay", peer)),
    ]
    return f"| {' | '.join(columns)} |"


def draw_chart(results: dict[str, Any], path: str) -> None:
    found = {name: fastest_peer(cell) for name, cell in results["cells"].items()}
    bars = {name: (best[0], np.median(best[1])) for name, best in found.items() if best}
    figure = Figure(figsize=(8, 1.2 + 0.19 * len(bars)), layout="constrained")
    axes = figure.subplots()
    for y, (peer, ratio) in enumerate(bars.values()):
        axes.barh(y, ratio - 1, left=1, color="tab:blue" if ratio >= 1 else "tab:orange")
        axes.text(max(ratio, 1) * 1.04, y, f"{ratio:.1f}x {peer}", va="center", fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(0.1, 200), ylim=(len(bars) - 0.4, -0.6))
    axes.set_xticks([0.1, 0.3, 1, 3, 10, 30], ["0.1x", "0.3x", "1x", "3x", "10x", "30x"])
    axes.set_yticks(range(len(bars)), list(bars), fontsize=8)
    axes.set_title(f"Speed-up over the fastest peer\n{results['machine']}", fontsize=10)
    axes.set_xlabel("*Peers do a plain add and sample", fontsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
