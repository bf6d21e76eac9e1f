"""How the held episodes went."""

from collections.abc import Sequence

import numpy as np

from jaxreplay._src.base.lending import takes_buffer
from jaxreplay._src.episodes.state import State
from jaxreplay._src.inspect.browsing import episode_table
from jaxreplay._src.inspect.plots.canvas import Axes, AxesArray, legend_beside, new_axes

_ENDINGS = {"terminated": "tab:red", "truncated": "tab:blue", "open": "tab:gray"}


@takes_buffer
def episodes(
    state: State, axes: Sequence[Axes] | AxesArray | None = None
) -> Sequence[Axes] | AxesArray:
    """Draws the return and length of each episode that has lost no steps, coloured by its ending.

    Args:
        state: A state or a `Buffer` that holds steps.
        axes: Two axes, for the returns and the lengths; by default those of a new figure.

    Returns:
        The two axes.

    Examples:
        >>> import jaxreplay as jrp
        >>> from jaxreplay import plots
        >>> step = jrp.Step(0.0, 1, 1.0, 0.5, False, False)
        >>> returns, lengths = plots.episodes(jrp.add(jrp.init(step, capacity=10), step))
        >>> returns.get_ylabel(), lengths.get_ylabel()
        ('return', 'length')
    """
    table = episode_table(state)
    axes = new_axes(9, 2.8, 2) if axes is None else axes
    returns = np.sum([column for name, column in table.items() if name.startswith("return")], 0)
    for ax, name, values in zip(
        axes, ("return", "length"), (returns, table["length"]), strict=True
    ):
        for ending, colour in _ENDINGS.items():
            chosen = (table["ending"] == ending) & (table["evicted"] == 0)
            ax.plot(table["start"][chosen], values[chosen], ".", color=colour, label=ending)
        ax.set(xlabel="position of the first step", ylabel=name)
    legend_beside(ax)
    return axes
