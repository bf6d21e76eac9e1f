"""Packs the leaves of a pytree side by side, so that reading one item touches few cache lines."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._src.base.bits import bits_dtype, reinterpret
from jaxreplay._src.base.pytrees import PyTree

# A larger leaf fills its cache lines alone, and gets a column of its own.
_MAX_SHARED_BYTES = 512


class _Column(NamedTuple):
    dtype: Any
    leaves: list[int]
    """The numbers of the leaves that lie side by side in it."""


class Span(NamedTuple):
    """The words of one leaf within an entry of a column."""

    column: int
    start: int
    size: int


@dataclasses.dataclass(frozen=True)
class Packing:
    """Maps a pytree to and from a few flat columns, bit for bit."""

    treedef: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def of(cls, item: PyTree) -> Packing:
        leaves, treedef = jax.tree.flatten(item)
        return cls(treedef, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves))

    @functools.cached_property
    def _columns(self) -> list[_Column]:
        groups = defaultdict(list)
        for number, leaf in enumerate(self.leaves):
            is_large = leaf.size * leaf.dtype.itemsize > _MAX_SHARED_BYTES
            groups[bits_dtype(leaf.dtype), number if is_large else None].append(number)
        columns = []
        for (bits, _), numbers in groups.items():
            # A bit-cast costs a pass over the data, which plain float32 can do without.
            is_float32 = all(self.leaves[i].dtype == jnp.float32 for i in numbers)
            columns.append(_Column(jnp.dtype(jnp.float32) if is_float32 else bits, numbers))
        return columns

    @functools.cached_property
    def spans(self) -> list[Span]:
        spans = {}
        for column, (_, numbers) in enumerate(self._columns):
            start = 0
            for number in numbers:
                spans[number] = Span(column, start, self.leaves[number].size)
                start += self.leaves[number].size
        return [spans[number] for number in range(len(spans))]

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
                [reinterpret(values[i], dtype).reshape(count, self.leaves[i].size) for i in leaves]
            )
            for dtype, leaves in self._columns
        )

    def unpack(self, words: Sequence[Array]) -> PyTree:
        """The items whose leaves have these `[..., size]` words."""
        return self.treedef.unflatten(
            reinterpret(flat, leaf.dtype).reshape(flat.shape[:-1] + leaf.shape)
            for flat, leaf in zip(words, self.leaves, strict=True)
        )

    def pack_leaf(self, number: int, values: Array, count: int) -> Array:
        """The `[count, size]` words of one leaf."""
        column, _, size = self.spans[number]
        return reinterpret(values, self._columns[column].dtype).reshape(count, size)

    def pack_first(self, leaf: Array) -> Array:
        """The first leaf, a scalar, as the first word of the first column."""
        return reinterpret(leaf, self._columns[0].dtype)

    def unpack_first(self, word: Array) -> Array:
        """The first leaf, a scalar, from the first word of the first column."""
        return reinterpret(word, self.leaves[0].dtype)
