"""What one step of a buffer looks like, and how incoming steps are made to fit it."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr, tree_leaves_with_path

from jaxreplay._src.base.arguments import check_type, positive_int
from jaxreplay._src.base.pytrees import PyTree, store
from jaxreplay._src.inputs.casting import as_array, cast, cast_quickly, is_real
from jaxreplay._src.inputs.step import Step

X64_REMEDY = 'First call jax.config.update("jax_enable_x64", True), and only then load or unpickle.'
_STEP_REMEDY = "Build it with jaxreplay.Step(obs, action, reward, next_obs, terminated, truncated)."
_NUMERIC_FIELDS = ("reward", "terminated", "truncated")


@dataclasses.dataclass(frozen=True)
class Schema:
    """The structure, shapes and dtypes of one step or item, and the number of envs."""

    treedef: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]
    num_envs: int | None
    holds_items: bool

    def __post_init__(self) -> None:
        if self.num_envs is not None:
            store(self, num_envs=positive_int("num_envs", self.num_envs))

    @classmethod
    def of_items(cls, example: PyTree, num_envs: int | None) -> Schema:
        leaves, treedef = jax.tree.flatten(_describe_example(example))
        if not leaves:
            raise ValueError(f"example must hold at least one array or number, got {example!r}.")
        return cls(treedef, tuple(leaves), num_envs, holds_items=True)

    @classmethod
    def of_steps(cls, example: Step, num_envs: int | None) -> Schema:
        check_type(
            "example", example, Step, f"{_STEP_REMEDY} For any other pytree, use init_items."
        )
        arrays = {
            name: _describe(f"example.{name}", getattr(example, name)) for name in _NUMERIC_FIELDS
        }
        allowed = {"terminated": [(), arrays["reward"].shape], "truncated": [()]}
        for name, shapes in allowed.items():
            if arrays[name].shape not in shapes:
                raise ValueError(
                    f"example.{name} must be a scalar, got shape {arrays[name].shape}. The example "
                    "is one step of one env, with no batch axis. With several agents, truncated "
                    "is one for all, and terminated may have a flag for each, in the shape of "
                    f"example.reward, which is {arrays['reward'].shape}."
                )
            arrays[name] = jax.ShapeDtypeStruct(arrays[name].shape, jnp.bool_)
        if not jnp.issubdtype(arrays["reward"].dtype, jnp.floating):
            arrays["reward"] = jax.ShapeDtypeStruct(arrays["reward"].shape, jnp.result_type(float))
        step = _describe_example(dataclasses.replace(example, **arrays))
        if step.obs != step.next_obs:
            raise ValueError(
                "example.obs and example.next_obs must have the same structure, shapes and dtypes, "
                f"got {summary(step.obs)} and {summary(step.next_obs)}."
            )
        leaves, treedef = jax.tree.flatten(step)
        return cls(treedef, tuple(leaves), num_envs, holds_items=False)

    @functools.cached_property
    def example(self) -> Any:
        """The shape and dtype of each leaf of one step or item."""
        return self.treedef.unflatten(self.leaves)

    @property
    def has_agents(self) -> bool:
        """Whether `terminated` has a flag per agent."""
        return not self.holds_items and bool(self.example.terminated.shape)

    @property
    def leaves_by_path(self) -> dict[str, Any]:
        return _by_path(self.example)

    @property
    def signature(self) -> str:
        return summary(self.leaves_by_path)

    @functools.cached_property
    def _paths(self) -> list[str]:
        return list(self.leaves_by_path)

    @functools.cached_property
    def _step_leaves(self) -> list[tuple[tuple[int, ...], Any]]:
        """The shape and dtype of each leaf of one step of all envs."""
        return [((*self.axes.values(), *leaf.shape), leaf.dtype) for leaf in self.leaves]

    def conform(self, steps: Any, mask: Any, *, timed: bool) -> tuple[Any, Any]:
        """Checks, casts and copies `steps` and `mask`. This runs before any state is donated."""
        arrays, mask = self.conform_leaves(steps, mask, timed=timed)
        return self.treedef.unflatten(arrays), mask

    def conform_leaves(
        self, steps: Any, mask: Any, *, timed: bool, copy: bool = True
    ) -> tuple[list[Any], Any]:
        """`conform`, giving the leaves. Steps that are `timed` lead with a time axis."""
        name = ("item" if self.holds_items else "step") + "s" * timed
        if not self.holds_items:
            check_type(name, steps, Step, _STEP_REMEDY)
        try:
            values = self.treedef.flatten_up_to(steps)
        except TypeError, ValueError:
            raise ValueError(self._structure_message(name, steps)) from None
        axes = {"time": self._time(name, values), **self.axes} if timed else self.axes
        mask = conform_mask(mask, axes)
        for i, (shape, dtype) in enumerate(self._step_leaves):
            array = None if timed else cast_quickly(values[i], dtype)
            if array is not None and array.shape == shape:
                values[i] = array.copy() if copy else array
                continue
            path, leaf = self._paths[i], self.leaves[i]
            array = _with_shape(name + path, values[i], axes, leaf.shape)
            any_number = path[1:] in _NUMERIC_FIELDS and not self.holds_items
            values[i] = cast(name + path, array, leaf.dtype, mask, any_number=any_number)
        return values, mask

    def leading_axes(self, steps: Any) -> tuple[int, ...]:
        """The sizes of the time and env axes of `steps` that conform."""
        if not self.holds_items:
            return steps.truncated.shape
        leaf = jax.tree.leaves(steps)[0]
        return leaf.shape[: leaf.ndim - self.leaves[0].ndim]

    def conform_extras(
        self, extras: PyTree, mask: Any, shape: tuple[int, ...]
    ) -> tuple[list[Any], Any]:
        """`conform` for a write back, which gives None for each leaf that `extras` leaves out."""
        stored = _by_path(self.example if self.holds_items else self.example.extras)
        if not stored:
            raise ValueError("This buffer has no extras to update. Give them to init's example.")
        leaves = tree_leaves_with_path(
            extras, lambda path, _: keystr(path) in stored, is_leaf_takes_path=True
        )
        given = {keystr(path): value for path, value in leaves if value is not None}
        if not given or not given.keys() <= stored.keys():
            expected, came = (", ".join(f"extras{p}" for p in paths) for paths in (stored, given))
            raise ValueError(f"extras must hold some of {expected}, got {came or 'no leaves'}.")
        axes = index_axes(shape)
        mask = conform_mask(mask, axes)
        for path, value in given.items():
            array = _with_shape(f"extras{path}", value, axes, stored[path].shape)
            given[path] = cast(f"extras{path}", array, stored[path].dtype, mask)
        return [given.get(path) for path in stored], mask

    def conform_rewards(self, rewards: Any, mask: Any, shape: tuple[int, ...]) -> tuple[Any, Any]:
        """`conform` for new rewards of the transitions of an index with this `shape`."""
        stored, axes = self.example.reward, index_axes(shape)
        hint = " For the steps of sequences, pass batch.step_index."
        rewards = _with_shape("rewards", rewards, axes, stored.shape, hint)
        mask = conform_mask(mask, axes)
        return cast("rewards", rewards, stored.dtype, mask, any_number=True), mask

    def _time(self, name: str, values: list[Any]) -> int:
        """The length of the time axis, by a leaf whose shape is hard to get wrong."""
        number = 0 if self.holds_items else self._paths.index(".truncated")
        name, shape = name + self._paths[number], self.leaves[number].shape
        came = as_array(name, values[number]).shape
        if len(came) != 1 + len(self.axes) + len(shape):
            axes = ", ".join(["time", *self.axes, *map(str, shape)])
            raise ValueError(
                f"{name} must have the axes [{axes}], got shape {came}. Use add for a single step."
            )
        return came[0]

    @functools.cached_property
    def axes(self) -> dict[str, int]:
        """The leading axes of one step of all envs."""
        return {} if self.num_envs is None else {"num_envs": self.num_envs}

    def _structure_message(self, name: str, steps: Any) -> str:
        came = _by_path(steps)
        causes = [f"{name}{path} is missing" for path in self._paths if path not in came]
        causes += [f"{name}{path} is unexpected" for path in came if path not in self._paths]
        parts = {name: (self.example, steps)}
        if not self.holds_items:
            parts = {f"{name}.{k}": (v, getattr(steps, k)) for k, v in vars(self.example).items()}
        for part, trees in parts.items():
            structures: Any = [jax.tree.structure(tree) for tree in trees]
            if not causes and structures[0] != structures[1]:
                causes.append(f"{part} should be {structures[0]}, got {structures[1]}")
        return (
            f"{name} does not have the example's structure: {'; '.join(causes)}. "
            "Pass the same keys and containers as in the example given to init."
        )


def index_axes(shape: tuple[int, ...]) -> dict[str, int]:
    """Names the leading axes of a write through an index, for messages."""
    return {f"index.shape[{axis}]": size for axis, size in enumerate(shape)}


def conform_mask(mask: Any, axes: dict[str, int]) -> Any:
    if mask is None:
        return None
    mask = _with_shape("mask", mask, axes, (), " A mask has one flag per step, for all its agents.")
    return cast("mask", mask, np.dtype(bool), any_number=True)


def conform_errors(errors: Any, shape: tuple[int, ...], shape_of: str) -> Any:
    """Checks and copies the errors that priorities are set from."""
    errors = as_array("errors", errors)
    if errors.shape != shape:
        raise ValueError(
            f"errors must have the shape of {shape_of}, {shape}, got {errors.shape}. Give exactly "
            "one number per transition: reduce any further axes, and repeat a shared value."
        )
    if not is_real(errors.dtype):
        raise TypeError(f"errors must be real numbers, got {errors.dtype}.")
    return np.asarray(errors, np.float32) if isinstance(errors, np.ndarray) else errors


def check_precision(name: str, leaves_by_path: Mapping[str, Any]) -> None:
    """Refuses stored leaves of 64 bits while JAX would keep only half of each."""
    for path, leaf in leaves_by_path.items():
        if leaf.dtype != jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True):
            raise ValueError(
                f"{name} holds {leaf.dtype} in {path or 'its item'}, which JAX would round. "
                f"{X64_REMEDY}"
            )


def summary(tree: PyTree) -> str:
    """Such as `{'position': float32[3]}`."""
    names = jax.tree.map(lambda leaf: _Verbatim(f"{leaf.dtype}{list(leaf.shape)}"), tree)
    return repr(names)


class _Verbatim(str):
    __repr__ = str.__str__


def _by_path(tree: PyTree) -> dict[str, Any]:
    return {keystr(path): leaf for path, leaf in tree_leaves_with_path(tree)}


def _describe_example(example: PyTree) -> PyTree:
    return jax.tree.map_with_path(lambda at, leaf: _describe(f"example{keystr(at)}", leaf), example)


def _describe(name: str, value: Any) -> jax.ShapeDtypeStruct:
    array = value if isinstance(value, jax.ShapeDtypeStruct) else as_array(name, value)
    dtype = jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(array.shape, dtype)


def _with_shape(
    name: str, value: Any, axes: dict[str, int], shape: tuple[int, ...], hint: str = ""
) -> Any:
    array = as_array(name, value)
    expected = (*axes.values(), *shape)
    if array.shape != expected:
        parts = [f"{axis}={size}" for axis, size in axes.items()] or ["no env axis"]
        raise ValueError(
            f"{name} must have shape {expected} ({', '.join(parts)}, then {shape} for one step), "
            f"got {array.shape}. Reshape it, or check the example and num_envs given to init.{hint}"
        )
    return array
