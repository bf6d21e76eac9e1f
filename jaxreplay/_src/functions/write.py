"""The public writes: check the input, then update the state, in place if it is donated."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._src.base.devices import jit_on_state
from jaxreplay._src.base.gather import true_after
from jaxreplay._src.base.pytrees import PyTree, is_concrete
from jaxreplay._src.draws.starts import Starts
from jaxreplay._src.episodes.append import append_rows, append_steps
from jaxreplay._src.episodes.state import State, check_state
from jaxreplay._src.inputs.schema import Schema, conform_mask
from jaxreplay._src.inputs.step import Step
from jaxreplay._src.priorities.masses import after_write

_LARGE_STATE_BYTES = 2**24
_warned_about: set[tuple[Schema, int]] = set()


class Write(NamedTuple):
    """The call `update(state, *arguments)`, whose arguments have been checked.

    Each shard gets its envs' part of the arguments, or without an `env_axis` all of them.
    """

    update: Callable[..., State]
    arguments: tuple[Any, ...]
    env_axis: int | None = None


def add(state: State, step: Step | PyTree, *, mask: Any = None, donate: bool = False) -> State:
    """Appends one step to each env, or in a buffer of items one item.

    Args:
        step: Leaves of shape `[num_envs, ...]`, or with no env axis if `num_envs` is `None`.
        mask: One flag for each env; where it is false, the step is ignored.
        donate: Outside `jit`, updates in place and consumes `state`.

    >>> import jaxreplay as jrp
    >>> step = jrp.Step(obs=0.0, action=1, reward=1.0, next_obs=0.5, terminated=0, truncated=0)
    >>> int(jrp.size(jrp.add(jrp.init(step, capacity=10), step)))
    1
    """
    check_state(state)
    state.check_takes_steps()
    return write(state, step_write(*state.schema.conform(step, mask, timed=False)), donate)


def extend(state: State, steps: Step | PyTree, *, mask: Any = None, donate: bool = False) -> State:
    """Equals one `add` for each entry of a leading time axis, on `steps` and on `mask`."""
    check_state(state)
    return write(state, steps_write(state, steps, mask), donate)


def end_episode(state: State, mask: Any = None, *, donate: bool = False) -> State:
    """Closes the open episode of every env, or of those in `mask`, as truncated."""
    check_state(state)
    return write(state, ending_write(state, mask), donate)


def step_write(step: Any, mask: Any) -> Write:
    """For a step and a mask that conform to the schema."""
    return Write(_append, (step, mask), env_axis=0)


def steps_write(state: State, steps: Any, mask: Any) -> Write:
    state.check_takes_steps()
    return Write(_append, state.schema.conform(steps, mask, timed=True), env_axis=1)


def ending_write(state: State, mask: Any) -> Write:
    state.check_has_episodes()
    return Write(_close, (conform_mask(mask, state.schema.axes),), env_axis=0)


def _append(state: State, steps: Any, mask: Array | None) -> State:
    leaf, envs = jax.tree.leaves(steps)[0], state.envs
    given = leaf.ndim - state.schema.leaves[0].ndim
    block = (math.prod(leaf.shape[:given]) // envs, envs)
    if block[0] == 0:
        return state
    mask = jnp.ones(block, bool) if mask is None else mask.reshape(block)
    # The previous write has read the rings to work these out.
    if state.evicts_early:
        mask &= true_after(state.cursor.size)
    if state.priorities and state.priorities.starts != Starts():
        mask &= true_after(state.priorities.tree.levels[-1])
    steps = jax.tree.map(lambda x: x.reshape(block + x.shape[given:]), steps)
    append: Any = append_rows if state.holds_items else append_steps
    return after_write(state, append(state, steps, mask), time=block[0])


def _close(state: State, mask: Array | None) -> State:
    open_length = jnp.where(True if mask is None else mask, 0, state.cursor.open_length)
    closed = dataclasses.replace(state, cursor=state.cursor._replace(open_length=open_length))
    return after_write(state, closed, time=0)


@functools.cache
def _compiled(
    update: Callable[..., State], donate: bool, env_axis: int | None
) -> Callable[..., State]:
    @functools.wraps(update)
    def on_shards(state: State, *arguments: Any) -> State:
        # A buffer stores constants. Gradients could otherwise pass through some dtypes only.
        return state.shards.write(update, state, *lax.stop_gradient(arguments), axis=env_axis)

    return jit_on_state(donate_argnums=0 if donate else ())(on_shards)


def write(state: State, checked: Write, donate: bool = False) -> State:
    updated = _compiled(checked.update, donate, checked.env_axis)(state, *checked.arguments)
    if not donate and is_concrete(updated.cursor) and state.nbytes > _LARGE_STATE_BYTES:
        buffer = (state.schema, state.capacity)
        if buffer not in _warned_about:
            _warned_about.add(buffer)
            warnings.warn(
                f"This write copied the whole {state.nbytes / 1e6:,.0f} MB state. From a Python "
                "loop, use a jaxreplay.Buffer, or pass donate=True to update it in place.",
                stacklevel=3,
            )
    return updated
