"""Runs a checked write, in place if the state is donated."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import lax

from jaxreplay._src.base.pytrees import is_concrete
from jaxreplay._src.episodes.state import State
from jaxreplay._src.functions.calls import jit_on_state
from jaxreplay._src.inputs.schema import Schema

_LARGE_STATE_BYTES = 2**24


_warned_about: set[tuple[Schema, int]] = set()


class Write(NamedTuple):
    """The call `update(state, *arguments)`, with checked arguments. A `Buffer` queues these.

    Each shard gets its envs' part of the arguments, or without an `env_axis` all of them.
    """

    update: Callable[..., State]
    arguments: tuple[Any, ...]
    env_axis: int | None = None


@functools.cache
def _compiled(
    update: Callable[..., State], donate: bool, env_axis: int | None
) -> Callable[..., State]:
    @functools.wraps(update)
    def on_shards(state: State, *arguments: Any) -> State:
        # No gradient passes through a buffer. Some leaves are stored as raw bits, which stops
        # theirs anyway, so without this it would depend on each leaf's dtype.
        return state.shards.write(update, state, *lax.stop_gradient(arguments), axis=env_axis)

    # A write with no env axis goes through an index. Inlined, it passes on the very arrays that it
    # leaves alone, by which a `Buffer` sees that a function has added no steps.
    inline = jax.Inline.JAX_EARLY if env_axis is None else jax.Inline.AUTO
    return jit_on_state(donate_argnums=0 if donate else (), inline=inline)(on_shards)


def write[StateT: State](state: StateT, checked: Write, donate: bool = False) -> StateT:
    """Runs `checked` on `state`, and warns once per buffer if that copied a large one."""
    updated: Any = _compiled(checked.update, donate, checked.env_axis)(state, *checked.arguments)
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
