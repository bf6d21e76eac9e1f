"""Reads many transitions to the host, a block at a time."""

from typing import Any

import jax
import numpy as np

from jaxreplay._src.contents.export import streams_of
from jaxreplay._src.episodes.state import State
from jaxreplay._src.functions.read import get, locate
from jaxreplay._src.views.base import CustomBatch, View

_BLOCK_STEPS, _BLOCK_BYTES = 2**16, 2**23


def step_bytes(state: State) -> int:
    return max(sum(leaf.size * leaf.dtype.itemsize for leaf in state.schema.leaves), 1)


def scan(state: State, view: View[CustomBatch], counts: np.ndarray | None = None) -> dict[str, Any]:
    """What `view` reads around each held transition, env by env and oldest first.

    Args:
        view: Reads a dict of a few numbers per transition.
        counts: Reads only so many of each env's newest transitions.

    Returns:
        That dict of NumPy arrays, with each transition's `env`, `position` and `index` added.
    """
    sizes = streams_of(state).steps
    stops = (sizes if counts is None else counts).cumsum()
    size = min(state.capacity, _BLOCK_STEPS, max(_BLOCK_BYTES // step_bytes(state), 1))
    blocks = []
    for start in range(0, max(stops[-1], 1), size):
        entry = np.arange(start, start + size)
        env = np.minimum(np.searchsorted(stops, entry, side="right"), len(stops) - 1)
        position = entry - stops[env] + sizes[env]
        batch = jax.device_get(get(state, locate(state, position, env), view))
        columns = batch.data | {"env": env, "position": position, "index": batch.index}
        blocks.append(jax.tree.map(lambda x, held=batch.valid: x[held], columns))
    return jax.tree.map(lambda *parts: np.concatenate(parts), *blocks)
