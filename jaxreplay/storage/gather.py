"""Random access to large arrays. This is where sampling spends its time."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay.storage.packing import as_bits

T = TypeVar("T")

_NO_ENTRY = np.uint32(2**32 - 1)
_CACHE_BYTES = 2**19
_CACHE_LINE_BYTES = 64
# Past this many lines of one item, the processor's own prefetcher has taken over.
_MAX_PREFETCHED_LINES = 4
# Beside copying an item this large, the wait for it is nothing.
_MAX_PREFETCHED_ITEM_BYTES = 4096


def take(array: Array, index: Array) -> Array:
    """`array[index]` without the bounds handling, which costs as much as a small read."""
    axes = lax.GatherDimensionNumbers(
        tuple(range(index.ndim, index.ndim + array.ndim - 1)), (0,), (0,)
    )
    return lax.gather(
        array, index[..., None], axes, (1, *array.shape[1:]), mode="promise_in_bounds"
    )


def take_word(table: Array, entry: Array, position: int) -> Array:
    return table.at[entry, position].get(mode="promise_in_bounds", wrap_negative_indices=False)


def entry_of(outer: Array, inner: Array, inner_size: int) -> Array:
    """A place on two axes as one index, which XLA reads and writes through much faster."""
    outer, inner = jnp.broadcast_arrays(outer, inner)
    return outer.astype(jnp.uint32) * inner_size + inner.astype(jnp.uint32)


def put(
    array: Array,
    entry: Array,
    values: Array,
    *,
    where: Array,
    start: int = 0,
    scatter: Any = lax.scatter,
) -> Array:
    """Writes `values[count]`, or `values[count, words]` from word `start` on, to the entries."""
    # Dropping a write, unlike selecting between old and new, stays in place under vmap.
    entry = jnp.where(where, entry, _NO_ENTRY).ravel()
    if len(entry) == 1:
        # XLA would fuse a lone write into each of its readers, and copy the array for each.
        entry, values = jnp.append(entry, _NO_ENTRY), jnp.concatenate([values, values])
    table = lax.collapse(array, 0, array.ndim - values.ndim + 1)
    index = jnp.stack([entry, jnp.full_like(entry, start)] if start else [entry], 1)
    axes = lax.ScatterDimensionNumbers(
        tuple(range(1, values.ndim + 1)), (), (0, 1)[: index.shape[1]]
    )
    return scatter(table, index, values[:, None], axes, mode="drop").reshape(array.shape)


def gather(table: Array, entry: Array) -> Array:
    """`take` for a batch of entries that are unlikely to be in cache."""
    word_bytes = table.dtype.itemsize
    if (
        table.size * word_bytes > _CACHE_BYTES
        and table.shape[-1] * word_bytes <= _MAX_PREFETCHED_ITEM_BYTES
    ):
        entry = lax.platform_dependent(
            cpu=lambda: _after_prefetch(table, entry), default=lambda: entry
        )
    return take(table, entry)


def computed_once(values: T) -> T:
    """Stops XLA's CPU backend from recomputing `values` inside every kernel that uses them."""

    # JAX 0.10 fuses across a plain barrier, but never across a cond that it cannot resolve.
    def behind_cond() -> T:
        zeros = jax.tree.map(jnp.zeros_like, values)
        return lax.cond(lax.optimization_barrier(True), lambda: values, lambda: zeros)

    return lax.platform_dependent(cpu=behind_cond, default=lambda: values)


def once_computed(values: Array) -> Array:
    """True, as a result of `values`, which are not negative.

    JAX 0.10 copies an array before writing it, unless the write depends on all earlier reads.
    """
    return values[(0,) * values.ndim] >= 0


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
    return computed_once(jnp.where(touched & entry == _NO_ENTRY, 0, entry))
