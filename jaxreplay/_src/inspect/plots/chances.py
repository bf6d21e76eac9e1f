"""How a prioritized draw spreads its chances over old and new transitions."""

import jax
import numpy as np

from jaxreplay._src.base.lending import takes_buffer
from jaxreplay._src.base.pytrees import settings, static
from jaxreplay._src.contents.export import streams_of
from jaxreplay._src.draws.starts import Starts
from jaxreplay._src.episodes.reader import Reader
from jaxreplay._src.episodes.state import State
from jaxreplay._src.functions.calls import check_state
from jaxreplay._src.functions.read import get, locate
from jaxreplay._src.inspect.plots.canvas import Axes, legend_beside, new_axes
from jaxreplay._src.views.base import CustomBatch, View

_MAX_TRANSITIONS, _MAX_BINS = 2**20, 40


@takes_buffer
def priorities(state: State, ax: Axes | None = None) -> Axes:
    """Draws the chance of being drawn against age, as a multiple of a uniform draw's.

    Where the mean is above 1, that age is replayed more than its share. A wide band means that
    transitions of one age differ much. Only transitions that the priorities' view can draw count,
    and of more than about a million, an evenly spaced sample.

    Args:
        state: A state or a `Buffer` with priorities.
        ax: The axes to draw on; by default those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> import jaxreplay as jrp
        >>> from jaxreplay import plots
        >>> step = jrp.Step(0.0, 1, 1.0, 0.5, False, False)
        >>> state = jrp.add(jrp.init(step, capacity=10, priority=jrp.Priority()), step)
        >>> plots.priorities(state).get_legend_handles_labels()[1]
        ['mean', 'middle 80%', 'uniform draw']
    """
    check_state(state)
    age, chance = _relative_chances(state)
    span = age.max(initial=0) + 1
    edges = np.linspace(0, span, min(span, _MAX_BINS) + 1).round()
    bins = np.split(chance, np.searchsorted(age, edges[1:-1]))
    mean, low, high = np.transpose(
        [[x.mean(), *np.percentile(x, [10, 90])] if x.size else [np.nan] * 3 for x in bins]
    )

    ax = ax or new_axes(7.5, 2.8)[0]
    ax.stairs(mean, edges, baseline=None, color="tab:blue", linewidth=2, label="mean")
    band = np.nan_to_num([low, high])
    ax.stairs(band[1], edges, baseline=band[0], fill=True, alpha=0.25, label="middle 80%")
    ax.axhline(1, color="0.4", linestyle="--", linewidth=1, label="uniform draw")
    # New transitions can be far likelier than the rest, so the scale is logarithmic above 1.
    ax.set_yscale("symlog", base=2, linthresh=1)
    ax.yaxis.set_major_formatter("{x:g}")
    ax.use_sticky_edges = False
    ax.set(title="Chance of being drawn", xlabel="age, in steps per env", ylabel="times uniform")
    ax.set(xlim=(0, span), ylim=(0, None))
    legend_beside(ax)
    return ax


def _relative_chances(state: State) -> tuple[np.ndarray, np.ndarray]:
    """The ages of eligible transitions, newest first, and their probability over a uniform one."""
    if state.priorities is None:
        raise ValueError("state has no priorities. Make it with priority=jaxreplay.Priority().")
    # The count does not depend on how full the buffer is, so that the read compiles once.
    count = min(state.capacity_per_env, max(_MAX_TRANSITIONS // state.envs, 1))
    spacing = max(-(-streams_of(state).steps.max() // count), 1)
    age, env = np.meshgrid(np.arange(count) * spacing, np.arange(state.envs), indexing="ij")
    batch = get(state, locate(state, -1 - age, env), _Chances(state.priorities.starts))
    valid, probability = jax.device_get((batch.valid, batch.probability))
    return age[valid], np.asarray(probability)[valid] * float(valid.sum() * spacing)


@settings
class _Chances(View[CustomBatch]):
    """Reads nothing, since every batch has a `probability`."""

    starts: Starts = static(default=Starts())

    def read(self, reader: Reader) -> None:
        return None
