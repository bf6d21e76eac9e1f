"""A fixed number of slots for each env, each holding one pytree."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._src.base.compiler import VECTORIZED_WIDTHS, computed_once, vectorized
from jaxreplay._src.base.gather import (
    CACHE_LINE_BYTES,
    dropped_unless,
    entry_of,
    prepared_index,
    put,
    take,
    take_part,
)
from jaxreplay._src.base.pytrees import PyTree, Replaceable, record, static
from jaxreplay._src.storage.packing import Packing

# Reads want an env's steps side by side. From this many envs on, it pays more that one add
# touches few memory pages.
_TIME_MAJOR_ENVS = 512
# Envs that lie a multiple of this apart would all write to the same cache sets, so they get a gap.
_PADDED_MULTIPLE = 256
# In a larger batch, the first rows would leave the cache again before they are read.
MAX_PREFETCHED_ROWS = 2**14
# This many rows lie on more pages than the TLB holds, so each pass over them waits for memory.
_MANY_ROWS = 2**11

type _Arrays = tuple[Array, ...]


@record
class Ring(Replaceable):
    """Knows nothing of which slots are in use; the caller keeps track of the newest."""

    columns: tuple[Array, ...]
    """Each is `[envs * stride, width]`, or if time-major `[slots, envs, width]`."""
    packing: Packing = static()
    slots: int = static()
    time_major: bool = static()
    batch_rows: int = static(default=1)
    """How many rows are being read at once, which decides how; see `for_batch`."""

    @classmethod
    def zeros(cls, item: PyTree, envs: int, slots: int) -> Ring:
        ring = cls((), Packing.of(item), slots, time_major=envs >= _TIME_MAJOR_ENVS)
        return ring.replace(columns=ring.packing.zeros(ring._shape(envs)))

    @property
    def env_axis(self) -> int:
        return int(self.time_major)

    @property
    def item_bytes(self) -> int:
        return sum(column.shape[-1] * column.dtype.itemsize for column in self.columns)

    @property
    def resembles_smaller(self) -> bool:
        """Whether a ring with one slot less is padded to arrays of the same shapes."""
        return not self.time_major and self.slots > 1 and self.slots % _PADDED_MULTIPLE == 1

    def resized(self, slots: int, newest: Array) -> Ring:
        """Another size of ring, whose last slots hold the items up to each env's `newest`."""
        ring = self.replace(slots=slots)
        env, slot = ring._grid(ring._shape(len(newest)))
        source = self.behind(take(newest, env), jnp.clip(slots - 1 - slot, 0, self.slots - 1))
        columns = tuple(take(column, *self._index(env, source)) for column in self.columns)
        return ring.replace(columns=columns)

    def ahead(self, slot: Array, count: Array, at_most: int) -> Array:
        """The slot `0 <= count <= at_most` places after `slot`."""
        if at_most > self.slots:
            return lax.rem(slot + count, jnp.int32(self.slots))
        # Several times quicker than a division.
        return self.behind(slot, self.slots - count)

    def behind(self, slot: Array, count: Array) -> Array:
        """The slot `0 <= count <= slots` places before `slot`."""
        return jnp.where(slot < count, slot - count + self.slots, slot - count)

    def read(self, env: Array, slot: Array) -> PyTree:
        entries = self._access(env, slot, lambda columns, at: [take(c, *at) for c in columns])
        spans = self.packing.spans
        return self.packing.unpack([entries[i][..., at : at + size] for i, at, size in spans])

    @jax.jit(static_argnames="prefetch")  # A view reads many times, and this is traced once.
    def read_at_random(self, env: Array, slot: Array, *, prefetch: bool = True) -> PyTree:
        """`read` for one row of a batch, under `vmap`."""
        # A row's window of neighbouring slots is quicker to read without a prefetch.
        prefetch = prefetch and self.batch_rows <= MAX_PREFETCHED_ROWS and not slot.ndim

        # A CPU fuses a leaf's own gather into what uses it, but would first copy a whole entry.
        def leaf_by_leaf() -> PyTree:
            columns, index = self._flattened(env, slot)
            ready = [
                prepared_index(column, *index, prefetch=prefetch and not self._is_vectorized(i))
                for i, column in enumerate(columns)
            ]
            words = []
            for (i, at, size), leaf in zip(self.packing.spans, self.packing.leaves, strict=True):
                flat = take_part(columns[i], ready[i], at, size, whole=self._reads_whole(i))
                # More axes make nested loops, which `vectorized` would only slow down.
                words.append(vectorized(flat) if leaf.ndim == 1 else flat)
            return self.packing.unpack(words)

        return lax.platform_dependent(cpu=leaf_by_leaf, default=lambda: self.read(env, slot))

    def read_first(self, env: Array, slot: Array) -> Array:
        """Only an item's first leaf, which must be a scalar."""
        if self._reads_whole(0):  # XLA then merges this read with that of the other leaves.
            return computed_once(jax.tree.leaves(self.read_at_random(env, slot, prefetch=False))[0])
        word = self._access(env, slot, lambda columns, at: take(columns[0], *computed_once(at), 0))
        return self.packing.unpack_first(computed_once(word))

    def map_first(self, function: Callable[[Array, Array], Array]) -> Ring:
        """Replaces every item's first leaf with `function(env, leaf)`."""
        column, *others = self.columns
        leaf = function(self._grid(column.shape[:-1])[0], self.packing.unpack_first(column[..., 0]))
        column = column.at[..., 0].set(self.packing.pack_first(leaf))
        return self.replace(columns=(column, *others))

    def targets(self, slot: Array, *, where: Array) -> Array:
        """The entries at `slot[..., env]`, for `write`, which skips those not `where`."""
        env = lax.broadcasted_iota(jnp.int32, slot.shape, slot.ndim - 1)
        return dropped_unless(where, self._flattened(env, slot)[1][0] if self.columns else 0)

    def write(self, targets: Array, items: PyTree) -> Ring:
        """Writes `items[..., env]` to their `targets`, which must be distinct unless skipped."""

        def flat(column: Array, new: Array) -> Array:
            return put(lax.collapse(column, 0, -1), [targets], new).reshape(column.shape)

        def as_stored(column: Array, new: Array) -> Array:
            return put(column, jnp.divmod(targets, column.shape[1]), new)

        def written(column: Array, new: Array) -> Array:
            if not self.time_major:
                return put(column, [targets], new)
            return lax.platform_dependent(column, new, cpu=flat, default=as_stored)

        pairs = zip(self.columns, self.packing.pack(items, targets.size), strict=True)
        return self.replace(columns=tuple(written(*pair) for pair in pairs))

    def write_all(self, *writes: tuple[Array, PyTree]) -> Ring:
        """`write` for each `(targets, items)`."""

        def apart() -> Ring:
            return functools.reduce(lambda ring, write: ring.write(*write), writes, self)

        def together() -> Ring:
            return self.write(*jax.tree.map(lambda *parts: jnp.concatenate(parts), *writes))

        # Joining saves a GPU a launch, and costs a CPU a copy. `put` copies a lone item anyway.
        is_lone = writes[0][0].size == 1
        return together() if is_lone else lax.platform_dependent(cpu=apart, default=together)

    def overwrite(
        self, env: Array, slot: Array, leaves: Sequence[Array | None], first: int, *, where: Array
    ) -> Ring:
        """Replaces the leaves of the items there from number `first` on, but for those of None."""
        columns = list(self.columns)
        for number, values in enumerate(leaves, first):
            if values is not None:
                i, start, _ = self.packing.spans[number]
                words = self.packing.pack_leaf(number, values, len(slot))
                entry, *rest = self._index(env, slot)
                columns[i] = put(columns[i], (dropped_unless(where, entry), *rest, start), words)
        return self.replace(columns=tuple(columns))

    @property
    def _stride(self) -> int:
        """How many entries of a column lie between the first slots of two envs."""
        return self.slots + (self.slots % _PADDED_MULTIPLE == 0)

    def _reads_whole(self, number: int) -> bool:
        """Whether copying a column's entries costs less than going back to them for each leaf."""
        column = self.columns[number]
        is_narrow = column.shape[-1] * column.dtype.itemsize <= CACHE_LINE_BYTES
        return is_narrow and self.batch_rows >= _MANY_ROWS

    def _is_vectorized(self, number: int) -> bool:
        """Whether a column has a vectorized leaf, whose loop is short enough with no prefetch."""
        sizes = [span.size for span in self.packing.spans if span.column == number]
        return max(sizes) in VECTORIZED_WIDTHS and sum(sizes) in VECTORIZED_WIDTHS

    def _shape(self, envs: int) -> tuple[int, ...]:
        return (self.slots, envs) if self.time_major else (envs * self._stride,)

    def _grid(self, shape: tuple[int, ...]) -> tuple[Array, Array]:
        """The env and the slot of every entry of a column."""
        entry = jnp.indices(shape, jnp.uint32)
        env, slot = entry[::-1] if self.time_major else jnp.divmod(entry[0], self._stride)
        return env.astype(jnp.int32), slot.astype(jnp.int32)

    def _access[T](self, env: Array, slot: Array, use: Callable[[_Arrays, _Arrays], T]) -> T:
        """`use(columns, index)`, flattened on a CPU. Elsewhere a reshape might copy a column."""

        def as_stored() -> T:
            return use(self.columns, self._index(env, slot))

        if not self.time_major:
            return as_stored()
        return lax.platform_dependent(
            cpu=lambda: use(*self._flattened(env, slot)), default=as_stored
        )

    def _flattened(self, env: Array, slot: Array) -> tuple[_Arrays, _Arrays]:
        """The columns and an index into them, with one axis for slots and envs together."""
        if not (self.time_major and self.columns):
            return self.columns, self._index(env, slot)
        *ring, slot, env = self._index(env, slot)
        entry = entry_of(slot, env, self.columns[0].shape[-2])
        return tuple(lax.collapse(column, -3, -1) for column in self.columns), (*ring, entry)

    def _index(self, env: Array, slot: Array) -> _Arrays:
        """The entry of a column for this slot. In a stack of rings, `env` counts through all."""
        if not self.columns:
            return ()
        shape = self.columns[0].shape[:-1]
        stack, envs = (
            shape[: -1 - self.time_major],
            shape[-1] // (1 if self.time_major else self._stride),
        )
        *ring, env = jnp.unravel_index(env, (*stack, envs)) if stack else (env,)
        if self.time_major:
            return *ring, *jnp.broadcast_arrays(slot, env)
        return *ring, entry_of(env, slot, self._stride)
