"""The public reads: a draw or an index picks the transitions, and a view reads around each."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay import draws, randomness
from jaxreplay.arguments import check_key, check_type, integers, positive_int
from jaxreplay.episodes.index import Index, Place
from jaxreplay.episodes.reader import Reader
from jaxreplay.episodes.state import State, check_state
from jaxreplay.pytrees import is_concrete, map_rows, zero_unless
from jaxreplay.views.base import BatchT, View
from jaxreplay.views.transitions import TransitionBatch, Transitions

BatchSize = int | Sequence[int]


@overload
def sample(state: State, key: Array, batch_size: BatchSize) -> TransitionBatch: ...
@overload
def sample(state: State, key: Array, batch_size: BatchSize, view: View[BatchT]) -> BatchT: ...
def sample(state: State, key: Array, batch_size: BatchSize, view: View[Any] = Transitions()) -> Any:
    """Draws transitions uniformly, with replacement, and reads `view` around each.

    An empty buffer raises `ValueError`; under `jit`, where that cannot be known, it gives rows
    with `valid=False`.

    Args:
        batch_size: An int or a shape, such as `(updates, 256)`.

    >>> import jaxreplay as jrp
    >>> step = jrp.Step(obs=0.0, action=1, reward=1.0, next_obs=0.5, terminated=0, truncated=0)
    >>> state = jrp.add(jrp.init(step, capacity=10), step)
    >>> jrp.sample(state, jax.random.key(0), 2, jrp.Transitions(gamma=0.5)).discount.tolist()
    [0.5, 0.5]
    """
    _check(state, view)
    check_key(key)
    sizes = batch_size if isinstance(batch_size, Sequence) else (batch_size,)
    shape = tuple(positive_int("batch_size", size) for size in sizes)
    batch = _sample(state, key, shape, view)
    # Checked after dispatch, so that the device does not idle while the host waits.
    if is_concrete((state.cursor.size, key)) and not np.asarray(state.cursor.size).any():
        raise ValueError("The buffer is empty. Add steps first; can_sample says when to start.")
    return batch


@overload
def get(state: State, index: Index) -> TransitionBatch: ...
@overload
def get(state: State, index: Index, view: View[BatchT]) -> BatchT: ...
def get(state: State, index: Index, view: View[Any] = Transitions()) -> Any:
    """Reads `view` around each transition of `index`. Those no longer held give invalid rows."""
    _check(state, view)
    check_type("index", index, Index, "Take it from a batch, or from locate(state, position).")
    return _get(state, index, view)


def can_sample(state: State, minimum: Any = 1, view: View[Any] = Transitions()) -> Array:
    """Whether at least `minimum` transitions can be drawn for `view`."""
    _check(state, view)
    return _can_sample(state, integers("minimum", minimum))


def _check(state: State, view: View[Any]) -> None:
    check_state(state)
    check_type("view", view, View, "Pass one such as jaxreplay.Transitions().")


@functools.partial(jax.jit, static_argnames="shape")
def _sample(state: State, key: Array, shape: tuple[int, ...], view: View[BatchT]) -> BatchT:
    return _read(state, draws.uniform(randomness.split(key, shape), state.cursor.size), view)


@jax.jit
def _get(state: State, index: Index, view: View[BatchT]) -> BatchT:
    return _read(state, Place.find(state, index), view)


@jax.jit
def _can_sample(state: State, minimum: Array) -> Array:
    return state.cursor.size.sum(dtype=jnp.int32) >= minimum


def _read(state: State, places: Place, view: View[BatchT]) -> BatchT:
    probability = 1 / jnp.maximum(state.cursor.size.sum(), 1).astype(jnp.float32)

    def read_row(place: Place) -> BatchT:
        index = place.index(state)
        row = dataclasses.replace(
            view.read(Reader(state, place)),
            index=index,
            weight=jnp.float32(1),
            probability=probability,
            valid=place.valid,
            relabeled=jnp.bool_(False),
            goal_index=jax.tree.map(jnp.zeros_like, index),
        )
        # Python scalars arrive weakly typed, which would make the batch an unstable scan carry.
        settings = jax.tree.map(lambda leaf: leaf.astype(leaf.dtype), view)
        return dataclasses.replace(zero_unless(place.valid, row), view=settings)

    return map_rows(read_row, places.env.shape, places)
