"""Gymnasium's spaces as pytrees, and their values as arrays that are ready to store."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from gymnasium import Space, spaces

from jaxreplay._src.base.pytrees import PyTree
from jaxreplay._src.inputs.casting import as_array, cast, cast_quickly


class Leaf(NamedTuple):
    """One array within an env's values."""

    name: str
    shape: tuple[int, ...]
    dtype: Any
    keys: tuple[Any, ...] = ()
    frame_axis: int | None = None

    def read(self, value: Any, axes: tuple[int, ...]) -> np.ndarray:
        """This leaf of `value`, in the stored dtype and with any frames after the leading `axes`.

        It may share its memory with `value`.
        """
        name, shape, dtype, keys, frame_axis = self
        try:
            array = functools.reduce(operator.getitem, keys, value) if keys else value
        except LookupError, TypeError:
            raise ValueError(
                f"{name} is missing from {value!r:.80}. Values must match the env's spaces."
            ) from None
        if type(array) is not np.ndarray or array.dtype != dtype:
            array = self._cast(array)
        if array.shape != axes + shape:
            raise ValueError(self._shape_message(array.shape, axes))
        return np.moveaxis(array, len(axes) + frame_axis, len(axes)) if frame_axis else array

    def _cast(self, value: Any) -> np.ndarray:
        if (array := cast_quickly(value, self.dtype)) is None:
            is_flag = self.dtype == np.bool_
            array = cast(self.name, as_array(self.name, value), self.dtype, any_number=is_flag)
        return np.asarray(array)

    def _shape_message(self, came: tuple[int, ...], axes: tuple[int, ...]) -> str:
        remedy = "Reshape it, or correct the env's spaces."
        is_partial = axes and came and came[0] < axes[0] and came[1:] == self.shape
        if is_partial and self.name.startswith("obs"):
            remedy = (
                "The env returns partial batches, as ale-py and envpool do in their asynchronous "
                "mode. Make it without batch_size, so that all envs step together."
            )
        return f"{self.name} must have shape {axes + self.shape} for this env, got {came}. {remedy}"


class Layout:
    """How the values of one space are stored.

    Attributes:
        example: The stored shapes and dtypes, in the space's dicts and tuples.
        leaves: In the order of the example's.
    """

    def __init__(self, name: str, space: Space[Any], frame_axis: Any = None) -> None:
        self.leaves: list[Leaf] = []
        self.example = self._describe(name, space, (), frame_axis)

    def read(self, value: Any, axes: tuple[int, ...]) -> list[np.ndarray]:
        return [leaf.read(value, axes) for leaf in self.leaves]

    def _describe(
        self, name: str, space: Space[Any], keys: tuple[Any, ...], frame_axis: Any
    ) -> PyTree:
        if isinstance(space, spaces.Dict | spaces.Tuple):
            is_dict = isinstance(space, spaces.Dict)
            names = sorted(space.keys()) if is_dict else list(range(len(space)))
            axes = _for_each(name, names, frame_axis)
            parts = {
                key: self._describe(f"{name}[{key!r}]", space[key], (*keys, key), axes[key])
                for key in names
            }
            return parts if is_dict else tuple(parts.values())
        if space.shape is None or space.dtype is None:
            raise TypeError(
                f"{name} comes from {space}, whose values have no fixed shape. Wrap the env so "
                "that it has arrays there, alone or in dicts and tuples."
            )
        stored_shape = list(space.shape)
        if frame_axis is not None:
            if frame_axis not in range(-len(space.shape), len(space.shape)):
                raise ValueError(
                    f"frame_axis is {frame_axis}, but {name} has shape {space.shape}. Give the "
                    "axis of its frames, or None to store it whole; in a dict, if leaves differ."
                )
            frame_axis %= len(space.shape)
            del stored_shape[frame_axis]
        dtype = jax.dtypes.canonicalize_dtype(space.dtype)
        self.leaves.append(Leaf(name, space.shape, dtype, keys, frame_axis))
        return jax.ShapeDtypeStruct(stored_shape, dtype)


def _for_each(name: str, keys: list[Any], frame_axis: Any) -> Mapping[Any, Any]:
    """The `frame_axis` of each part of a space, from one for all or a container like the space."""
    if isinstance(frame_axis, Sequence):
        frame_axis = dict(enumerate(frame_axis))
    if not isinstance(frame_axis, Mapping):
        return dict.fromkeys(keys, frame_axis)
    if set(frame_axis) != set(keys):
        raise ValueError(
            f"frame_axis must have an entry for each of {name}'s {keys}, got {list(frame_axis)}. "
            "Give None for one that is no stack."
        )
    return frame_axis
