"""Frozen dataclasses that are pytrees, and the few tree operations that every layer needs."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
from jax import Array

PyTree: TypeAlias = Any
T = TypeVar("T")


def static(**options: Any) -> Any:
    """Declares a field that fixes shapes, and so is part of the tree's structure."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
def record(cls: type[T]) -> type[T]:
    """Makes a class a frozen dataclass and a pytree."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
def settings(cls: type[T]) -> type[T]:
    """Makes a view or goal strategy a frozen dataclass and a pytree.

    Its `__post_init__` runs only when a user constructs it, and not when `jax.tree.map` or `vmap`
    rebuilds it around arbitrary leaves.
    """
    frozen: Any = dataclasses.dataclass(frozen=True)(cls)
    fixed = [field.name for field in dataclasses.fields(frozen) if field.metadata.get("static")]
    traced = [field.name for field in dataclasses.fields(frozen) if field.name not in fixed]
    keys = [jax.tree_util.GetAttrKey(name) for name in traced]

    def flatten(self: T) -> tuple[list[Any], tuple[Any, ...]]:
        return [getattr(self, n) for n in traced], tuple(getattr(self, n) for n in fixed)

    def flatten_with_keys(self: T) -> tuple[Iterable[Any], tuple[Any, ...]]:
        children, structure = flatten(self)
        return list(zip(keys, children, strict=True)), structure

    def unflatten(structure: tuple[Any, ...], children: Iterable[Any]) -> T:
        self = object.__new__(cls)
        vars(self).update(zip(fixed + traced, (*structure, *children), strict=True))
        return self

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    return cls


def store(self: Any, **fields: Any) -> None:
    """Sets fields of a frozen dataclass, from its `__post_init__`."""
    vars(self).update(fields)


def along_leading_axes(values: Array, leaf: Array) -> Array:
    """Appends axes to `values`, so that it broadcasts against the leading axes of `leaf`."""
    return jnp.expand_dims(values, range(values.ndim, leaf.ndim))


def select(condition: Array, chosen: T, otherwise: T) -> T:
    """`jnp.where` over two trees, with `condition` along their leading axes."""
    return jax.tree.map(
        lambda a, b: jnp.where(along_leading_axes(condition, a), a, b), chosen, otherwise
    )


def zero_unless(condition: Array, tree: T) -> T:
    return select(condition, tree, jax.tree.map(jnp.zeros_like, tree))


def varying_with(inputs: PyTree, carry: T) -> T:
    """`carry`, typed for `shard_map` as differing between devices wherever `inputs` do."""
    for leaf in jax.tree.leaves(inputs):
        carry = select(jnp.zeros_like(leaf, bool, shape=()), carry, carry)
    return carry


def at_least_float32(dtype: Any) -> Any:
    return dtype if dtype.itemsize >= 4 else jnp.dtype(jnp.float32)


def without_weak_type(leaf: Any) -> Array:
    """Python scalars are weakly typed, which would make a batch an unstable scan carry."""
    array = jnp.asarray(leaf)
    return array.astype(array.dtype) if array.weak_type else array


def is_concrete(tree: PyTree) -> bool:
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def map_rows(function: Callable[..., T], shape: tuple[int, ...], *arguments: PyTree) -> T:
    """`vmap` over all the leading axes `shape` at once."""
    flat = jax.tree.map(lambda x: x.reshape(math.prod(shape), *x.shape[len(shape) :]), arguments)
    return jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), jax.vmap(function)(*flat))
