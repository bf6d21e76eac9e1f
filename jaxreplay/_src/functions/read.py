"""Reading given transitions, and asking what a buffer holds."""

from typing import Any, overload

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._src.base.arguments import Numbers, integers
from jaxreplay._src.base.pytrees import without_weak_type, zero_unless
from jaxreplay._src.episodes.index import Index, check_index
from jaxreplay._src.episodes.position import Position
from jaxreplay._src.episodes.reader import Reader
from jaxreplay._src.episodes.state import State
from jaxreplay._src.functions.calls import check_state, jit_on_state, map_index, shard_of
from jaxreplay._src.functions.weights import probability_of, uniform_probability
from jaxreplay._src.priorities.draw import sampler_for
from jaxreplay._src.priorities.updates import masses_at
from jaxreplay._src.views.base import Batch, View, check_view, eligibility_of, read_row
from jaxreplay._src.views.items import Items
from jaxreplay._src.views.transitions import Transitions

_TRANSITIONS, _ITEMS = Transitions(), Items()


def size(state: State) -> Array:
    """Counts the transitions held. `state.env_sizes` has the count per env.

    Args:
        state: The buffer.

    Returns:
        The total of all envs, as an int32 scalar.

    Examples:
        >>> import jaxreplay as jrp
        >>> step = jrp.Step(0.0, 1, 1.0, 0.5, False, False)
        >>> state = jrp.add(jrp.init(step, capacity=10), step)
        >>> int(jrp.size(state))
        1
    """
    check_state(state)
    return _size(state)


@jit_on_state()
def _size(state: State) -> Array:
    return state.cursor.size.sum(dtype=jnp.int32)


def locate(state: State, position: Numbers, env: Numbers = 0) -> Index:
    """Names transitions by their place among those that an env holds.

    Args:
        state: The buffer.
        position: 0 is the oldest held, and -1 the newest.
        env: Which env. It broadcasts against `position`.

    Returns:
        An index in their common shape, which names nothing where either is out of range.

    Examples:
        >>> import jaxreplay as jrp
        >>> state = jrp.extend(jrp.init_items(0, capacity=10), [7, 8])
        >>> jrp.get(state, jrp.locate(state, [-1, 0])).data.tolist()
        [8, 7]
    """
    check_state(state)
    return _locate(state, integers("position", position), integers("env", env))


@jit_on_state()
def _locate(state: State, position: Array, env: Array) -> Index:
    def on_shard(state: State, rows: tuple[Array, Array]) -> Index:
        position, env = rows[0], rows[1] - state.first_env
        ago = jnp.where(position < 0, 0, state.cursor.of(env).size) - 1 - position
        return Position.of(state, env, ago, jnp.ones(env.shape, bool)).index(state)

    position, env = jnp.broadcast_arrays(position, env)
    return state.shards.read_rows(on_shard, state, shard_of(state, env), (position, env))


@overload
def get[T](state: State[T], index: Index, view: None = None) -> T: ...
@overload
def get[BatchT: Batch](state: State, index: Index, view: View[BatchT]) -> BatchT: ...
def get(state: State, index: Index, view: View[Any] | None = None) -> Any:
    """Reads `view` around given transitions.

    Args:
        state: The buffer.
        index: Which transitions; from a batch, or from `locate`.
        view: By default `Transitions()`, or for a buffer of items `Items()`.

    Returns:
        The view's batch, in the shape of `index`. A transition that is not held, or is not
        eligible for `view`, gives a row with `valid=False`.

    Examples:
        >>> import jaxreplay as jrp
        >>> step = jrp.Step(0.0, 1, 1.0, 0.5, False, False)
        >>> state = jrp.add(jrp.init(step, capacity=10), step)
        >>> batch = jrp.get(state, jrp.locate(state, [0, 1]))
        >>> batch.next_obs.tolist(), batch.valid.tolist()
        ([0.5, 0.0], [True, False])
    """
    check_state(state)
    view = view_or_default(state, view)
    check_index(index)
    return _get(state, index, view)


@jit_on_state()
def _get[BatchT: Batch](state: State, index: Index, view: View[BatchT]) -> BatchT:
    def read(state: State, position: Position, view: View[BatchT]) -> BatchT:
        rule = eligibility_of(view)
        among = rule.among(state)
        position, probability = (
            among.restrict(position),
            uniform_probability(state.shards, among, ()),
        )
        if state.priorities and state.priorities.serve(view.starts):
            total = sampler_for(state, rule).total
            probability = probability_of(state.shards, masses_at(state, position), total)
        row = read_row(view, Reader(state, position))
        return completed(
            row, view, position.index(state), position.valid, probability, jnp.float32(1)
        )

    return map_index(read, state, index, shared=(view,))


def view_or_default(state: State, view: View[Any] | None) -> View[Any]:
    if view is None:
        return _ITEMS if state.holds_items else _TRANSITIONS
    check_view(view)
    return view


def completed[BatchT: Batch](
    row: BatchT,
    view: View[Any],
    index: Index,
    valid: Array,
    probability: Array | None,
    weight: Array,
) -> BatchT:
    """A view's `row` with the fields of every batch, or zeros unless it is `valid`."""
    if row.relabeled is None:
        row = row.replace(
            relabeled=jnp.bool_(False), goal_index=jax.tree.map(jnp.zeros_like, index)
        )
    row = row.replace(index=index, weight=weight, probability=probability, valid=valid)
    return zero_unless(valid, row).replace(view=jax.tree.map(without_weak_type, view))
