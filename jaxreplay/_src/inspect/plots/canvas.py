"""Matplotlib, which is optional, and what all plots ask of it."""

from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from jaxreplay._src.base.optional import require

plt = require("matplotlib.pyplot", extra="plots")

if TYPE_CHECKING:
    from matplotlib.axes import Axes as Axes
else:
    Axes = plt.Axes

AxesArray = NDArray[Any]
"""Several axes, as `pyplot.subplots` returns them."""


def new_axes(width: float, height: float, count: int = 1) -> AxesArray:
    """`count` axes side by side in a new figure, whose size is in inches."""
    figure = plt.figure(figsize=(width, height), layout="constrained")
    return figure.subplots(1, count, squeeze=False)[0]


def legend_beside(ax: Axes) -> None:
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
