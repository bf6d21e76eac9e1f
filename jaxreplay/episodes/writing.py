"""The public writes: check the input, then update the state, in place if it is donated."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay.episodes.append import append
from jaxreplay.episodes.schema import Schema, conform_mask
from jaxreplay.episodes.state import State, check_state
from jaxreplay.pytrees import is_concrete
from jaxreplay.step import Step

_LARGE_STATE_BYTES = 2**24
_warned_about: set[tuple[Schema, int]] = set()


def add(state: State, step: Step, *, mask: Any = None, donate: bool = False) -> State:
    """Appends one step to each env.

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
    return _write(_append, state, state.schema.conform("step", step, mask, timed=False), donate)


def extend(state: State, steps: Step, *, mask: Any = None, donate: bool = False) -> State:
    """Equals one `add` for each entry of a leading time axis, on `steps` and on `mask`."""
    check_state(state)
    return _write(_append, state, state.schema.conform("steps", steps, mask, timed=True), donate)


def end_episode(state: State, mask: Any = None, *, donate: bool = False) -> State:
    """Closes the open episode of every env, or of those in `mask`, as truncated."""
    check_state(state)
    return _write(_close, state, (conform_mask(mask, state.schema.axes),), donate)


def _append(state: State, steps: Step, mask: Array | None) -> State:
    given, envs = steps.terminated.ndim, state.num_envs or 1
    block = (steps.terminated.size // envs, envs)
    mask = jnp.ones(block, bool) if mask is None else mask.reshape(block)
    return append(state, jax.tree.map(lambda x: x.reshape(block + x.shape[given:]), steps), mask)


def _close(state: State, mask: Array | None) -> State:
    open_length = jnp.where(True if mask is None else mask, 0, state.cursor.open_length)
    return dataclasses.replace(state, cursor=state.cursor._replace(open_length=open_length))


@functools.cache
def _compiled(update: Callable[..., State], donate: bool) -> Callable[..., State]:
    return jax.jit(update, donate_argnums=0 if donate else ())


def _write(
    update: Callable[..., State], state: State, arguments: tuple[Any, ...], donate: bool
) -> State:
    updated = _compiled(update, donate)(state, *arguments)
    if not donate and is_concrete(updated.cursor) and state.nbytes > _LARGE_STATE_BYTES:
        buffer = (state.schema, state.capacity)
        if buffer not in _warned_about:
            _warned_about.add(buffer)
            warnings.warn(
                f"This write copied the whole {state.nbytes / 1e6:,.0f} MB state. From a Python "
                "loop, pass donate=True to update it in place.",
                stacklevel=3,
            )
    return updated
