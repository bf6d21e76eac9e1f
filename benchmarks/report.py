"""The rows of the tables."""

from collections.abc import Iterable
from typing import Any

import numpy as np

HEADER = (
    "| Cell | µs | Fastest peer | µs | Speed-up | Ceiling | Compile, s | Memory, MB |\n"
    + "|---" * 8
    + "|"
)


def fastest_peer(cell: dict[str, Any], who: str = "jaxreplay") -> tuple[str, np.ndarray] | None:
    """Its name, and the speed-up of `who` over it in each round."""
    peers = [name for name in cell if name not in ("jaxreplay", "floor")]
    if not peers:
        return None
    peer = min(peers, key=lambda name: np.median(cell[name]["microseconds"]))
    return peer, np.divide(cell[peer]["microseconds"], cell[who]["microseconds"])


def speed_up(ratios: np.ndarray) -> str:
    low, middle, high = np.percentile(ratios, [25, 50, 75])
    return f"**{middle:.2f}** ({low:.2f} to {high:.2f})"


def ceiling(cell: dict[str, Any]) -> str:
    """The speed-up of the floor."""
    fastest = "floor" in cell and fastest_peer(cell, "floor")
    return f"{np.median(fastest[1]):.2f}" if fastest else "-"


def geometric_mean(cells: Iterable[dict[str, Any]], who: str = "jaxreplay") -> str:
    """Of the median speed-ups in the cells that have a peer."""
    fastest = [fastest_peer(cell, who) for cell in cells if who in cell]
    medians = [np.median(ratios) for _, ratios in filter(None, fastest)]
    return f"{np.exp(np.log(medians).mean()):.2f} over {len(medians)}" if medians else "none"


def comparison(cell: dict[str, Any]) -> list[str]:
    """Our time, the fastest peer, its time, and the speed-up."""
    ours = f"{np.median(cell['jaxreplay']['microseconds']):.1f}"
    if not (fastest := fastest_peer(cell)):
        return [ours, "none", "-", "-"]
    peer, ratios = fastest
    return [ours, peer, f"{np.median(cell[peer]['microseconds']):.1f}", speed_up(ratios)]


def header(*titles: str) -> str:
    return f"{line(*titles)}\n{'|---' * len(titles)}|"


def line(*columns: object) -> str:
    return f"| {' | '.join(map(str, columns))} |"


def row(name: str, cell: dict[str, Any]) -> str:
    def show(who: str, figure: str, digits: int) -> str:
        value = cell.get(who, {}).get(figure)
        return "-" if value is None else f"{np.median(value):.{digits}f}"

    compared = comparison(cell)
    peer = compared[1]
    columns = [
        name.replace("*", r"\*"),
        *compared,
        ceiling(cell),
        " / ".join(show(who, "compile_seconds", 1) for who in ("jaxreplay", peer)),
        " / ".join(show(who, "megabytes", 0) for who in ("jaxreplay", peer)),
    ]
    return line(*columns)
