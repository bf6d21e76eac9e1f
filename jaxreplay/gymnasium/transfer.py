"""Sends a step to the buffer in few arrays, since a call from Python pays for each one."""

import functools
import math
from collections import defaultdict

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay.episodes.state import State
from jaxreplay.episodes.writing import add


def add_in_place(state: State, leaves: list[np.ndarray], mask: np.ndarray) -> State:
    """A donating `add`, for the leaves of a step that has the stored shapes and dtypes."""
    parts = defaultdict(list)
    for leaf in (*leaves, mask):
        parts[leaf.itemsize].append(leaf.tobytes())
    return _add(state, {size: np.frombuffer(b"".join(parts[size]), f"u{size}") for size in parts})


@functools.partial(jax.jit, donate_argnames="state")
def _add(state: State, words: dict[int, Array]) -> State:
    def take(shape: tuple[int, ...], dtype: np.dtype) -> Array:
        shape = (*state.schema.axes.values(), *shape)
        taken, words[dtype.itemsize] = jnp.split(words[dtype.itemsize], [math.prod(shape)])
        return taken.view(dtype).reshape(shape)

    step = jax.tree.map(lambda leaf: take(leaf.shape, leaf.dtype), state.schema.example)
    return add(state, step, mask=take((), np.dtype(bool)))
