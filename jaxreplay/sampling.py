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
from jaxreplay.arguments import check_key, fraction, integers, positive_int
from jaxreplay.episodes.eligibility import Eligible, eligible
from jaxreplay.episodes.index import Index, Place, check_index
from jaxreplay.episodes.masses import masses_at
from jaxreplay.episodes.reader import Reader
from jaxreplay.episodes.state import State, check_state, size
from jaxreplay.pytrees import is_concrete, map_rows, without_weak_type, zero_unless
from jaxreplay.storage.sum_tree import Urn
from jaxreplay.views.base import BatchT, View, check_view, read_row
from jaxreplay.views.items import Items
from jaxreplay.views.transitions import TransitionBatch, Transitions

BatchSize = int | Sequence[int]

_TRANSITIONS, _ITEMS = Transitions(), Items()


@overload
def sample(
    state: State,
    key: Array,
    batch_size: BatchSize,
    *,
    replace: bool = True,
    beta: Any = 1.0,
    prioritized: bool | None = None,
) -> TransitionBatch: ...
@overload
def sample(
    state: State,
    key: Array,
    batch_size: BatchSize,
    view: View[BatchT],
    *,
    replace: bool = True,
    beta: Any = 1.0,
    prioritized: bool | None = None,
) -> BatchT: ...
def sample(
    state: State,
    key: Array,
    batch_size: BatchSize,
    view: View[Any] | None = None,
    *,
    replace: bool = True,
    beta: Any = 1.0,
    prioritized: bool | None = None,
) -> Any:
    """Draws among the transitions eligible for `view`, and reads it around each.

    Too few of them raise `ValueError`; under `jit`, where that cannot be known, they give rows
    with `valid=False`.

    Args:
        batch_size: An int or a shape, such as `(updates, 256)`.
        view: By default `Transitions()`, or for a buffer of items `Items()`.
        replace: If false, no transition appears twice in the whole batch.
        beta: The exponent of a prioritized draw's importance weights, which may be traced.
        prioritized: By default, whether the state has priorities. If false, draws are uniform.

    >>> import jaxreplay as jrp
    >>> step = jrp.Step(obs=0.0, action=1, reward=1.0, next_obs=0.5, terminated=0, truncated=0)
    >>> state = jrp.add(jrp.init(step, capacity=10), step)
    >>> jrp.sample(state, jax.random.key(0), 2, jrp.Transitions(gamma=0.5)).discount.tolist()
    [0.5, 0.5]
    """
    view = _checked_view(state, view)
    check_key(key)
    sizes = batch_size if isinstance(batch_size, Sequence) else (batch_size,)
    shape = tuple(positive_int("batch_size", n) for n in sizes)
    beta = fraction("beta", beta)
    if prioritized is None:
        prioritized = state.priorities is not None
    if prioritized:
        _check_prioritized(state, view, replace)
    batch = _sample(state, key, shape, view, bool(replace), beta if prioritized else None)
    if is_concrete((batch.valid, key)) and not np.asarray(batch.valid).all():
        raise ValueError(_shortage(state, view, needed=1 if replace else math.prod(shape)))
    return batch


@overload
def get(state: State, index: Index) -> TransitionBatch: ...
@overload
def get(state: State, index: Index, view: View[BatchT]) -> BatchT: ...
def get(state: State, index: Index, view: View[Any] | None = None) -> Any:
    """Reads `view` around each transition of `index`. One not eligible gives an invalid row."""
    view = _checked_view(state, view)
    check_index(index)
    return _get(state, index, view)


def can_sample(state: State, minimum: Any = 1, view: View[Any] | None = None) -> Array:
    """Whether at least `minimum` transitions are eligible for `view`, and not all of mass zero."""
    return _can_sample(state, integers("minimum", minimum), _checked_view(state, view))


def _checked_view(state: State, view: View[Any] | None) -> View[Any]:
    check_state(state)
    if view is None:
        return _ITEMS if state.holds_items else _TRANSITIONS
    check_view(view)
    return view


def _has_masses(state: State, view: View[Any]) -> bool:
    return state.priorities is not None and state.priorities.starts == view.starts.gaps


def _check_prioritized(state: State, view: View[Any], replace: bool) -> None:
    if state.priorities is None:
        raise ValueError("prioritized=True needs a state made with priority=jaxreplay.Priority().")
    if not replace:
        raise ValueError("replace=False draws uniformly, so pass prioritized=False as well.")
    if not _has_masses(state, view):
        raise ValueError(
            f"This state keeps priorities for {state.priorities.starts}, but {view} starts at "
            "other transitions. Give init Priority(view=...) with this view, or pass "
            "prioritized=False."
        )


def _shortage(state: State, view: View[Any], needed: int) -> str:
    held, total = int(size(state)), int(_eligible(state, view).total)
    if total >= needed:
        return f"All {total} eligible transition(s) have priority 0. Use an epsilon above 0."
    return (
        f"This draw needs {needed} transition(s), but "
        + (f"{total} of the {held} held are eligible" if held else "the buffer is empty")
        + ". Add steps first; can_sample says when there are enough."
    )


def _eligible(state: State, view: View[Any]) -> Eligible:
    return eligible(state, view.starts, view.history, view.lookahead)


def _urn(state: State, view: View[Any], among: Eligible) -> Urn:
    waits = view.lookahead is not None or (view.starts.cross and view.starts.length > 1)
    return draws.urn(state, among.stretch if waits or view.history > 0 else None)


@functools.partial(jax.jit, static_argnames=("shape", "replace"))
def _sample(
    state: State,
    key: Array,
    shape: tuple[int, ...],
    view: View[BatchT],
    replace: bool,
    beta: Array | None,
) -> BatchT:
    among = _eligible(state, view)
    if beta is None:
        places = among.draw(key, shape) if replace else draws.without_replacement(key, shape, among)
        return _read(state, places, view, _uniform_probability(among))
    urn = _urn(state, view, among)
    places, mass = draws.by_mass(state, key, shape, urn)
    return _read(state, places, view, mass / urn.total, draws.importance_weights(mass, beta))


@jax.jit
def _get(state: State, index: Index, view: View[BatchT]) -> BatchT:
    among = _eligible(state, view)
    places, probability = among.restrict(Place.find(state, index)), _uniform_probability(among)
    if _has_masses(state, view):
        mass = masses_at(state, places)
        probability = jnp.where(mass > 0, mass / _urn(state, view, among).total, 0)
    return _read(state, places, view, probability)


@jax.jit
def _can_sample(state: State, minimum: Array, view: View[Any]) -> Array:
    among = _eligible(state, view)
    enough = among.total >= minimum
    if _has_masses(state, view):
        enough &= (_urn(state, view, among).total > 0) | (minimum <= 0)
    return enough


def _uniform_probability(among: Eligible) -> Array:
    """Only up to a common factor for scattered starts, which would take a pass to count."""
    return 1 / jnp.maximum(among.stretch.total, 1).astype(jnp.float32)


def _read(
    state: State, places: Place, view: View[BatchT], probability: Array, weight: Any = 1
) -> BatchT:
    def read(place: Place, probability: Array, weight: Array) -> BatchT:
        index = place.index(state)
        row = dataclasses.replace(
            read_row(view, Reader(state, place)),
            index=index,
            weight=weight,
            probability=probability,
            valid=place.valid,
            relabeled=jnp.bool_(False),
            goal_index=jax.tree.map(jnp.zeros_like, index),
        )
        return dataclasses.replace(
            zero_unless(place.valid, row), view=jax.tree.map(without_weak_type, view)
        )

    shape = places.env.shape
    chances = (jnp.full(shape, values, jnp.float32) for values in (probability, weight))
    return map_rows(read, shape, places, *chances)
