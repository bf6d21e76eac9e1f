"""Random access to a table of `[entries, width]`. This is where sampling spends its time."""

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


def take(array: Array, index: Array) -> Array:
    """`array[index]` without the bounds handling, which costs as much as a small read."""
    axes = lax.GatherDimensionNumbers(tuple(range(index.ndim, index.ndim + array.ndim - 1)), (0,), (0,))
    return lax.gather(array, index[..., None], axes, (1, *array.shape[1:]), mode="promise_in_bounds")


def entry_of(outer: Array, inner: Array, inner_size: int) -> Array:
    """A place on two axes as one index, which XLA reads and writes through much faster."""
    return outer.astype(jnp.uint32) * inner_size + inner.astype(jnp.uint32)


def dropped_unless(condition: Array, entry: Array) -> Array:
    """An entry that a write with the options `DROP` skips where `condition` is false.

    Unlike selecting between old and new, that stays in place under vmap.
    """
    return jnp.where(condition, entry, jnp.uint32(2**32 - 1))


def put(table: Array, entry: Array, values: Array, scatter: Any = lax.scatter) -> Array:
    """`table.at[entry].set(values)` for a vector of entries, in the form that XLA needs."""
    axes = lax.ScatterDimensionNumbers(tuple(range(1, table.ndim + 1)), (), (0,))
    return scatter(table, entry[:, None], values[:, None], axes, mode="drop")


def gather(table: Array, entry: Array) -> Array:
    """`take` for a batch of entries that are unlikely to be in cache."""
    word_bytes = table.dtype.itemsize
    if (
        table.size * word_bytes > _CACHE_BYTES
        and table.shape[-1] * word_bytes <= _MAX_PREFETCHED_ITEM_BYTES
    ):
        entry = lax.platform_dependent(cpu=lambda: _after_prefetch(table, entry), default=lambda: entry)
    return take(table, entry)


def computed_once(values: T) -> T:
    """Stops XLA's CPU backend from recomputing `values` inside every kernel that uses them."""

    # JAX 0.10 fuses across a plain barrier, but never across a cond that it cannot resolve.
    def behind_cond() -> T:
        zeros = jax.tree.map(jnp.zeros_like, values)
        return lax.cond(lax.optimization_barrier(True), lambda: values, lambda: zeros)

    return lax.platform_dependent(cpu=behind_cond, default=lambda: values)


def take_word(table: Array, entry: Array, position: int) -> Array:
    """`table[entry, position]`. XLA might copy a whole slice of the table to give a lone word."""
    return table.at[entry, position].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _after_prefetch(table: Array, entry: Array) -> Array:
    """Returns `entry`, but only once all those items are in cache.

    A CPU gather waits for memory one item at a time. A tight loop that reads one word of each
    cache line lets those waits overlap.
    """
    width, per_line = table.shape[-1], _CACHE_LINE_BYTES // table.dtype.itemsize
    positions = list(range(0, width, per_line))
    if per_line % width and width % per_line:
        positions.append(width - 1)  # An unaligned item may end on one more line.
    touched = jnp.zeros_like(entry)
    for position in positions[:_MAX_PREFETCHED_LINES]:
        word = take_word(table, entry, position)
        if word.dtype.itemsize <= 4 or jnp.issubdtype(word.dtype, jnp.integer):
            touched |= as_bits(word).astype(entry.dtype)
    # No entry has all its bits set, but the compiler cannot know that.
    return computed_once(jnp.where(touched & entry == jnp.uint32(2**32 - 1), 0, entry))
