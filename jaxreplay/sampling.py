"""The public reads: a draw or an index picks the transitions, and a view reads around each."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay import draws
from jaxreplay.arguments import check_key, check_pytree, check_type, integers, positive_int
from jaxreplay.episodes.index import Index, Place, check_index
from jaxreplay.episodes.reader import Reader
from jaxreplay.episodes.state import State, check_state, size
from jaxreplay.pytrees import is_concrete, map_rows, without_weak_type, zero_unless
from jaxreplay.views.base import BatchT, View, read_row
from jaxreplay.views.transitions import TransitionBatch, Transitions

BatchSize = int | Sequence[int]


@overload
def sample(
    state: State, key: Array, batch_size: BatchSize, *, replace: bool = True
) -> TransitionBatch: ...
@overload
def sample(
    state: State, key: Array, batch_size: BatchSize, view: View[BatchT], *, replace: bool = True
) -> BatchT: ...
def sample(
    state: State,
    key: Array,
    batch_size: BatchSize,
    view: View[Any] = Transitions(),
    *,
    replace: bool = True,
) -> Any:
    """Draws uniformly among the transitions eligible for `view`, and reads it around each.

    Too few of them raise `ValueError`; under `jit`, where that cannot be known, they give rows
    with `valid=False`.

    Args:
        batch_size: An int or a shape, such as `(updates, 256)`.
        replace: If false, no transition appears twice in the whole batch.

    >>> import jaxreplay as jrp
    >>> step = jrp.Step(obs=0.0, action=1, reward=1.0, next_obs=0.5, terminated=0, truncated=0)
    >>> state = jrp.add(jrp.init(step, capacity=10), step)
    >>> jrp.sample(state, jax.random.key(0), 2, jrp.Transitions(gamma=0.5)).discount.tolist()
    [0.5, 0.5]
    """
    _check(state, view)
    check_key(key)
    sizes = batch_size if isinstance(batch_size, Sequence) else (batch_size,)
    shape = tuple(positive_int("batch_size", n) for n in sizes)
    batch, total = _sample(state, key, shape, view, bool(replace))
    needed = 1 if replace else math.prod(shape)
    if is_concrete((total, key)) and np.asarray(total) < needed:
        held = int(size(state))
        raise ValueError(
            f"This draw needs {needed} transition(s), but "
            + (f"{total} of the {held} held are eligible" if held else "the buffer is empty")
            + ". Add steps first; can_sample says when there are enough."
        )
    return batch


@overload
def get(state: State, index: Index) -> TransitionBatch: ...
@overload
def get(state: State, index: Index, view: View[BatchT]) -> BatchT: ...
def get(state: State, index: Index, view: View[Any] = Transitions()) -> Any:
    """Reads `view` around each transition of `index`. One not eligible gives an invalid row."""
    _check(state, view)
    check_index(index)
    return _get(state, index, view)


def can_sample(state: State, minimum: Any = 1, view: View[Any] = Transitions()) -> Array:
    """Whether at least `minimum` transitions can be drawn for `view`."""
    _check(state, view)
    return _can_sample(state, integers("minimum", minimum), view)


def _check(state: State, view: View[Any]) -> None:
    check_state(state)
    check_type("view", view, View, "Pass one such as jaxreplay.Transitions().")
    check_pytree("view", view)
    if any(getattr(leaf, "ndim", 0) for leaf in jax.tree.leaves(view)):
        raise ValueError(
            "view must have scalar settings, but holds an array. Use jax.vmap to sweep a setting, "
            "and pass the view itself in place of batch.view."
        )


@functools.partial(jax.jit, static_argnames=("shape", "replace"))
def _sample(
    state: State, key: Array, shape: tuple[int, ...], view: View[BatchT], replace: bool
) -> tuple[BatchT, Array]:
    eligible = draws.eligible(state, view.history, view.lookahead)
    draw = draws.with_replacement if replace else draws.without_replacement
    return _read(state, draw(key, shape, eligible), view, eligible.total), eligible.total


@jax.jit
def _get(state: State, index: Index, view: View[BatchT]) -> BatchT:
    eligible = draws.eligible(state, view.history, view.lookahead)
    return _read(state, eligible.restrict(Place.find(state, index)), view, eligible.total)


@jax.jit
def _can_sample(state: State, minimum: Array, view: View[Any]) -> Array:
    return draws.eligible(state, view.history, view.lookahead).total >= minimum


def _read(state: State, places: Place, view: View[BatchT], total: Array) -> BatchT:
    def read(place: Place) -> BatchT:
        index = place.index(state)
        row = dataclasses.replace(
            read_row(view, Reader(state, place)),
            index=index,
            weight=jnp.float32(1),
            probability=1 / jnp.maximum(total, 1).astype(jnp.float32),
            valid=place.valid,
            relabeled=jnp.bool_(False),
            goal_index=jax.tree.map(jnp.zeros_like, index),
        )
        return dataclasses.replace(
            zero_unless(place.valid, row), view=jax.tree.map(without_weak_type, view)
        )

    return map_rows(read, places.env.shape, places)
