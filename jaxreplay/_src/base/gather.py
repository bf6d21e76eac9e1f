"""Random access to large arrays. This is where sampling spends its time."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay._src.base.bits import as_bits
from jaxreplay._src.base.compiler import computed_once

_NO_ENTRY = np.uint32(2**32 - 1)
# For fewer than these, `computed_once` costs more than it saves.
_MANY_WRITES = _MANY_VALUES = 1024
_CACHE_BYTES = 2**17
CACHE_LINE_BYTES = 64
# Past this many lines of one entry, the processor's own prefetcher has taken over.
_MAX_PREFETCHED_LINES = 4
# Beside copying an entry this large, the wait for it is nothing.
_MAX_PREFETCHED_ENTRY_BYTES = 4096


def take(array: Array, *index: Array | int) -> Array:
    """`array[index]` without the bounds handling, which costs as much as a small read."""
    return _gather(array, index, array.shape[len(index) :])


def take_part(table: Array, index: Sequence[Array], start: int, size: int, *, whole: bool) -> Array:
    """`table[*index, start : start + size]`, from a gather of its own or of the `whole` entry."""
    # JAX 0.11: it copies a table unless a write depends on every earlier gather. So all parts of
    # an entry share one, and a write that depends on any of them will do.
    if whole or jax.__version_info__ < (0, 12):
        return take(table, *index)[..., start : start + size]
    return _gather(table, (*index, start), (size,))


def dropped_unless(where: Array, index: Array | int) -> Array:
    """`index`, with a value that `put` skips where `where` is false."""
    # An unwanted write goes out of bounds and is dropped. Selecting between the old and the new
    # array would pass over all of it under vmap.
    index = jnp.where(where, jnp.uint32(index), _NO_ENTRY)
    # Fused with the reshape in `put`, the work behind it would run one value at a time.
    return computed_once(index) if index.size >= _MANY_WRITES else index


def put(
    array: Array, index: Sequence[Array | int], values: Array, scatter: Any = lax.scatter
) -> Array:
    """Writes each of `values[count, ...]` as a slice that starts at its `index`, if in bounds."""
    starts = _stacked(index).reshape(len(values), len(index))
    if len(values) == 1:
        # XLA would fuse a lone write into each later reader, and copy the array for each. So add a
        # second write, which is dropped.
        starts, values = jnp.vstack([starts, starts | _NO_ENTRY]), jnp.concatenate([values, values])
    if values.size >= _MANY_VALUES:
        # XLA would otherwise turn the reshapes of `values` into a copy, and a very slow one.
        values = computed_once(values)
    slices = jnp.expand_dims(values, range(1, 2 + array.ndim - values.ndim))
    axes = lax.ScatterDimensionNumbers(tuple(range(1, slices.ndim)), (), tuple(range(len(index))))
    return scatter(array, starts, slices, axes, mode="drop")


def entry_of(outer: Array, inner: Array, inner_size: int) -> Array:
    """An entry of two axes as one flat index, which XLA reads and writes through faster."""
    outer, inner = jnp.broadcast_arrays(outer, inner)
    return outer.astype(jnp.uint32) * inner_size + inner.astype(jnp.uint32)


def prepared_index(table: Array, *index: Array, prefetch: bool) -> tuple[Array, ...]:
    """`index`, for a CPU's `take` of a batch of entries that are unlikely to be in cache."""
    width, word_bytes = table.shape[-1], table.dtype.itemsize
    if table.size * word_bytes <= _CACHE_BYTES:
        return index
    # With the index worked out beforehand, the loop is short, and more of its reads overlap.
    first, *others = lax.optimization_barrier([jnp.uint32(part) for part in index])
    if prefetch and width * word_bytes <= _MAX_PREFETCHED_ENTRY_BYTES:
        first = _after_prefetch(table, first, *others)
    return first, *others


def _after_prefetch(table: Array, first: Array, *others: Array) -> Array:
    """Returns `first`, but only once all those entries are in cache.

    A CPU gather waits for memory one entry at a time. A tight loop that reads one word of each
    cache line lets those waits overlap.
    """
    width, per_line = table.shape[-1], CACHE_LINE_BYTES // table.dtype.itemsize
    positions = list(range(0, width, per_line))
    if per_line % width and width % per_line:
        positions.append(width - 1)  # An unaligned entry may end on one more line.
    touched = jnp.zeros_like(first)
    for position in positions[:_MAX_PREFETCHED_LINES]:
        word = take(table, first, *others, position)
        if word.dtype.itemsize <= 4 or jnp.issubdtype(word.dtype, jnp.integer):
            touched |= as_bits(word).astype(first.dtype)
    # No index has all its bits set, so this is `first`. The compiler cannot know that, and must
    # keep the reads. They get a kernel of their own, so that nothing lengthens their loop.
    touched = lax.optimization_barrier(touched)
    return lax.optimization_barrier(jnp.where(touched & first == _NO_ENTRY, 0, first))


def _gather(array: Array, index: Sequence[Array | int], shape: tuple[int, ...]) -> Array:
    """The slices of `shape`, along the last axes of `array`, that start at `index`."""
    starts, dropped = _stacked(index), array.ndim - len(shape)
    kept = range(starts.ndim - 1, starts.ndim - 1 + len(shape))
    axes = lax.GatherDimensionNumbers(tuple(kept), tuple(range(dropped)), tuple(range(len(index))))
    return lax.gather(array, starts, axes, (1,) * dropped + shape, mode="promise_in_bounds")


def _stacked(index: Sequence[Array | int]) -> Array:
    dtype = jnp.uint32 if len(index) > 1 else None
    return jnp.stack(jnp.broadcast_arrays(*(jnp.asarray(part, dtype) for part in index)), -1)
