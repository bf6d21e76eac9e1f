"""Random access to a column. This is where sampling spends its time."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay.storage.packing import as_bits

T = TypeVar("T")

DROP: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}

_CACHE_BYTES = 2**19
_CACHE_LINE_BYTES = 64
# Past this many lines of one item, the processor's own prefetcher has taken over.
_MAX_PREFETCHED_LINES = 4
# Beside copying an item this large, the wait for it is nothing.
_MAX_PREFETCHED_ITEM_BYTES = 4096


def take(array: Array, *index: Array | int) -> Array:
    """`array[index]` without the bounds handling, which costs as much as a small read."""
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def dropped_unless(condition: Array, index: Array) -> Array:
    """An index that a write with the options `DROP` skips where `condition` is false.

    Unlike selecting between old and new, that stays in place under vmap.
    """
    return jnp.where(condition, index, jnp.iinfo(jnp.int32).max)


def gather(column: Array, outer: Array, inner: Array) -> Array:
    """`take` for a batch of places that are unlikely to be in cache."""
    word_bytes = column.dtype.itemsize
    if (
        column.size * word_bytes > _CACHE_BYTES
        and column.shape[-1] * word_bytes <= _MAX_PREFETCHED_ITEM_BYTES
    ):
        inner = lax.platform_dependent(
            cpu=lambda: _after_prefetch(column, outer, inner), default=lambda: inner
        )
    return take(column, outer, inner)


def computed_once(values: T) -> T:
    """Stops XLA's CPU backend from recomputing `values` inside every kernel that uses them."""

    # JAX 0.10 fuses across a plain barrier, but never across a cond that it cannot resolve.
    def behind_cond() -> T:
        zeros = jax.tree.map(jnp.zeros_like, values)
        return lax.cond(lax.optimization_barrier(True), lambda: values, lambda: zeros)

    return lax.platform_dependent(cpu=behind_cond, default=lambda: values)


def _after_prefetch(column: Array, outer: Array, inner: Array) -> Array:
    """Returns `inner`, but only once all the items are in cache.

    A CPU gather waits for memory one item at a time. A tight loop that reads one word of each
    cache line lets those waits overlap.
    """
    width, per_line = column.shape[-1], _CACHE_LINE_BYTES // column.dtype.itemsize
    positions = list(range(0, width, per_line))
    if per_line % width and width % per_line:
        positions.append(width - 1)  # An unaligned item may end on one more line.
    touched = jnp.zeros(inner.shape, jnp.int32)
    for position in positions[:_MAX_PREFETCHED_LINES]:
        word = take(column, outer, inner, position)
        if word.dtype.itemsize <= 4 or jnp.issubdtype(word.dtype, jnp.integer):
            touched |= as_bits(word).astype(jnp.int32)
    # An index's sign bit is zero, but the compiler cannot know that.
    return computed_once(inner + ((touched & inner) >> 31))
