"""Changing steps that are already stored."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._src.episodes.position import Position
from jaxreplay._src.episodes.state import State


def overwrite(
    state: State, position: Position, leaves: Sequence[Array | None], first: int
) -> State:
    """Replaces the leaves of the valid positions' records from number `first` on, unless None.

    Where a position repeats, its last value wins.
    """
    env, slot = position.env.ravel(), position.slot(state).ravel()
    names = jnp.where(position.valid.ravel(), env * state.capacity_per_env + slot, -1)
    steps = state.steps.overwrite(env, slot, leaves, first, where=_is_last(names) & (names >= 0))
    return state.replace(steps=steps)


def _is_last(names: Array) -> Array:
    """Whether no later entry is equal. Which of two writes to one slot lands is up to a backend."""
    names, order = lax.sort_key_val(names, jnp.arange(len(names), dtype=jnp.int32), is_stable=True)
    is_last = jnp.ones(names.shape, bool).at[:-1].set(names[:-1] != names[1:])
    return jnp.zeros_like(is_last).at[order].set(is_last, unique_indices=True)
