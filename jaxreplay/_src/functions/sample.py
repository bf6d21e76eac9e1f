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

from jaxreplay._src.base import randomness
from jaxreplay._src.base.arguments import check_key, fraction, integers, positive_int
from jaxreplay._src.base.devices import jit_on_state
from jaxreplay._src.base.pytrees import (
    is_concrete,
    map_rows,
    record,
    static,
    without_weak_type,
    zero_unless,
)
from jaxreplay._src.draws import uniform as draws
from jaxreplay._src.draws.eligibility import Eligible, eligible
from jaxreplay._src.episodes.index import Index, Place, check_index, map_index
from jaxreplay._src.episodes.reader import Reader
from jaxreplay._src.episodes.state import State, check_state, size
from jaxreplay._src.functions.relabel import relabel
from jaxreplay._src.goals.hindsight import Hindsight, check_hindsight
from jaxreplay._src.priorities.masses import masses_at
from jaxreplay._src.priorities.sum_tree import MIN_MASS, Urn
from jaxreplay._src.views.base import Batch, BatchT, View, check_view, read_row
from jaxreplay._src.views.items import Items
from jaxreplay._src.views.transitions import TransitionBatch, Transitions

BatchSize = int | Sequence[int]

_TRANSITIONS, _ITEMS = Transitions(), Items()


@record
class Request:
    """The arguments of `sample` after the key, checked."""

    view: View[Any]
    beta: Any
    """None for a uniform draw."""
    hindsight: Hindsight | None
    shape: tuple[int, ...] = static()
    replace: bool = static()

    @property
    def needed(self) -> int:
        """How many transitions must be eligible."""
        return 1 if self.replace else math.prod(self.shape)


@overload
def sample(
    state: State,
    key: Array,
    batch_size: BatchSize,
    *,
    replace: bool = True,
    beta: Any = 1.0,
    prioritized: bool | None = None,
    hindsight: Hindsight | None = None,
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
    hindsight: Hindsight | None = None,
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
    hindsight: Hindsight | None = None,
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
        hindsight: Gives rows new goals, as `relabel` does with the same key.

    >>> import jaxreplay as jrp
    >>> step = jrp.Step(obs=0.0, action=1, reward=1.0, next_obs=0.5, terminated=0, truncated=0)
    >>> state = jrp.add(jrp.init(step, capacity=10), step)
    >>> jrp.sample(state, jax.random.key(0), 2, jrp.Transitions(gamma=0.5)).discount.tolist()
    [0.5, 0.5]
    """
    check_state(state)
    check_key(key)
    options = {"replace": replace, "beta": beta, "prioritized": prioritized, "hindsight": hindsight}
    request = request_for(state, batch_size, view, **options)
    batch = fulfil(state, key, request)
    if is_concrete((batch.valid, key)) and falls_short(request, batch):
        raise shortage(state, request)
    return batch


def request_for(
    state: State,
    batch_size: BatchSize,
    view: View[Any] | None,
    *,
    replace: bool = True,
    beta: Any = 1.0,
    prioritized: bool | None = None,
    hindsight: Hindsight | None = None,
    **unknown: Any,
) -> Request:
    if unknown:
        raise TypeError(
            f"A draw has no option {', '.join(unknown)}. It takes replace, beta, prioritized and "
            "hindsight; others belong to a view, as in Transitions(n_steps=3, gamma=0.99)."
        )
    view = _checked_view(state, view)
    sizes = batch_size if isinstance(batch_size, Sequence) else (batch_size,)
    shape = tuple(positive_int("batch_size", n) for n in sizes)
    if state.sharding and (not shape or shape[-1] % state.shards.count):
        raise ValueError(
            f"The last axis of batch_size must be a multiple of the {state.shards.count} shards, "
            f"which each draw an equal share; got {batch_size}."
        )
    beta = fraction("beta", beta)
    prioritized = _is_prioritized(state, view, prioritized, replace)
    if hindsight is not None:
        check_hindsight(hindsight)
    return Request(view, beta if prioritized else None, hindsight, shape, bool(replace))


def stays_possible(state: State, view: View[Any] | None, needed: int, prioritized: bool) -> bool:
    """Whether no write can take the transitions that can be drawn back below `needed`.

    A caller that has once seen that many then need not wait for the device to check again.
    """
    view = _checked_view(state, view)
    takes_all = view.starts.length == view.starts.stride == 1 and not view.starts.whole_episodes
    if not takes_all or view.lookahead is not None:
        return False
    # An env's count only grows until it evicts. Even the shortest episodes then half fill it.
    least_when_full = state.rows.slots // (2 if state.evicts_early else 1) - view.history
    if (view.history or state.evicts_early) and least_when_full < needed:
        return False
    if not prioritized or state.priorities is None:
        return True
    epsilon, alpha = map(np.array, (state.priorities.epsilon, state.priorities.alpha))
    return bool(epsilon**alpha >= MIN_MASS)


def falls_short(request: Request, batch: Batch) -> bool:
    """Whether too few transitions were eligible. This waits for the draw."""
    is_local = batch.valid.is_fully_addressable
    valid = jax.device_get(batch.valid) if is_local else batch.valid
    return not (valid.any() if request.replace else valid.all())


@overload
def get(state: State, index: Index) -> TransitionBatch: ...
@overload
def get(state: State, index: Index, view: View[BatchT]) -> BatchT: ...
def get(state: State, index: Index, view: View[Any] | None = None) -> Any:
    """Reads `view` around each transition of `index`. One not eligible gives an invalid row."""
    check_state(state)
    view = _checked_view(state, view)
    check_index(index)
    return _get(state, index, view)


def can_sample(
    state: State,
    minimum: Any = 1,
    view: View[Any] | None = None,
    *,
    prioritized: bool | None = None,
) -> Array:
    """Whether at least `minimum` transitions are eligible for `view`, and can be drawn.

    Args:
        view, prioritized: As for `sample`. Where that could never draw, this raises as it does.
    """
    check_state(state)
    view = _checked_view(state, view)
    by_mass = _is_prioritized(state, view, prioritized)
    return _can_sample(state, integers("minimum", minimum), view, by_mass)


def _checked_view(state: State, view: View[Any] | None) -> View[Any]:
    if view is None:
        return _ITEMS if state.holds_items else _TRANSITIONS
    check_view(view)
    return view


def _has_masses(state: State, view: View[Any]) -> bool:
    return state.priorities is not None and state.priorities.starts == view.starts.gaps


def _is_prioritized(
    state: State, view: View[Any], prioritized: bool | None, replace: bool = True
) -> bool:
    """Resolves the option `prioritized`, and refuses a prioritized draw that cannot be made."""
    if not (state.priorities is not None if prioritized is None else prioritized):
        return False
    if state.priorities is None:
        raise ValueError("prioritized=True needs a state made with priority=jaxreplay.Priority().")
    if not replace:
        raise ValueError("replace=False draws uniformly, so pass prioritized=False as well.")
    if not _has_masses(state, view):
        raise ValueError(
            f"This state keeps priorities for {state.priorities.starts}, but {view} starts at "
            "other transitions. Give init Priority(view=...) with this view, or pass "
            "prioritized=False to sample and can_sample."
        )
    return True


def shortage(state: State, request: Request) -> ValueError:
    view, needed = request.view, request.needed
    held, total = map(int, jax.device_get((size(state), _census(state, view)[0])))
    if total < needed:
        cause = f"{total} of the {held} held are eligible" if held else "the buffer is empty"
    elif needed > 1:
        cause = f"one of the {state.shards.count} shards has less than its share"
    else:
        return ValueError(
            f"All {total} eligible transition(s) have priority 0. Use an epsilon above 0."
        )
    return ValueError(
        f"This draw needs {needed} transition(s), but {cause}. Add steps first; can_sample says "
        "when there are enough."
    )


def _eligible(state: State, view: View[Any]) -> Eligible:
    return eligible(state, view.starts, view.history, view.lookahead)


def _urn(state: State, view: View[Any], among: Eligible) -> Urn:
    waits = view.lookahead is not None or (view.starts.cross and view.starts.length > 1)
    return draws.urn(state, among.stretch if waits or view.history > 0 else None)


@jit_on_state()
def fulfil(state: State, key: Array, request: Request) -> Any:
    shards, shape = state.shards, request.shape
    share = (*shape[:-1], *(size // shards.count for size in shape[-1:]))

    def on_shard(state: State, key: Array, view: View[BatchT], beta: Array | None) -> BatchT:
        among = _eligible(state, view)
        if shards.count > 1:
            key = randomness.split(key, (), randomness.SHARDS, first=shards.index)
        if beta is None:
            drawn = draws.uniform(state, key, share, among, request.replace)
        else:
            drawn = draws.by_mass(state, key, share, _urn(state, view, among), beta)
        return map_rows(functools.partial(_read, state, view), share, *drawn)

    batch = shards.read(on_shard, state, key, request.view, request.beta, axis=len(shape) - 1)
    return batch if request.hindsight is None else relabel(state, key, batch, request.hindsight)


@jit_on_state()
def _get(state: State, index: Index, view: View[BatchT]) -> BatchT:
    def read(state: State, place: Place, view: View[BatchT]) -> BatchT:
        among = _eligible(state, view)
        place, probability = among.restrict(place), draws.uniform_chance(state, among, ())
        if _has_masses(state, view):
            total = _urn(state, view, among).total
            probability = draws.chance(state, masses_at(state, place), total)
        return _read(state, view, place, probability, jnp.float32(1))

    return map_index(read, state, index, shared=(view,))


@jit_on_state()
def _census(state: State, view: View[Any]) -> tuple[Array, Array]:
    """How many transitions are eligible, and whether any of them can be drawn."""

    def on_shard(state: State, view: View[Any]) -> tuple[Array, Array]:
        among = _eligible(state, view)
        total = among.total
        mass = _urn(state, view, among).total if _has_masses(state, view) else total
        return state.shards.sum(total), state.shards.max(mass) > 0

    return state.shards.read(on_shard, state, view, axis=None)


@jit_on_state(static_argnames="by_mass")
def _can_sample(state: State, minimum: Array, view: View[Any], by_mass: bool) -> Array:
    total, has_mass = _census(state, view)
    return jnp.where(has_mass | (not by_mass), total, 0) >= minimum


def _read(
    state: State, view: View[BatchT], place: Place, probability: Array | None, weight: Array
) -> BatchT:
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
