"""Episodes as NumPy arrays, for looking at a buffer from the host."""

from typing import Any

import jax
import numpy as np

from jaxreplay._src.base.lending import takes_buffer
from jaxreplay._src.base.pytrees import settings
from jaxreplay._src.episodes.index import Index, check_index
from jaxreplay._src.episodes.reader import Reader
from jaxreplay._src.episodes.state import State, check_has_episodes
from jaxreplay._src.functions.calls import check_state
from jaxreplay._src.functions.read import get
from jaxreplay._src.inputs.step import Step, is_terminal, step_fields
from jaxreplay._src.inspect.scanning import scan
from jaxreplay._src.views.base import CustomBatch, View


@settings
class Outline(View[CustomBatch]):
    """Where a step lies in its episode, and what came of it."""

    def read(self, reader: Reader) -> dict[str, Any]:
        step = reader.step()
        return {
            "reward": step.reward,
            "terminated": is_terminal(step),
            "finished": reader.finished,
            "elapsed": reader.elapsed,
            "before": reader.steps_before,
            "after": reader.steps_after,
        }


@takes_buffer
def episode_table(state: State) -> dict[str, np.ndarray]:
    """A column for each fact about the held episodes, as `pandas.DataFrame` takes them.

    Args:
        state: A state or a `Buffer`.

    Returns:
        `env`; `start`, the position of the first held step; `length` and the undiscounted `return`,
        both of the held steps; `evicted`, how many earlier ones are gone; and `ending`, which is
        `"terminated"`, `"truncated"` or `"open"`. A reward of several numbers gives `return_0` etc.

    Examples:
        >>> import jaxreplay as jrp
        >>> step = jrp.Step(0.0, 1, 1.0, 0.5, False, False)
        >>> state = jrp.add(jrp.init(step, capacity=10), step)
        >>> table = jrp.episode_table(state)
        >>> table["return"].tolist(), table["ending"].tolist()
        ([1.0], ['open'])
    """
    check_state(state)
    check_has_episodes(state)
    steps = scan(state, Outline())
    first, last = np.flatnonzero(steps["before"] == 0), steps["after"] == 0
    table = {
        "env": steps["env"][first],
        "start": steps["position"][first],
        "length": steps["after"][first] + 1,
    }
    returns = np.add.reduceat(steps["reward"], first, dtype=float)
    for component in np.ndindex(returns.shape[1:]):
        table["_".join(["return", *map(str, component)])] = returns[:, *component]
    ending = np.where(steps["finished"][last], "truncated", "open")
    return table | {
        "evicted": steps["elapsed"][first],
        "ending": np.where(steps["terminated"][last], "terminated", ending),
    }


@takes_buffer
def read_episode(state: State, index: Index) -> Step:
    """Reads the episode that one transition belongs to.

    Args:
        state: A state or a `Buffer`.
        index: One held transition.

    Returns:
        The episode's held steps, as NumPy arrays of shape `[time, ...]`.

    Examples:
        >>> import jaxreplay as jrp
        >>> step = jrp.Step(0.0, 1, 1.0, 0.5, False, False)
        >>> state = jrp.add(jrp.init(step, capacity=10), step)
        >>> jrp.read_episode(state, jrp.locate(state, 0)).next_obs.tolist()
        [0.5]
    """
    check_index(index)
    if index.shape:
        raise ValueError(
            f"index must name one transition, got shape {index.shape}. Pick one, as in index[0]."
        )
    here = jax.device_get(get(state, index, Outline()))
    if not here.valid:
        raise ValueError("index names no held transition: it was evicted, or is out of range.")
    before, length = int(here.data["before"]), int(here.data["before"] + here.data["after"]) + 1
    # Names the episode's steps by their 64-bit counts. Each length of index compiles anew, so it
    # is rounded up to a power of two, and the surplus is cut off afterwards.
    count = int(here.index.era) << 32 | int(here.index.serial)
    counts = count - before + np.arange(1 << (length - 1).bit_length(), dtype=np.int64)
    fields: Any = np.full(counts.shape, here.index.env), *np.array([counts, counts >> 32], "u4")
    batch = get(state, Index(*fields))
    return jax.tree.map(lambda leaf: leaf[:length], jax.device_get(step_fields(batch)))
