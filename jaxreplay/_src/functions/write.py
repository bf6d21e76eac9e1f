"""Adding steps."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._src.base.arguments import Numbers
from jaxreplay._src.base.compiler import true_after
from jaxreplay._src.base.pytrees import PyTree
from jaxreplay._src.draws.starts import Starts
from jaxreplay._src.episodes.append import append_items, append_steps, close_episodes
from jaxreplay._src.episodes.state import State, check_has_episodes, check_takes_steps
from jaxreplay._src.functions.calls import check_state
from jaxreplay._src.functions.in_place import Write, write
from jaxreplay._src.inputs.schema import conform_errors, conform_mask
from jaxreplay._src.inputs.step import Step
from jaxreplay._src.priorities.updates import refresh_masses, with_new_step_errors


def add[StateT: State](
    state: StateT,
    step: Step | PyTree,
    *,
    mask: Numbers | None = None,
    errors: Numbers | None = None,
    donate: bool = False,
) -> StateT:
    """Appends one step to each env, or in a buffer of items one item.

    Args:
        state: The buffer.
        step: Leaves of shape `[num_envs, ...]`, or with no env axis if `num_envs` is `None`.
        mask: One flag per env; where it is false, the step is ignored.
        errors: One per env, which set the new steps' priorities. Ignored without priorities.
        donate: Outside `jit`, updates in place and consumes `state`.

    Returns:
        The updated buffer.

    Examples:
        >>> import jaxreplay as jrp
        >>> step = jrp.Step(0.0, 1, reward=1.0, next_obs=0.5, terminated=False, truncated=False)
        >>> int(jrp.size(jrp.add(jrp.init(step, capacity=10), step)))
        1
    """
    check_state(state)
    return write(state, append_write(state, step, mask, errors, timed=False), donate)


def extend[StateT: State](
    state: StateT,
    steps: Step | PyTree,
    *,
    mask: Numbers | None = None,
    errors: Numbers | None = None,
    donate: bool = False,
) -> StateT:
    """Appends a block of steps or items. It equals one `add` for each entry of the time axis.

    Args:
        state: The buffer.
        steps: Leaves of shape `[time, num_envs, ...]`, or with no env axis if `num_envs` is `None`.
        mask, errors: As for `add`, with time as their first axis.
        donate: Outside `jit`, updates in place and consumes `state`.

    Returns:
        The updated buffer.

    Examples:
        >>> import jaxreplay as jrp
        >>> state = jrp.extend(jrp.init_items(0, capacity=10), [7, 8])
        >>> jrp.get(state, jrp.locate(state, [0, 1])).data.tolist()
        [7, 8]
    """
    check_state(state)
    return write(state, append_write(state, steps, mask, errors, timed=True), donate)


def end_episode[StateT: State](
    state: StateT, mask: Numbers | None = None, *, donate: bool = False
) -> StateT:
    """Closes open episodes as truncated, as when envs are reset from outside.

    Args:
        state: The buffer.
        mask: One flag per env, for whether to close its episode. By default all are closed.
        donate: Outside `jit`, updates in place and consumes `state`.

    Returns:
        The updated buffer.

    Examples:
        >>> import jaxreplay as jrp
        >>> step = jrp.Step(0.0, 1, 1.0, 0.5, False, False)
        >>> state = jrp.add(jrp.init(step, capacity=10), step)
        >>> bool(jrp.get(jrp.end_episode(state), jrp.locate(state, 0)).truncated)
        True
    """
    check_state(state)
    return write(state, ending_write(state, mask), donate)


def append_write(state: State, steps: Any, mask: Any, errors: Any, *, timed: bool) -> Write:
    """The write of `add`, or if `timed` of `extend`."""
    check_takes_steps(state)
    steps, mask = state.schema.conform(steps, mask, timed=timed)
    if errors is not None:
        errors = conform_errors(errors, state.schema.leading_axes(steps), "the steps' leading axes")
    return Write(_append, (steps, mask, errors if state.priorities else None), env_axis=int(timed))


def step_write(step: Any, mask: Any) -> Write:
    """The write of `add`, for a step and a mask that already conform to the schema."""
    return Write(_append, (step, mask, None), env_axis=0)


def ending_write(state: State, mask: Any) -> Write:
    check_has_episodes(state)
    return Write(_close, (conform_mask(mask, state.schema.axes),), env_axis=0)


def _append(state: State, steps: Any, mask: Array | None, errors: Array | None) -> State:
    axes = state.schema.leading_axes(steps)
    block = (math.prod(axes) // state.envs, state.envs)
    if block[0] == 0:
        return state
    steps, mask, errors = jax.tree.map(
        lambda x: x.reshape(block + x.shape[len(axes) :]), (steps, mask, errors)
    )
    mask = jnp.ones(block, bool) if mask is None else mask
    # JAX 0.11: it copies a ring unless it can tell that every read of it comes before the next
    # write. The previous write read the rings to work out the sizes and the masses, so this one is
    # made to depend on those two. The mask's values do not change.
    if state.evicts_early:
        mask &= true_after(state.cursor.size)
    if state.priorities and state.priorities.starts != Starts():
        mask &= true_after(state.priorities.tree.levels[-1])
    append: Any = append_items if state.holds_items else append_steps
    state = refresh_masses(state, append(state, steps, mask), time=block[0])
    return state if errors is None else with_new_step_errors(state, errors, mask)


def _close(state: State, mask: Array | None) -> State:
    return refresh_masses(state, close_episodes(state, mask), time=0)
