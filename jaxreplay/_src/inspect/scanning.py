"""Reads many transitions to the host, a block at a time."""

from typing import Any

import jax
import numpy as np

from jaxreplay._src.episodes.index import locate
from jaxreplay._src.episodes.state import State, counts_by_env
from jaxreplay._src.functions.sample import get
from jaxreplay._src.views.base import CustomBatch, View

_BLOCK_STEPS, _BLOCK_BYTES = 2**16, 2**23


def step_bytes(state: State) -> int:
    return max(sum(leaf.size * leaf.dtype.itemsize for leaf in state.schema.leaves), 1)


def scan(
    state: State, view: View[CustomBatch], envs: int | None = None, newest: int | None = None
) -> dict[str, Any]:
    """What `view` reads around each held transition, env by env and oldest first.

    Args:
        view: Reads a dict of a few numbers per transition.
        envs, newest: Read only the `newest` transitions of the first `envs`.

    Returns:
        That dict of NumPy arrays, with each transition's `env`, `position` and `index` added.
    """
    sizes = np.asarray(counts_by_env(state)[0].size)[:envs]
    counts = np.minimum(sizes, newest or state.capacity)
    ends = counts.cumsum()
    most = len(sizes) * min(state.rows.slots, newest or state.capacity)
    block = min(most, _BLOCK_STEPS, max(_BLOCK_BYTES // step_bytes(state), 1))
    blocks = []
    for start in range(0, max(ends[-1], 1), block):
        entry = np.arange(start, start + block)
        env = np.minimum(np.searchsorted(ends, entry, side="right"), len(ends) - 1)
        position = entry - ends[env] + sizes[env]
        batch = jax.device_get(get(state, locate(state, position, env), view))
        columns = batch.data | {"env": env, "position": position, "index": batch.index}
        blocks.append(jax.tree.map(lambda x, held=batch.valid: x[held], columns))
    return jax.tree.map(lambda *parts: np.concatenate(parts), *blocks)
