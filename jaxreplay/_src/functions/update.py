"""Writing back to stored transitions, through their indices."""

from typing import Any

from jax import Array

from jaxreplay._src.base.arguments import Numbers
from jaxreplay._src.base.pytrees import PyTree
from jaxreplay._src.episodes.index import Index, check_index
from jaxreplay._src.episodes.overwrite import overwrite
from jaxreplay._src.episodes.position import Position
from jaxreplay._src.episodes.records import first_leaf
from jaxreplay._src.episodes.state import State, check_has_episodes
from jaxreplay._src.functions.calls import check_state
from jaxreplay._src.functions.in_place import Write, write
from jaxreplay._src.inputs.schema import conform_errors, conform_mask, index_axes
from jaxreplay._src.priorities.updates import with_errors


def update_priorities[StateT: State](
    state: StateT,
    index: Index,
    errors: Numbers,
    *,
    mask: Numbers | None = None,
    donate: bool = False,
) -> StateT:
    """Sets the mass of each transition of `index` from its error.

    For a repeated index the largest error wins. An error that is not finite counts as the call's
    smallest, and in `state.skipped_priorities`. A state without priorities is returned as it is.

    Args:
        state: The buffer.
        index: The transitions to update, such as `batch.index`. Evicted ones are skipped.
        errors: In the shape of `index`, such as TD errors. Their signs are ignored.
        mask: In the shape of `index`; where it is false, nothing changes.
        donate: Outside `jit`, updates in place and consumes `state`.

    Returns:
        The updated buffer.

    Examples:
        >>> import jaxreplay as jrp
        >>> state = jrp.init_items(0, capacity=10, priority=jrp.Priority(alpha=1, epsilon=0))
        >>> state = jrp.extend(state, [7, 8])
        >>> index = jrp.locate(state, [0, 1])
        >>> jrp.get(jrp.update_priorities(state, index, [1.0, -3.0]), index).probability.tolist()
        [0.25, 0.75]
    """
    check_state(state)
    checked = priorities_write(index, errors, mask)
    return state if state.priorities is None else write(state, checked, donate)


def update_extras[StateT: State](
    state: StateT,
    index: Index,
    extras: PyTree,
    *,
    mask: Numbers | None = None,
    donate: bool = False,
) -> StateT:
    """Overwrites the extras of each transition of `index`, or in a buffer of items the item.

    For a repeated index the last value in row-major order wins.

    Args:
        state: The buffer.
        index: The transitions to update, such as `batch.index`. Evicted ones are skipped.
        extras: Leaves that lead with the shape of `index`. A leaf that is `None`, or left out of
            its dict, stays as stored.
        mask: In the shape of `index`; where it is false, nothing changes.
        donate: Outside `jit`, updates in place and consumes `state`.

    Returns:
        The updated buffer.

    Examples:
        >>> import jaxreplay as jrp
        >>> state = jrp.extend(jrp.init_items(0, capacity=10), [7, 8])
        >>> index = jrp.locate(state, [0, 1])
        >>> jrp.get(jrp.update_extras(state, index, [70, 80]), index).data.tolist()
        [70, 80]
    """
    check_state(state)
    return write(state, extras_write(state, index, extras, mask), donate)


def update_rewards[StateT: State](
    state: StateT,
    index: Index,
    rewards: Numbers,
    *,
    mask: Numbers | None = None,
    donate: bool = False,
) -> StateT:
    """Overwrites the reward of each transition of `index`; n-step sums and returns then follow.

    For a repeated index the last value in row-major order wins. Priorities stay as they are.

    Args:
        state: The buffer.
        index: The transitions to update, such as `batch.index`. Evicted ones are skipped.
        rewards: Each the reward of one step, in the shape of `index` and then the stored reward's.
        mask: In the shape of `index`; where it is false, nothing changes.
        donate: Outside `jit`, updates in place and consumes `state`.

    Returns:
        The updated buffer.

    Examples:
        >>> import jaxreplay as jrp
        >>> step = jrp.Step(0.0, 1, 1.0, 0.5, False, False)
        >>> state = jrp.add(jrp.init(step, capacity=10), step)
        >>> state = jrp.update_rewards(state, jrp.locate(state, 0), 4.0)
        >>> float(jrp.get(state, jrp.locate(state, 0)).reward)
        4.0
    """
    check_state(state)
    return write(state, rewards_write(state, index, rewards, mask), donate)


def priorities_write(index: Index, errors: Any, mask: Any) -> Write:
    check_index(index)
    errors = conform_errors(errors, index.shape, "index")
    return Write(_set_masses, (index, errors, conform_mask(mask, index_axes(index.shape))))


def extras_write(state: State, index: Index, extras: PyTree, mask: Any) -> Write:
    check_index(index)
    return Write(_set_extras, (index, *state.schema.conform_extras(extras, mask, index.shape)))


def rewards_write(state: State, index: Index, rewards: Any, mask: Any) -> Write:
    check_has_episodes(state)
    check_index(index)
    return Write(_set_rewards, (index, *state.schema.conform_rewards(rewards, mask, index.shape)))


def _set_masses(state: State, index: Index, errors: Array, mask: Array | None) -> State:
    return with_errors(state, Position.find(state, index, mask), errors)


def _set_extras(
    state: State, index: Index, leaves: list[Array | None], mask: Array | None
) -> State:
    first = 0 if state.holds_items else first_leaf(state.schema, "extras")
    return overwrite(state, Position.find(state, index, mask), leaves, first)


def _set_rewards(state: State, index: Index, rewards: Array, mask: Array | None) -> State:
    first = first_leaf(state.schema, "reward")
    return overwrite(state, Position.find(state, index, mask), [rewards], first)
