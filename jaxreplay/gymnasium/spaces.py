"""Gymnasium's spaces as pytrees, and their values as arrays that are ready to store."""

import functools
import operator
from typing import Any, NamedTuple

import jax
import numpy as np
from gymnasium import Space, spaces

from jaxreplay.episodes.casting import as_array, cast
from jaxreplay.pytrees import PyTree


class Leaf(NamedTuple):
    """One array within an env's values."""

    name: str
    shape: tuple[int, ...]
    dtype: Any
    keys: tuple[Any, ...] = ()
    frame_axis: int | None = None

    def read(self, value: Any, axes: tuple[int, ...]) -> np.ndarray:
        """A copy of this leaf of `value`, which has the leading `axes`, as it is stored."""
        try:
            entry = functools.reduce(operator.getitem, self.keys, value)
        except (LookupError, TypeError):
            raise ValueError(
                f"{self.name} is missing from {value!r:.80}. Values must match the env's spaces."
            ) from None
        array = as_array(self.name, entry)
        if array.shape != axes + self.shape:
            raise ValueError(
                f"{self.name} must have shape {axes + self.shape} for this env, got {array.shape}. "
                "Reshape it, or correct the env's spaces."
            )
        if self.frame_axis is not None:
            array = np.asarray(array.take(-1, len(axes) + self.frame_axis))
        return np.asarray(cast(self.name, array, self.dtype, any_number=self.dtype == bool))


class Layout:
    """How the values of one space are stored.

    Attributes:
        example: The stored shapes and dtypes, in the space's dicts and tuples.
    """

    def __init__(self, name: str, space: Space[Any], frame_axis: int | None = None) -> None:
        self._leaves: list[Leaf] = []
        self.example = self._describe(name, space, (), frame_axis)

    def read(self, value: Any, axes: tuple[int, ...]) -> list[np.ndarray]:
        """The leaves of `value`, in the order of the example's."""
        return [leaf.read(value, axes) for leaf in self._leaves]

    def _describe(
        self, name: str, space: Space[Any], keys: tuple[Any, ...], frame_axis: int | None
    ) -> PyTree:
        def part(key: Any, subspace: Space[Any]) -> PyTree:
            return self._describe(f"{name}[{key!r}]", subspace, (*keys, key), frame_axis)

        if isinstance(space, spaces.Dict):
            return {key: part(key, space[key]) for key in sorted(space.keys())}
        if isinstance(space, spaces.Tuple):
            return tuple(part(key, subspace) for key, subspace in enumerate(space.spaces))
        if space.shape is None or space.dtype is None:
            raise TypeError(
                f"{name} comes from {space}, whose values have no fixed shape. Wrap the env so "
                "that it has arrays there, alone or in dicts and tuples."
            )
        stored_shape = list(space.shape)
        if frame_axis is not None:
            if not -len(space.shape) <= frame_axis < len(space.shape):
                raise ValueError(
                    f"frame_axis is {frame_axis}, but {name} has shape {space.shape}. Every leaf "
                    "must be a stack of frames; leave frame_axis out to store them whole."
                )
            frame_axis %= len(space.shape)
            del stored_shape[frame_axis]
        dtype = jax.dtypes.canonicalize_dtype(space.dtype)
        self._leaves.append(Leaf(name, space.shape, dtype, keys, frame_axis))
        return jax.ShapeDtypeStruct(stored_shape, dtype)
