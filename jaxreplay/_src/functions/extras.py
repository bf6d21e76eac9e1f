"""Writing back to steps that are already stored."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._src.base.pytrees import PyTree
from jaxreplay._src.episodes.index import Index, Place, check_index
from jaxreplay._src.episodes.state import State, check_state
from jaxreplay._src.functions.write import Write, write


def update_extras(
    state: State, index: Index, extras: PyTree, *, mask: Any = None, donate: bool = False
) -> State:
    """Overwrites the extras of each transition of `index`, or in a buffer of items the item.

    For a repeated index the last value in row-major order wins.

    Args:
        extras: Leaves that lead with the shape of `index`. A leaf that is `None`, or left out of
            its dict, stays as stored.
        mask: In the shape of `index`.
        donate: Outside `jit`, updates in place and consumes `state`.

    >>> import jaxreplay as jrp
    >>> item = {"position": 3, "value": 0.0}
    >>> state = jrp.add(jrp.init_items(item, capacity=10), item)
    >>> state = jrp.update_extras(state, jrp.locate(state, 0), {"value": 0.5})
    >>> float(jrp.get(state, jrp.locate(state, 0)).data["value"])
    0.5
    """
    check_state(state)
    return write(state, extras_write(state, index, extras, mask), donate)


def extras_write(state: State, index: Index, extras: PyTree, mask: Any) -> Write:
    check_index(index)
    leaves, mask = state.schema.conform_extras(extras, mask, index.shape)
    return Write(_update, (index, leaves, mask))


def _update(state: State, index: Index, leaves: list[Array | None], mask: Array | None) -> State:
    place = Place.find(state, index, mask)
    env, slot = place.env.ravel(), place.slot(state).ravel()
    names = jnp.where(place.valid.ravel(), env * state.rows.slots + slot, -1)
    rows = state.rows.overwrite(env, slot, leaves, where=_is_last(names) & (names >= 0))
    return dataclasses.replace(state, rows=rows)


def _is_last(names: Array) -> Array:
    """Whether no later entry is equal. Which of two writes to one slot lands is up to a backend."""
    names, order = lax.sort_key_val(names, jnp.arange(len(names), dtype=jnp.int32), is_stable=True)
    is_last = jnp.ones(names.shape, bool).at[:-1].set(names[:-1] != names[1:])
    return jnp.zeros_like(is_last).at[order].set(is_last, unique_indices=True)
