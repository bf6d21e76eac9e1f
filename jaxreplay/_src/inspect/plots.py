"""Pictures of a buffer. Each function draws on new axes or the given ones, and returns them."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxreplay._src.base.lending import takes_buffer
from jaxreplay._src.base.optional import require
from jaxreplay._src.base.pytrees import settings, static
from jaxreplay._src.contents.export import streams_of
from jaxreplay._src.draws.starts import Starts
from jaxreplay._src.episodes.index import Index
from jaxreplay._src.episodes.reader import Reader
from jaxreplay._src.episodes.state import State, check_has_episodes
from jaxreplay._src.functions.calls import check_state
from jaxreplay._src.functions.read import get, locate
from jaxreplay._src.functions.relabel import relabel
from jaxreplay._src.goals.hindsight import Hindsight
from jaxreplay._src.inspect.browsing import Outline, episode_table, read_episode
from jaxreplay._src.views.base import CustomBatch, View

plt = require("matplotlib.pyplot", extra="plots")

_MAX_ENVS, _MAX_SLOTS, _MAX_FRAMES = 64, 1024, 16
_ENDINGS = {"terminated": "tab:red", "truncated": "tab:blue", "open": "tab:gray"}


@takes_buffer
def ring(state: State, ax: Any = None) -> Any:
    """Each env's slots, coloured by episode, with a black line where the next step goes."""
    grid = _Grid(state)
    check_has_episodes(state)
    batch = jax.device_get(get(state, grid.index, Outline()))
    last_serial = batch.index.serial + batch.data["after"].astype(np.uint32)
    number = np.stack([np.unique(row, return_inverse=True)[1] for row in last_serial])
    colour = np.ma.array((number + 3 * grid.envs[:, None]) % 10, mask=~batch.valid)
    return grid.show(ax, colour, "Episodes in the ring", cmap="tab10", vmin=-0.5, vmax=9.5)


@takes_buffer
def priorities(state: State, ax: Any = None) -> Any:
    """Each env's slots, coloured by the chance of being drawn. Those of no chance are blank."""
    grid = _Grid(state)
    if state.priorities is None:
        raise ValueError("state has no priorities. Make it with priority=jaxreplay.Priority().")
    chance = np.asarray(get(state, grid.index, _Chances(state.priorities.starts)).probability)
    norm = "log" if chance.any() else None
    ax = grid.show(ax, np.ma.masked_equal(chance, 0), "Priorities", norm=norm)
    ax.figure.colorbar(ax.images[-1], label="probability")
    return ax


@takes_buffer
def episodes(state: State, axes: Any = None) -> Any:
    """The return and length of each episode that has lost no steps, on two axes."""
    table = episode_table(state)
    if axes is None:
        axes = plt.subplots(1, 2, figsize=(9, 2.8), layout="constrained")[1]
    returns = np.sum([column for name, column in table.items() if name.startswith("return")], 0)
    for ax, name, values in zip(
        axes, ("return", "length"), (returns, table["length"]), strict=True
    ):
        for ending, colour in _ENDINGS.items():
            chosen = (table["ending"] == ending) & (table["evicted"] == 0)
            ax.plot(table["start"][chosen], values[chosen], ".", color=colour, label=ending)
        ax.set(xlabel="position of the first step", ylabel=name)
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return axes


@takes_buffer
def goals(
    state: State,
    key: Array,
    index: Index,
    hindsight: Hindsight,
    count: int = 200,
    components: tuple[int, int] = (0, 1),
    ax: Any = None,
) -> Any:
    """One transition on its episode's path, its own goal, and `count` draws of a new one.

    A larger circle is a goal that was drawn more often. The axes are two `components` of the goal;
    a goal of one number is drawn on a line.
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

    ax = ax or plt.subplots(figsize=(5.5, 3.5), layout="constrained")[1]
    ax.plot(*path, ".-", color="0.6", linewidth=1, markersize=3, label="episode")
    ax.plot(*path[:, 0], "s", color="0.4", label="its start")
    size = 15 + 400 * times / count
    ax.scatter(*drawn, size, "tab:blue", alpha=0.5, label="new goals", zorder=2)
    ax.plot(*np.transpose([here, arrival]), color="black", linewidth=2.5, label="transition")
    ax.plot(
        *points(desired, stored.obs)[:, 0], "*", color="tab:red", markersize=13, label="own goal"
    )
    ax.set(title=type(hindsight.strategy).__name__)
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def frames(stack: Any, axes: Any = None) -> Any:
    """One row's stack of images, `[frames, height, width]` or with 1 or 3 channels last."""
    stack = np.asarray(stack)
    if (stack.ndim != 3 and stack.shape[3:] not in ((1,), (3,))) or len(stack) > _MAX_FRAMES:
        raise ValueError(
            f"stack must be [frames, height, width] with up to {_MAX_FRAMES} frames, or have 1 or "
            f"3 channels last, got shape {stack.shape}. Pick one row of a batch, as in "
            "batch.obs[0], and move other axes with numpy.moveaxis."
        )
    if axes is None:
        size = (1.8 * len(stack), 2.1)
        axes = plt.subplots(1, len(stack), figsize=size, layout="constrained", squeeze=False)[1][0]
    # One scale for all, so that padding looks blank.
    stack = stack.astype(float) - stack.min(initial=0)
    for age, ax, frame in zip(
        range(len(stack))[::-1], axes, stack / (stack.max() or 1), strict=True
    ):
        ax.imshow(frame, cmap="gray", vmin=0, vmax=1)
        ax.set(title=f"t - {age}" if age else "t", xticks=[], yticks=[])
    return axes


@settings
class _Chances(View[CustomBatch]):
    starts: Starts = static(default=Starts())

    def read(self, reader: Reader) -> None:
        return None


class _Grid:
    """Evenly spaced envs and slots, as many as a picture can show."""

    def __init__(self, state: State) -> None:
        check_state(state)
        self._slots, streams = state.capacity_per_env, streams_of(state)
        self.envs = np.arange(0, state.envs, -(-state.envs // _MAX_ENVS))
        self._newest = streams.rotation[self.envs]
        # A buffer's first step goes to slot 1, which is drawn leftmost.
        slot = np.linspace(1, self._slots, min(self._slots, _MAX_SLOTS)).astype(int)
        ago = (self._newest[:, None] - slot) % self._slots
        self.index = locate(state, -1 - ago, self.envs[:, None])

    def show(self, ax: Any, values: np.ndarray, title: str, **options: Any) -> Any:
        rows = np.arange(len(self.envs))
        if ax is None:
            ax = plt.subplots(figsize=(9, 1.2 + 0.25 * min(len(rows), 16)), layout="constrained")[1]
        extent = (0, self._slots, len(rows) - 0.5, -0.5)
        ax.imshow(values, aspect="auto", interpolation="nearest", extent=extent, **options)
        ax.vlines(self._newest, rows - 0.5, rows + 0.5, "black", linewidth=2.5, clip_on=False)
        ticks = rows[:: -(-len(rows) // 8)]
        ax.set_yticks(ticks, self.envs[ticks])
        ax.set(title=title, xlabel="slot", ylabel="env")
        return ax
