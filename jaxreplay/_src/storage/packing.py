"""Packs the leaves of a pytree side by side, so that reading one item touches few cache lines."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._src.base.pytrees import PyTree

# A larger leaf fills its cache lines alone, and gets a column of its own.
_MAX_SHARED_BYTES = 512


class _Column(NamedTuple):
    dtype: Any
    leaves: list[int]


@dataclasses.dataclass(frozen=True)
class Packing:
    """Maps a pytree to and from a few flat columns, bit for bit."""

    treedef: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def of(cls, item: PyTree) -> "Packing":
        leaves, treedef = jax.tree.flatten(item)
        return cls(treedef, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves))

    @functools.cached_property
    def _columns(self) -> list[_Column]:
        groups = defaultdict(list)
        for position, leaf in enumerate(self.leaves):
            is_large = leaf.size * leaf.dtype.itemsize > _MAX_SHARED_BYTES
            groups[_bits_dtype(leaf.dtype), position if is_large else None].append(position)
        columns = []
        for (bits, _), positions in groups.items():
            # A bit-cast costs a pass over the data, which plain float32 can do without.
            is_float32 = all(self.leaves[i].dtype == jnp.float32 for i in positions)
            columns.append(_Column(jnp.dtype(jnp.float32) if is_float32 else bits, positions))
        return columns

    def zeros(self, shape: tuple[int, ...]) -> tuple[Array, ...]:
        """Gives columns of shape `[*shape, width]`."""
        return tuple(
            jnp.zeros((*shape, sum(self.leaves[i].size for i in leaves)), dtype)
            for dtype, leaves in self._columns
        )

    def pack(self, items: PyTree, count: int) -> tuple[Array, ...]:
        """Gives columns of shape `[count, width]` for that many items."""
        values = jax.tree.leaves(items)
        return tuple(
            jnp.hstack(
                [_reinterpret(values[i], dtype).reshape(count, self.leaves[i].size) for i in leaves]
            )
            for dtype, leaves in self._columns
        )

    def unpack(self, columns: Sequence[Array]) -> PyTree:
        values = {}
        for column, (_, positions) in zip(columns, self._columns, strict=True):
            start = 0
            for position in positions:
                leaf = self.leaves[position]
                flat = _reinterpret(column[..., start : start + leaf.size], leaf.dtype)
                values[position] = flat.reshape(column.shape[:-1] + leaf.shape)
                start += leaf.size
        return self.treedef.unflatten(values[i] for i in range(len(values)))

    def pack_leaf(self, position: int, values: Array, count: int) -> tuple[int, int, Array]:
        """The column of one leaf, where it starts there, and its `[count, size]` words."""
        column = next(i for i, c in enumerate(self._columns) if position in c.leaves)
        dtype, leaves = self._columns[column]
        start = sum(self.leaves[i].size for i in leaves if i < position)
        return column, start, _reinterpret(values, dtype).reshape(count, self.leaves[position].size)

    def pack_first(self, leaf: Array) -> Array:
        return _reinterpret(leaf, self._columns[0].dtype)

    def unpack_first(self, word: Array) -> Array:
        """The first leaf, a scalar, from the first word of the first column."""
        return _reinterpret(word, self.leaves[0].dtype)


def as_bits(values: Array) -> Array:
    """Real numbers, booleans and keys as unsigned integers; complex numbers as they are."""
    if is_key(values.dtype):
        return jax.random.key_data(values)
    return _reinterpret(values, _bits_dtype(values.dtype))


def from_bits(bits: Array, dtype: Any) -> Array:
    return (
        jax.random.wrap_key_data(bits, dtype=dtype) if is_key(dtype) else _reinterpret(bits, dtype)
    )


def is_key(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jax.dtypes.prng_key)


def _bits_dtype(dtype: Any) -> Any:
    """Unsigned integers of the same width. XLA would widen a whole bfloat16 column to write it."""
    if dtype == jnp.bool_:
        return jnp.dtype(jnp.uint8)
    if jnp.issubdtype(dtype, jnp.floating) or jnp.issubdtype(dtype, jnp.integer):
        return jnp.dtype(f"uint{jax.dtypes.itemsize_bits(dtype)}")
    return dtype


def _reinterpret(values: Array, dtype: Any) -> Array:
    if values.dtype == dtype:
        return values
    if jnp.bool_ in (values.dtype, dtype):
        return values.astype(dtype)
    return lax.bitcast_convert_type(values, dtype)
