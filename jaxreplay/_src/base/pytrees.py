"""Frozen dataclasses that are pytrees, and the few tree operations that every layer needs."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any, Self, dataclass_transform

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import GetAttrKey

type PyTree = Any


def static(**options: Any) -> Any:
    """Declares a field of a view or strategy that fixes shapes, and so cannot be traced.

    Args:
        **options: For `dataclasses.field`, such as `default`.

    Returns:
        The field.

    Examples:
        >>> import jax, jaxreplay as jrp
        >>> @jrp.settings
        ... class Window:
        ...     length: int = jrp.static(default=4)
        >>> jax.tree.leaves(Window())
        []
    """
    return dataclasses.field(metadata={"static": True}, **options)


def saved_as(name: str) -> Any:
    """Declares a field that checkpoints know by another name, which must never change."""
    return dataclasses.field(metadata={"saved_as": name})


class Replaceable:
    def replace(self, **changes: Any) -> Self:
        """A copy with new values in some fields, as `dataclasses.replace` makes it."""
        instance: Any = self
        return dataclasses.replace(instance, **changes)


@dataclass_transform(frozen_default=True, field_specifiers=(static, saved_as, dataclasses.field))
def record[T](cls: type[T]) -> type[T]:
    """Makes a class a frozen dataclass and a pytree."""
    frozen: Any = dataclasses.dataclass(frozen=True)(cls)
    if any("saved_as" in field.metadata for field in dataclasses.fields(frozen)):
        return _register(frozen)
    return jax.tree_util.register_dataclass(frozen)


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
def settings[T](cls: type[T]) -> type[T]:
    """Makes a view or goal strategy a frozen dataclass and a pytree.

    Its `__post_init__` runs only when a user constructs it, and not when `jax.tree.map` or `vmap`
    rebuilds it around arbitrary leaves.

    Args:
        cls: A class with annotated fields. Those not declared with `static` may be traced.

    Returns:
        The same class.

    Examples:
        >>> import jax, jaxreplay as jrp
        >>> @jrp.settings
        ... class Scaled:
        ...     scale: float
        >>> jax.tree.map(lambda leaf: 2 * leaf, Scaled(1.5))
        Scaled(scale=3.0)
    """
    return _register(dataclasses.dataclass(frozen=True)(cls))


def _register(cls: Any) -> Any:
    """Like `register_dataclass`, but it honours `saved_as` and rebuilds without `__init__`."""
    fields = dataclasses.fields(cls)
    fixed = [field.name for field in fields if field.metadata.get("static")]
    traced = [field for field in fields if field.name not in fixed]
    names = [field.name for field in traced]
    keys = [GetAttrKey(field.metadata.get("saved_as", field.name)) for field in traced]

    def flatten(self: Any) -> tuple[list[Any], tuple[Any, ...]]:
        value_of = vars(self).__getitem__
        return list(map(value_of, names)), tuple(map(value_of, fixed))

    def flatten_with_keys(self: Any) -> tuple[Iterable[Any], tuple[Any, ...]]:
        children, structure = flatten(self)
        return list(zip(keys, children, strict=True)), structure

    def unflatten(structure: tuple[Any, ...], children: Iterable[Any]) -> Any:
        self = object.__new__(cls)
        vars(self).update(zip(fixed + names, (*structure, *children), strict=True))
        return self

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    return cls


def store(self: Any, **fields: Any) -> None:
    """Sets fields of a frozen dataclass, from its `__post_init__`."""
    vars(self).update(fields)


def along_leading_axes(values: Array, leaf: Array) -> Array:
    """Appends axes to `values`, so that it broadcasts against the leading axes of `leaf`."""
    return jnp.expand_dims(values, range(values.ndim, leaf.ndim))


def select[T](condition: Array, chosen: T, otherwise: T) -> T:
    """`jnp.where` over two trees, with `condition` along their leading axes."""
    return jax.tree.map(
        lambda a, b: jnp.where(along_leading_axes(condition, a), a, b), chosen, otherwise
    )


def zero_unless[T](condition: Array, tree: T) -> T:
    """`tree` with zeros where `condition`, along its leading axes, is false."""
    return select(condition, tree, jax.tree.map(jnp.zeros_like, tree))


def varying_with[T](inputs: PyTree, carry: T) -> T:
    """`carry` with the same values, typed as differing between devices wherever `inputs` do.

    Inside a user's `shard_map`, a loop's carry must have that type from the start. Selecting by a
    flag that is derived from each input passes the type on, without naming the mesh's axes.
    """
    for leaf in jax.tree.leaves(inputs):
        carry = select(jnp.zeros_like(leaf, bool, shape=()), carry, carry)
    return carry


def at_least_float32(dtype: Any) -> Any:
    return dtype if dtype.itemsize >= 4 else jnp.dtype(jnp.float32)


def without_weak_type(leaf: Any) -> Array:
    """Python scalars are weakly typed, which would make a batch an unstable scan carry."""
    array = jnp.asarray(leaf)
    return array.astype(array.dtype) if getattr(array, "weak_type", False) else array


def is_concrete(tree: PyTree) -> bool:
    """Whether no leaf is being traced, so that Python can look at the values."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def map_rows[T](function: Callable[..., T], shape: tuple[int, ...], *arguments: PyTree) -> T:
    """`vmap` over all the leading axes `shape` at once."""
    flat = jax.tree.map(lambda x: x.reshape(math.prod(shape), *x.shape[len(shape) :]), arguments)
    return jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), jax.vmap(function)(*flat))
