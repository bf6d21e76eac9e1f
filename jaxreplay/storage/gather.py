"""Random reads from a column. This is where sampling spends its time."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay.storage.packing import as_bits

T = TypeVar("T")

_ROWS = "jaxreplay_rows"
_CACHE_BYTES = 2**19
_CACHE_LINE_BYTES = 64
# Past this many lines of one item, the processor's own prefetcher has taken over.
_MAX_PREFETCHED_LINES = 8


def map_rows(read_row: Callable[..., T], shape: tuple[int, ...], *arguments: Any) -> T:
    """`vmap` over the leading `shape` of the arguments. `gather` runs inside this."""
    flat = jax.tree.map(lambda x: x.reshape(math.prod(shape), *x.shape[len(shape) :]), arguments)
    rows = jax.vmap(read_row, axis_name=_ROWS)(*flat)
    return jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), rows)


def take(array: Array, *index: Array | int) -> Array:
    """`array[index]` without the bounds handling, which costs as much as a small read."""
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def gather(column: Array, outer: Array, inner: Array) -> Array:
    """`take` for one row of `map_rows`, at places that are unlikely to be in cache."""
    if column.size * column.dtype.itemsize > _CACHE_BYTES:
        inner = lax.platform_dependent(
            cpu=lambda: inner + _zero_after_prefetch(column, outer, inner), default=lambda: inner
        )
    return take(column, outer, inner)


def _zero_after_prefetch(column: Array, outer: Array, inner: Array) -> Array:
    """Zero, but only once the items of all rows are in cache.

    A CPU gather waits for memory one row at a time. A tight loop that reads one word of each
    cache line lets those waits overlap.
    """
    width = column.shape[-1]
    line_starts = range(0, width, _CACHE_LINE_BYTES // column.dtype.itemsize)
    touched = jnp.zeros(inner.shape, jnp.int32)
    for position in sorted({*line_starts, width - 1})[:_MAX_PREFETCHED_LINES]:
        word = as_bits(take(column, outer, inner, position))
        if jnp.issubdtype(word.dtype, jnp.integer):
            touched |= word.astype(jnp.int32)
    # The reduction keeps that loop apart from the gather. An index's sign bit is zero,
    # but the compiler cannot know that.
    return (lax.pmax(touched.min(initial=0), _ROWS) & inner) >> 31
