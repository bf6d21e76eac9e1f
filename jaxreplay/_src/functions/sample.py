"""Random batches: a draw picks the transitions, and a view reads around each."""

from typing import Any, Unpack, overload

import jax.numpy as jnp
from jax import Array

from jaxreplay._src.base import randomness
from jaxreplay._src.base.arguments import Scalar, check_key, integers
from jaxreplay._src.base.pytrees import is_concrete, map_rows
from jaxreplay._src.draws.without_replacement import draw_without_replacement
from jaxreplay._src.episodes.position import Position
from jaxreplay._src.episodes.reader import Reader
from jaxreplay._src.episodes.state import State, for_batch
from jaxreplay._src.functions.calls import check_state, jit_on_state
from jaxreplay._src.functions.read import completed
from jaxreplay._src.functions.request import (
    BatchSize,
    DrawOptions,
    Request,
    count_eligible,
    falls_short,
    request_for,
    shortage,
)
from jaxreplay._src.functions.weights import (
    prioritized_weight,
    probability_of,
    uniform_probability,
    uniform_weight,
)
from jaxreplay._src.goals.hindsight import Hindsight
from jaxreplay._src.goals.relabeling import Chances, read_relabeled
from jaxreplay._src.priorities.draw import draw_by_mass, sampler_for
from jaxreplay._src.views.base import Batch, View, read_row


@overload
def sample[T](
    state: State[T],
    key: Array,
    batch_size: BatchSize,
    view: None = None,
    **options: Unpack[DrawOptions],
) -> T: ...
@overload
def sample[BatchT: Batch](
    state: State,
    key: Array,
    batch_size: BatchSize,
    view: View[BatchT],
    **options: Unpack[DrawOptions],
) -> BatchT: ...
def sample(
    state: State,
    key: Array,
    batch_size: BatchSize,
    view: View[Any] | None = None,
    *,
    replace: bool = True,
    beta: Scalar = 1.0,
    prioritized: bool | None = None,
    hindsight: Hindsight | None = None,
    newest: Scalar | None = None,
) -> Any:
    """Draws among the transitions eligible for `view`, and reads it around each.

    Too few of them raise `ValueError`; under `jit`, where that cannot be known, they give rows
    with `valid=False`.

    Args:
        state: The buffer.
        key: A PRNG key.
        batch_size: An int or a shape, such as `(updates, 256)`.
        view: By default `Transitions()`, or for a buffer of items `Items()`.
        replace: If false, no transition appears twice in the whole batch.
        beta: The exponent of a prioritized draw's importance weights, which may be traced.
        prioritized: By default, whether the state has priorities. If false, draws are uniform.
        hindsight: Gives rows new goals, as `relabel` would with the same key, in one read.
        newest: Draws only among each env's newest `ceil(newest / num_envs)`. It may be traced.

    Returns:
        The view's batch, whose leaves lead with the axes of `batch_size`.

    Examples:
        >>> import jax, jaxreplay as jrp
        >>> step = jrp.Step(0.0, 1, 1.0, 0.5, False, False)
        >>> state = jrp.add(jrp.init(step, capacity=10), step)
        >>> jrp.sample(state, jax.random.key(0), 2, jrp.Transitions(gamma=0.5)).discount.tolist()
        [0.5, 0.5]
    """
    check_state(state)
    check_key(key)
    options: Any = {"beta": beta, "prioritized": prioritized, "hindsight": hindsight}
    request = request_for(state, batch_size, view, replace=replace, newest=newest, **options)
    batch = draw_batch(state, key, request)
    if is_concrete((batch.valid, key)) and falls_short(request, batch):
        raise shortage(state, request)
    return batch


def can_sample(
    state: State,
    minimum: Scalar = 1,
    view: View[Any] | None = None,
    *,
    prioritized: bool | None = None,
    newest: Scalar | None = None,
) -> Array:
    """Whether at least `minimum` transitions are eligible for `view`, and can be drawn.

    Args:
        state: The buffer.
        minimum: How many it takes, such as the steps of a warm-up. It may be traced.
        view, prioritized, newest: As for `sample`. Where that could never draw, this raises too.

    Returns:
        A boolean scalar, for `if` or `lax.cond`.

    Examples:
        >>> import jaxreplay as jrp
        >>> step = jrp.Step(0.0, 1, 1.0, 0.5, False, False)
        >>> state = jrp.add(jrp.init(step, capacity=10), step)
        >>> bool(jrp.can_sample(state)), bool(jrp.can_sample(state, 2))
        (True, False)
    """
    check_state(state)
    request = request_for(state, state.shards.count, view, prioritized=prioritized, newest=newest)
    return _can_sample(state, integers("minimum", minimum), request)


@jit_on_state()
def _can_sample(state: State, minimum: Array, request: Request) -> Array:
    total, can_draw = count_eligible(state, request)
    return jnp.where(can_draw, total, 0) >= minimum


@jit_on_state()
def draw_batch(state: State, key: Array, request: Request) -> Any:
    """`sample`, once its arguments are checked."""
    chances = request.hindsight and Chances.of(request.hindsight, key, request.shape)
    axis = len(request.shape) - 1
    return state.shards.read(_draw_share, state, key, request, axis=axis, split=(chances,))


def _draw_share(state: State, key: Array, request: Request, chances: Chances | None) -> Batch:
    """One shard's rows."""
    shards, view, hindsight = state.shards, request.view, request.hindsight
    shape = (*request.shape[:-1], *(size // shards.count for size in request.shape[-1:]))
    if shards.count > 1:
        key = randomness.split(key, (), randomness.SHARDS, first=shards.index)

    def read(
        position: Position, chances: Chances, probability: Array | None, weight: Array
    ) -> Batch:
        reader = Reader(for_batch(state, shape), position)
        row = (
            read_relabeled(view, reader, hindsight, chances)
            if hindsight
            else read_row(view, reader)
        )
        return completed(row, view, position.index(state), position.valid, probability, weight)

    position, probability, weight = _draw(state, key, shape, request)
    return map_rows(read, shape, position, chances, probability, weight)


def _draw(
    state: State, key: Array, shape: tuple[int, ...], request: Request
) -> tuple[Position, Array | None, Array]:
    """The transitions drawn, with their probabilities and weights."""
    shards, among = state.shards, request.rule.among(state)
    if request.beta is None:
        drawn = (
            among.draw(key, shape)
            if request.replace
            else draw_without_replacement(key, shape, among)
        )
        return (
            drawn,
            uniform_probability(shards, among, shape),
            uniform_weight(shards, among, shape),
        )
    sampler = sampler_for(state, request.rule)
    drawn, mass = draw_by_mass(state, key, shape, sampler)
    weight = prioritized_weight(shards, mass, sampler.total, request.beta)
    return drawn, probability_of(shards, mass, sampler.total), weight
