"""A fixed number of slots for each env, each holding one pytree."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax

from jaxreplay.pytrees import PyTree, record, static
from jaxreplay.storage.gather import gather, take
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
    envs: int = static()
    slots: int = static()

    @classmethod
    def zeros(cls, item: PyTree, envs: int, slots: int) -> "Ring":
        packing = Packing.of(item)
        return cls(packing.zeros(_order(envs, envs, _padded(envs, slots))), packing, envs, slots)

    def resized(self, slots: int, newest: Array) -> "Ring":
        """Another size of ring, whose last slots hold the items up to each env's `newest`."""
        env, slot = self._grid(slots)
        source = self.behind(take(newest, env), jnp.clip(slots - 1 - slot, 0, self.slots - 1))
        columns = tuple(take(column, *self._at(env, source)) for column in self.columns)
        return dataclasses.replace(self, columns=columns, slots=slots)

    def ahead(self, slot: Array, count: Array) -> Array:
        """The slot `count >= 0` places after `slot`."""
        return lax.rem(slot + count, jnp.int32(self.slots))

    def behind(self, slot: Array, count: Array) -> Array:
        """The slot `0 <= count <= slots` places before `slot`."""
        return jnp.where(slot < count, slot - count + self.slots, slot - count)

    def read(self, env: Array, slot: Array) -> PyTree:
        return self.packing.unpack([take(c, *self._at(env, slot)) for c in self.columns])

    def read_prefetched(self, env: Array, slot: Array) -> PyTree:
        """`read` for the random places of a batch."""
        return self.packing.unpack([gather(c, *self._at(env, slot)) for c in self.columns])

    def read_first(self, env: Array, slot: Array) -> Array:
        """Only an item's first leaf, which must be a scalar."""
        return self.packing.unpack_first(take(self.columns[0], *self._at(env, slot), 0))

    def map_first(self, function: Callable[[Array, Array], Array]) -> "Ring":
        """Replaces every item's first leaf with `function(env, leaf)`."""
        column, *others = self.columns
        leaf = function(self._grid(self.slots)[0], self.packing.unpack_first(column[..., 0]))
        column = column.at[..., 0].set(self.packing.pack_first(leaf))
        return dataclasses.replace(self, columns=(column, *others))

    def write(self, slot: Array, items: PyTree, *, where: Array) -> "Ring":
        """Writes `items[..., env]` to `slot[..., env]`. The slots written must be distinct."""
        env = lax.broadcasted_iota(jnp.int32, slot.shape, slot.ndim - 1)
        # Dropping a write, unlike selecting between old and new, stays in place under vmap.
        slot = jnp.where(where, slot, jnp.iinfo(jnp.int32).max)
        at = self._at(env.ravel(), slot.ravel())
        columns = tuple(
            column.at[at].set(new, mode="drop", wrap_negative_indices=False)
            for column, new in zip(self.columns, self.packing.pack(items, slot.size), strict=True)
        )
        return dataclasses.replace(self, columns=columns)

    def _grid(self, slots: int) -> tuple[Array, Array]:
        """The env and the slot of every place in a column."""
        grid = jnp.indices(_order(self.envs, self.envs, _padded(self.envs, slots)), jnp.int32)
        return _order(self.envs, grid[0], grid[1])

    def _at(self, env: Array, slot: Array) -> tuple[Array, Array]:
        return _order(self.envs, *jnp.broadcast_arrays(env, slot))


def _padded(envs: int, slots: int) -> int:
    # With a stride of many factors of two, all envs would write to the same cache sets.
    return slots + (1 < envs < _TIME_MAJOR_ENVS and slots % 256 == 0)


def _order(envs: int, env: T, slot: T) -> tuple[T, T]:
    return (slot, env) if envs >= _TIME_MAJOR_ENVS else (env, slot)
