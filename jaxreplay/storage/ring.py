"""A fixed number of slots for each env, each holding one pytree."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax

from jaxreplay.pytrees import PyTree, record, static
from jaxreplay.storage.gather import (
    entry_of,
    gather,
    put,
    take,
    take_word,
)
from jaxreplay.storage.packing import Packing

T = TypeVar("T")

# Reads want an env's steps side by side. From this many envs on, it pays more that one add
# touches few memory pages.
_TIME_MAJOR_ENVS = 512


@record
class Ring:
    columns: tuple[Array, ...]
    """Each has an env axis and a slot axis, in the order of `_order`, and then its width."""
    packing: Packing = static()
    slots: int = static()
    env_axis: int = static()

    @classmethod
    def zeros(cls, item: PyTree, envs: int, slots: int) -> "Ring":
        ring = cls((), Packing.of(item), slots, env_axis=int(envs >= _TIME_MAJOR_ENVS))
        return dataclasses.replace(ring, columns=ring.packing.zeros(ring._shape(envs)))

    @property
    def item_bytes(self) -> int:
        return sum(column.shape[-1] * column.dtype.itemsize for column in self.columns)

    def resized(self, slots: int, newest: Array) -> "Ring":
        """Another size of ring, whose last slots hold the items up to each env's `newest`."""
        ring = dataclasses.replace(self, slots=slots)
        env, slot = self._order(*jnp.indices(ring._shape(len(newest)), jnp.int32))
        source = self.behind(take(newest, env), jnp.clip(slots - 1 - slot, 0, self.slots - 1))
        columns = tuple(take(table, self._entry(env, source)) for table in self._tables)
        return dataclasses.replace(ring, columns=columns)

    def ahead(self, slot: Array, count: Array) -> Array:
        """The slot `count >= 0` places after `slot`."""
        return lax.rem(slot + count, jnp.int32(self.slots))

    def behind(self, slot: Array, count: Array) -> Array:
        """The slot `0 <= count <= slots` places before `slot`."""
        return jnp.where(slot < count, slot - count + self.slots, slot - count)

    def read(self, env: Array, slot: Array) -> PyTree:
        return self.packing.unpack([take(t, self._entry(env, slot)) for t in self._tables])

    def read_prefetched(self, env: Array, slot: Array) -> PyTree:
        """`read` for the random places of a batch."""
        return self.packing.unpack([gather(t, self._entry(env, slot)) for t in self._tables])

    def read_first(self, env: Array, slot: Array) -> Array:
        """Only an item's first leaf, which must be a scalar."""
        return self.packing.unpack_first(take_word(self._tables[0], self._entry(env, slot), 0))

    def map_first(self, function: Callable[[Array, Array], Array]) -> "Ring":
        """Replaces every item's first leaf with `function(env, leaf)`."""
        column, *others = self.columns
        env = lax.broadcasted_iota(jnp.int32, column.shape[:2], self.env_axis)
        leaf = function(env, self.packing.unpack_first(column[..., 0]))
        column = column.at[..., 0].set(self.packing.pack_first(leaf))
        return dataclasses.replace(self, columns=(column, *others))

    def write(self, slot: Array, items: PyTree, *, where: Array) -> "Ring":
        """Writes `items[..., env]` to `slot[..., env]`. The slots written must be distinct."""
        env = lax.broadcasted_iota(jnp.int32, slot.shape, slot.ndim - 1)
        packed = zip(self.columns, self.packing.pack(items, slot.size), strict=True)
        columns = tuple(put(old, self._entry(env, slot), new, where=where) for old, new in packed)
        return dataclasses.replace(self, columns=columns)

    def overwrite(
        self, env: Array, slot: Array, leaves: Sequence[Array | None], *, where: Array
    ) -> "Ring":
        """Replaces the last `leaves` of the items there, except those that are None."""
        columns = list(self.columns)
        for position, values in enumerate(leaves, len(self.packing.leaves) - len(leaves)):
            if values is not None:
                i, start, words = self.packing.pack_leaf(position, values, len(slot))
                columns[i] = put(
                    columns[i], self._entry(env, slot), words, where=where, start=start
                )
        return dataclasses.replace(self, columns=tuple(columns))

    @property
    def _tables(self) -> list[Array]:
        return [lax.collapse(column, 0, -1) for column in self.columns]

    def _shape(self, envs: int) -> tuple[int, int]:
        # With a stride of many factors of two, all envs would write to the same cache sets.
        return self._order(envs, self.slots + (self.env_axis == 0 and self.slots % 256 == 0))

    def _order(self, env: T, slot: T) -> tuple[T, T]:
        return (slot, env) if self.env_axis else (env, slot)

    def _entry(self, env: Array, slot: Array) -> Array:
        """In a stack of rings, `env` counts through the envs of them all."""
        env, slot = jnp.broadcast_arrays(env, slot)
        *stack, outer, inner, _ = self.columns[0].shape
        if stack and self.env_axis:
            env, slot = env % inner, env // inner * outer + slot
        return entry_of(*self._order(env, slot), inner)
