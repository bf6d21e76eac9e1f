"""Which goals hindsight gives to one transition."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxreplay._src.base.lending import takes_buffer
from jaxreplay._src.episodes.index import Index
from jaxreplay._src.episodes.state import State
from jaxreplay._src.functions.read import get
from jaxreplay._src.functions.relabel import relabel
from jaxreplay._src.goals.hindsight import Hindsight
from jaxreplay._src.inspect.browsing import read_episode
from jaxreplay._src.inspect.plots.canvas import Axes, legend_beside, new_axes


@takes_buffer
def goals(
    state: State,
    key: Array,
    index: Index,
    hindsight: Hindsight,
    count: int = 200,
    components: tuple[int, int] = (0, 1),
    ax: Axes | None = None,
) -> Axes:
    """Draws one transition on its episode's path, with its own goal and relabeled ones.

    A larger circle is a goal that was drawn more often.

    Args:
        state: A state or a `Buffer` that holds steps.
        key: The random key for relabeling.
        index: One transition, such as `batch.index[0]`.
        hindsight: How goals are drawn, and where observations hold them.
        count: How often the transition is relabeled.
        components: The two numbers of the flattened goal to use as x and y. A goal of one number
            is drawn on a line.
        ax: The axes to draw on; by default those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> import jax, numpy as np, jaxreplay as jrp
        >>> from jaxreplay import plots
        >>> obs = {"achieved_goal": np.zeros(2), "desired_goal": np.full(2, 9.0)}
        >>> step = jrp.Step(obs, 0, 0.0, obs, False, False)
        >>> state = jrp.init(step, capacity=4)
        >>> for _ in range(3):
        ...     state = jrp.add(state, step)
        >>> hindsight = jrp.Hindsight(jrp.goals.DistanceReward(0.5))
        >>> plots.goals(state, jax.random.key(0), jrp.locate(state, 0), hindsight).get_title()
        'Future'
    """

    def points(goal_of: Any, obs: Any) -> np.ndarray:
        leaves = jax.tree.leaves(jax.vmap(goal_of)(obs))
        flat = np.hstack([np.reshape(leaf, (len(leaf), -1)).astype(float) for leaf in leaves])
        return np.pad(flat, [(0, 0), (0, flat.shape[1] == 1)])[:, list(components)].T

    steps = read_episode(state, index)
    stored = get(state, jax.tree.map(lambda leaf: np.full(count, leaf), jax.device_get(index)))
    stored, new = jax.device_get((stored, relabel(state, key, stored, hindsight)))
    achieved, desired = hindsight.achieved_goal, hindsight.desired_goal
    path = np.hstack([points(achieved, steps.obs)[:, :1], points(achieved, steps.next_obs)])
    drawn, times = np.unique(points(desired, new.obs)[:, new.relabeled], axis=1, return_counts=True)
    here, arrival = (points(achieved, obs)[:, 0] for obs in (stored.obs, stored.next_obs))

    ax = ax or new_axes(5.5, 3.5)[0]
    ax.plot(*path, ".-", color="0.6", linewidth=1, markersize=3, label="episode")
    ax.plot(*path[:, 0], "s", color="0.4", label="its start")
    size = 15 + 400 * times / count
    ax.scatter(drawn[0], drawn[1], size, "tab:blue", alpha=0.5, label="new goals", zorder=2)
    ax.plot(*np.transpose([here, arrival]), color="black", linewidth=2.5, label="transition")
    ax.plot(
        *points(desired, stored.obs)[:, 0], "*", color="tab:red", markersize=13, label="own goal"
    )
    ax.set(title=type(hindsight.strategy).__name__)
    legend_beside(ax)
    return ax
