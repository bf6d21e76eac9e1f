"""Envs split over a mesh axis. Each shard runs the ordinary code on its own envs."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxreplay._src.base.arguments import check_type
from jaxreplay._src.base.bits import as_bits, from_bits
from jaxreplay._src.base.pytrees import PyTree, zero_unless
from jaxreplay._src.storage.ring import Ring


@dataclasses.dataclass(frozen=True)
class Shards:
    """Without a sharding there is one shard, and every method here is a plain call.

    A store is a tree of rings, of arrays that lead with an env axis, and of scalars. If it has a
    `stack_shape`, those axes come first in each.
    """

    sharding: NamedSharding | None = None

    @property
    def count(self) -> int:
        if self.sharding is None:
            return 1
        return math.prod(self.sharding.mesh.shape[name] for name in self._names)

    @property
    def index(self) -> Any:
        """Which shard this is. Like the next four, it is for the functions that are run here."""
        return 0 if self.sharding is None else lax.axis_index(self._names)

    def sum(self, values: Array) -> Array:
        return values if self.sharding is None else lax.psum(values, self._names)

    def max(self, values: Array) -> Array:
        return values if self.sharding is None else lax.pmax(values, self._names)

    def join[T](self, parts: T, axis: int = 0) -> T:
        """The `parts` of all shards, end to end."""
        if self.sharding is None:
            return parts
        return lax.all_gather(parts, self._names, axis=axis, tiled=True)

    def of_owner[T](self, owner: Array, rows: T) -> T:
        """Each row as the shard `owner` has it, bit for bit."""
        if self.sharding is None or not owner.size:
            return rows
        mine = jnp.maximum(owner, 0) == self.index
        return jax.tree.map(
            lambda x: from_bits(self.sum(zero_unless(mine, as_bits(x))), x.dtype), rows
        )

    def create[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """The store `function(*arguments)`, of which no device ever holds more than its part."""
        if self.sharding is None:
            return function(*arguments)
        shardings = self._named(self._specs(jax.eval_shape(function, *arguments)))
        return jax.jit(function, out_shardings=shardings)(*arguments)

    def put[T](self, store: T) -> T:
        """A store of NumPy arrays, which every process must have, on the devices."""
        if self.sharding is None:
            return jax.tree.map(jnp.array, store)
        return jax.tree.map(
            lambda x, sharding: jax.make_array_from_callback(x.shape, sharding, x.__getitem__),
            store,
            jax.tree.broadcast(self._named(self._specs(store)), store),
        )

    def read[T](
        self,
        function: Callable[..., T],
        store: PyTree,
        *shared: Any,
        axis: int | None,
        split: tuple[Any, ...] = (),
    ) -> T:
        """`function(store, *shared, *split)` on each shard, with the results joined along `axis`.

        Each shard gets its part of `split` along that axis. With no axis, all shards must agree.
        """
        arguments = [(store, self._specs(store)), *((x, self._along(None)) for x in shared)]
        arguments += [(x, self._along(axis)) for x in split]
        return self._map(function, arguments, self._along(axis))

    def write[T](
        self,
        function: Callable[..., T],
        store: T,
        *given: Any,
        axis: int | None = None,
        like: T | None = None,
    ) -> T:
        """The store `function(store, *given)`, which is built as `store` is, or else as `like`.

        With `axis`, each shard gets its part of `given`.
        """
        arguments = [(store, self._specs(store)), *((x, self._along(axis)) for x in given)]
        return self._map(function, arguments, self._specs(store if like is None else like))

    def read_rows[T](
        self, function: Callable[..., T], store: PyTree, owner: Array, rows: PyTree, *shared: Any
    ) -> T:
        """`function(store, rows, *shared)`, with each row's result from the shard `owner`.

        An owner of -1 means any. Rows and results lead with the axes of `owner`, and are split
        along the last one if it divides. They cross between shards only if one is on another's.
        """
        if self.sharding is None:
            return function(store, rows, *shared)
        divides = owner.ndim and owner.size and owner.shape[-1] % self.count == 0
        axis = owner.ndim - 1 if divides else None

        def on_shard(store: PyTree, split: tuple[Array, PyTree], *shared: Any) -> T:
            owner, rows = split
            if axis is None:
                return self.of_owner(owner, function(store, rows, *shared))

            def exchange() -> T:
                (all_owners, all_rows), size = self.join(split, axis), owner.shape[-1]
                return jax.tree.map(
                    lambda x: lax.dynamic_slice_in_dim(x, self.index * size, size, axis),
                    self.of_owner(all_owners, function(store, all_rows, *shared)),
                )

            strays = self.sum(((owner >= 0) & (owner != self.index)).sum(dtype=jnp.int32))
            return lax.cond(strays > 0, exchange, lambda: function(store, rows, *shared))

        arguments = [(store, self._specs(store)), ((owner, rows), self._along(axis))]
        arguments += [(x, self._along(None)) for x in shared]
        return self._map(on_shard, arguments, self._along(axis))

    def _map[T](self, function: Callable[..., T], arguments: list[tuple[Any, Any]], out: Any) -> T:
        values, specs = zip(*arguments, strict=True)
        if self.sharding is None:
            return function(*values)
        mapped = jax.shard_map(
            function, mesh=self.sharding.mesh, in_specs=specs, out_specs=out, check_vma=False
        )
        explicit = self.sharding.mesh.explicit_axes
        if explicit:
            # Along Auto axes, shard_map moves its arguments itself.
            names = tuple(name for name in self._names if name in explicit) or None
            moves = jax.tree.map(lambda spec: PartitionSpec(*(x and names for x in spec)), specs)
            values = jax.reshard(values, self._named(moves))
        return mapped(*values)

    @property
    def _names(self) -> tuple[str, ...]:
        return tuple(jax.tree.leaves(self.sharding and self.sharding.spec[0]))

    def _along(self, axis: int | None) -> PartitionSpec:
        return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, self._names)

    def _specs(self, store: PyTree) -> PyTree:
        stack = len(getattr(store, "stack_shape", ()))

        def spec(part: Any) -> PartitionSpec:
            if isinstance(part, Ring):
                return self._along(stack + part.env_axis)
            return self._along(stack if part.ndim > stack else None)

        return jax.tree.map(spec, store, is_leaf=lambda part: isinstance(part, Ring))

    def _named(self, specs: PyTree) -> PyTree:
        sharding: Any = self.sharding
        return jax.tree.map(lambda spec: sharding.update(spec=spec), specs)


def shards_for(sharding: Any, num_envs: int | None) -> Shards:
    if sharding is None:
        return Shards()
    remedy = 'Pass NamedSharding(mesh, PartitionSpec("data")), with the axis to split envs over.'
    check_type("sharding", sharding, NamedSharding, remedy)
    name, *others = sharding.spec or [None]
    if not name or any(others):
        raise ValueError(f"sharding must split one axis, the first, got {sharding.spec}. {remedy}")
    shards = Shards(sharding.update(spec=PartitionSpec(name)))
    if num_envs is None or num_envs % shards.count:
        raise ValueError(
            f"num_envs must be a multiple of the {shards.count} shards along {name!r}, since each "
            f"env lives on one of them; got {num_envs}."
        )
    return shards


@contextlib.contextmanager
def with_auto_axes[T](stack: T) -> Iterator[T]:
    """A stack of stores that is split over Explicit axes, as one that plain indexing can read."""
    sharding = getattr(jax.tree.leaves(stack)[0], "sharding", None)
    if not isinstance(sharding, NamedSharding) or not sharding.mesh.explicit_axes:
        yield stack
        return
    mesh = sharding.mesh.update(axis_types=(AxisType.Auto,) * len(sharding.mesh.axis_names))
    with jax.set_mesh(mesh):
        yield jax.tree.map(lambda x: jax.device_put(x, x.sharding.spec), stack)
