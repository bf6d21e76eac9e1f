"""Where the episodes lie in each env's ring of slots."""

import jax
import numpy as np

from jaxreplay._src.base.lending import takes_buffer
from jaxreplay._src.contents.export import streams_of
from jaxreplay._src.episodes.state import State, check_has_episodes
from jaxreplay._src.functions.calls import check_state
from jaxreplay._src.functions.read import get, locate
from jaxreplay._src.inspect.browsing import Outline
from jaxreplay._src.inspect.plots.canvas import Axes, new_axes, plt

_MAX_ENVS, _MAX_SLOTS, _MAX_DIVIDERS = 64, 1024, 100
_COLOURS = 4093  # A prime, so that no round episode length is a multiple of it.
_ENV_OFFSET = 1237  # Envs that run in step would otherwise look alike.
# Multiples of these, modulo 1, fill the unit cube evenly, and small multiples lie far apart.
_COLOUR_STEP = 1.2207440846 ** -np.array([3.0, 2.0, 1.0])


@takes_buffer
def ring(state: State, ax: Axes | None = None) -> Axes:
    """Draws each env's slots, coloured by episode, with a black line where the next step goes.

    An episode keeps its colour for as long as it is held. Of a large buffer, 64 envs and 1024
    slots are shown, evenly spaced.

    Args:
        state: A state or a `Buffer` that holds steps.
        ax: The axes to draw on; by default those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> import jaxreplay as jrp
        >>> from jaxreplay import plots
        >>> step = jrp.Step(0.0, 1, 1.0, 0.5, False, False)
        >>> plots.ring(jrp.add(jrp.init(step, capacity=10), step)).get_xlabel()
        'slot'
    """
    check_state(state)
    check_has_episodes(state)
    slots, envs = state.capacity_per_env, np.arange(0, state.envs, -(-state.envs // _MAX_ENVS))
    newest = streams_of(state).rotation[envs]
    # A buffer's first step goes to slot 1, which is drawn leftmost.
    shown = np.linspace(1, slots, min(slots, _MAX_SLOTS)).astype(int)
    age = (newest[:, None] - shown) % slots
    batch = jax.device_get(get(state, locate(state, -1 - age, envs[:, None]), Outline()))
    # Neither eviction nor new steps change the serial of an episode's first step.
    episode = batch.index.serial - batch.data["elapsed"].astype(np.uint32)
    colour = np.ma.array((episode + _ENV_OFFSET * envs[:, None]) % _COLOURS, mask=~batch.valid)

    rows = np.arange(len(envs))
    ax = ax or new_axes(9, 1.2 + 0.25 * min(len(rows), 16))[0]
    ax.imshow(
        colour,
        plt.matplotlib.colors.ListedColormap(_palette()),
        vmin=-0.5,
        vmax=_COLOURS - 0.5,
        aspect="auto",
        interpolation="nearest",
        extent=(0, slots, len(rows) - 0.5, -0.5),
    )
    ax.vlines(newest, rows - 0.5, rows + 0.5, "black", linewidth=2.5, clip_on=False, zorder=3)
    # Long neighbours can get similar colours, so white lines divide episodes where there is room.
    changes = episode[:, 1:] != episode[:, :-1]
    row, column = np.nonzero(changes & (changes.sum(1, keepdims=True) <= _MAX_DIVIDERS))
    ax.vlines((column + 1) * slots / len(shown), row - 0.5, row + 0.5, "white", linewidth=1)
    ticks = rows[:: -(-len(rows) // 8)]
    ax.set_yticks(ticks, envs[ticks])
    ax.set(title="Episodes in the ring", xlabel="slot", ylabel="env")
    return ax


def _palette() -> np.ndarray:
    """RGB colours that are neither near white nor near black."""
    hsv = np.arange(_COLOURS)[:, None] * _COLOUR_STEP % 1
    return plt.matplotlib.colors.hsv_to_rgb([0, 0.35, 0.6] + hsv * [1, 0.45, 0.35])
