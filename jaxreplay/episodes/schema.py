"""What one step of a buffer looks like, and how incoming steps are made to fit it."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr, tree_leaves_with_path

from jaxreplay.arguments import check_type
from jaxreplay.episodes.casting import as_array, cast
from jaxreplay.pytrees import PyTree
from jaxreplay.step import Step

_STEP_REMEDY = "Build it with jaxreplay.Step(obs, action, reward, next_obs, terminated, truncated)."
_NUMERIC_FIELDS = ("reward", "terminated", "truncated")


@dataclasses.dataclass(frozen=True)
class Schema:
    treedef: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]
    num_envs: int | None

    @classmethod
    def of(cls, example: Step, num_envs: int | None) -> "Schema":
        check_type("example", example, Step, _STEP_REMEDY)
        arrays = {
            name: _describe(f"example.{name}", getattr(example, name)) for name in _NUMERIC_FIELDS
        }
        for name in ("terminated", "truncated"):
            if arrays[name].shape:
                raise ValueError(
                    f"example.{name} must be a scalar, got shape {arrays[name].shape}. The example "
                    "is one step of one env, with no batch axis; per-agent flags go in extras."
                )
            arrays[name] = jax.ShapeDtypeStruct((), jnp.bool_)
        if not jnp.issubdtype(arrays["reward"].dtype, jnp.floating):
            arrays["reward"] = jax.ShapeDtypeStruct(arrays["reward"].shape, jnp.result_type(float))
        step = jax.tree.map_with_path(
            lambda path, leaf: _describe(f"example{keystr(path)}", leaf),
            dataclasses.replace(example, **arrays),
        )
        if step.obs != step.next_obs:
            raise ValueError(
                "example.obs and example.next_obs must have the same structure, shapes and dtypes, "
                f"got {summary(step.obs)} and {summary(step.next_obs)}."
            )
        leaves, treedef = jax.tree.flatten(step)
        return cls(treedef, tuple(leaves), num_envs)

    @functools.cached_property
    def step(self) -> Step:
        """The shape and dtype of each leaf of one step."""
        return self.treedef.unflatten(self.leaves)

    @functools.cached_property
    def _paths(self) -> list[str]:
        return [keystr(path) for path, _ in tree_leaves_with_path(self.step)]

    def conform(self, name: str, steps: Step, mask: Any, *, timed: bool) -> tuple[Step, Any]:
        """Checks and casts `steps` and `mask`. This runs before any state is donated."""
        check_type(name, steps, Step, _STEP_REMEDY)
        axes = self.axes
        if timed:
            flags = as_array(f"{name}.terminated", steps.terminated)
            if flags.ndim != len(axes) + 1:
                raise ValueError(
                    f"{name}.terminated must have the axes [{', '.join(['time', *axes])}], got "
                    f"shape {flags.shape}. Use add for a single step."
                )
            axes = {"time": flags.shape[0], **axes}
        mask = conform_mask(mask, axes)
        try:
            values = self.treedef.flatten_up_to(steps)
        except (TypeError, ValueError):
            raise ValueError(self._structure_message(name, steps)) from None
        arrays = []
        for path, leaf, value in zip(self._paths, self.leaves, values, strict=True):
            array = _with_shape(name + path, value, axes, leaf.shape)
            any_number = path[1:] in _NUMERIC_FIELDS
            arrays.append(cast(name + path, array, leaf.dtype, mask, any_number=any_number))
        return self.treedef.unflatten(arrays), mask

    @property
    def axes(self) -> dict[str, int]:
        """The leading axes of one step of all envs."""
        return {} if self.num_envs is None else {"num_envs": self.num_envs}

    def _structure_message(self, name: str, steps: Step) -> str:
        came = [keystr(path) for path, _ in tree_leaves_with_path(steps)]
        causes = [f"{name}{path} is missing" for path in self._paths if path not in came]
        causes += [f"{name}{path} is unexpected" for path in came if path not in self._paths]
        for field, expected in vars(self.step).items():
            structures: Any = (
                jax.tree.structure(expected),
                jax.tree.structure(getattr(steps, field)),
            )
            if not causes and structures[0] != structures[1]:
                causes.append(f"{name}.{field} should be {structures[0]}, got {structures[1]}")
        return (
            f"{name} does not have the example's structure: {'; '.join(causes)}. "
            "Pass the same keys and containers as in the example given to init."
        )


def conform_mask(mask: Any, axes: dict[str, int]) -> Any:
    if mask is None:
        return None
    return cast("mask", _with_shape("mask", mask, axes, ()), np.dtype(bool), any_number=True)


def summary(tree: PyTree) -> str:
    """Such as `{'position': float32[3]}`."""
    names = jax.tree.map(lambda leaf: _Verbatim(f"{leaf.dtype}{list(leaf.shape)}"), tree)
    return repr(names)


class _Verbatim(str):
    __repr__ = str.__str__


def _describe(name: str, value: Any) -> jax.ShapeDtypeStruct:
    array = value if isinstance(value, jax.ShapeDtypeStruct) else as_array(name, value)
    dtype = jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(array.shape, dtype)


def _with_shape(name: str, value: Any, axes: dict[str, int], shape: tuple[int, ...]) -> Any:
    array = as_array(name, value)
    expected = (*axes.values(), *shape)
    if array.shape != expected:
        parts = [f"{axis}={size}" for axis, size in axes.items()] or ["no env axis"]
        raise ValueError(
            f"{name} must have shape {expected} ({', '.join(parts)}, then {shape} for one step), "
            f"got {array.shape}. Reshape it, or check the example and num_envs given to init."
        )
    return array
