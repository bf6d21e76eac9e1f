"""The JSON that says what kind of buffer a file holds."""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr, tree_leaves_with_path

from jaxreplay._src.base.bits import is_key
from jaxreplay._src.base.pytrees import PyTree
from jaxreplay._src.contents.layout import Layout
from jaxreplay._src.draws.starts import Starts
from jaxreplay._src.episodes.state import State
from jaxreplay._src.files.npz import StoredArray
from jaxreplay._src.inputs.schema import Schema, check_precision, summary
from jaxreplay._src.inputs.step import Step
from jaxreplay._src.storage.shards import shards_for

FORMAT, VERSION = "jaxreplay", 2
# No machine has this much memory, and XLA aborts on sizes near 2**63.
_MAX_BYTES = 2**56
# NumPy allows 64 axes, and a state needs some of its own.
_MAX_STACK_AXES = 32


def manifest_of(state: State) -> np.ndarray:
    example = state.schema.example
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "stack": state.stack_shape,
        "num_envs": state.num_envs,
        "capacity": state.capacity,
        "mean_episode_length": state.mean_episode_length,
        "observations_per_env": state.observations_per_env,
        "holds_items": state.holds_items,
        "priority_starts": state.priorities and dataclasses.asdict(state.priorities.starts),
        "structure": _structure_of(example),
        "leaves": _leaves_of(example),
    }
    return np.frombuffer(json.dumps(manifest).encode(), np.uint8)


def damaged(name: str, problem: str) -> ValueError:
    return ValueError(f"{name} is damaged: {problem}. Load another copy, or an earlier save.")


def read_manifest(
    name: str, arrays: Mapping[str, StoredArray], like: Any, sharding: Any
) -> tuple[Layout, tuple[int, ...]]:
    """The layout of the state that file `name` holds, and its shape if it is a stack."""
    manifest = _parse(name, arrays)
    schema = _schema(name, manifest, like)
    stack = tuple(manifest["stack"])
    if stack and sharding is not None:
        raise ValueError(f"{name} holds a stack of {stack} buffers, which cannot be sharded.")
    shards = shards_for(sharding, schema.num_envs)

    with _blaming_manifest(name):
        capacity, length = manifest["capacity"], manifest["mean_episode_length"]
        starts = manifest["priority_starts"] and Starts(**manifest["priority_starts"])
        layout = Layout.planned(schema, capacity, length, starts, shards)
        steps, observations = layout.capacity_per_env, manifest["observations_per_env"]
        if capacity % (schema.num_envs or 1) or not steps < observations <= 2 * steps:
            raise ValueError("capacity, num_envs and observations_per_env do not agree")
        if schema.holds_items and (length or (starts and starts.need_episodes)):
            raise ValueError("it has settings for episodes, but holds plain items")
        layout = dataclasses.replace(layout, observations_per_env=observations)
        if (nbytes := layout.abstract(stack).nbytes) > _MAX_BYTES:
            raise ValueError(f"it declares a buffer of {nbytes:,} bytes")
    return layout, stack


def _schema(name: str, manifest: dict[str, Any], like: Any) -> Schema:
    describe = functools.partial(
        Schema.of_items if manifest["holds_items"] else Schema.of_steps,
        num_envs=manifest["num_envs"],
    )
    custom: list[str] = []
    with _blaming_manifest(name):
        leaves = {leaf["path"]: _type_of(leaf) for leaf in manifest["leaves"]}
        example = _build(manifest["structure"], iter(leaves.values()), custom)
    check_precision(name, leaves)
    if like is not None:
        schema = describe(like.schema.example if isinstance(like, State) else like)
        if _leaves_of(schema.example) != manifest["leaves"]:
            raise ValueError(
                f"like describes {summary(schema.example)}, but {name} holds {summary(leaves)}."
            )
        return schema
    if custom:
        raise ValueError(
            f"{name} holds a {custom[0]} that cannot be rebuilt from a file. Pass like= with the "
            "example given to init, or with a state made from it."
        )
    with _blaming_manifest(name):
        schema = describe(example)
        if _leaves_of(schema.example) != manifest["leaves"]:
            raise ValueError("structure and leaves do not agree")
    return schema


@contextmanager
def _blaming_manifest(name: str) -> Iterator[None]:
    """For code whose only input is the manifest."""
    try:
        yield
    except Exception as error:  # A wrong value can trip NumPy or JAX in almost any way.
        raise damaged(name, f"its manifest is malformed ({error!r:.300})") from error


def _parse(name: str, arrays: Mapping[str, StoredArray]) -> dict[str, Any]:
    try:
        manifest = json.loads(arrays["manifest"][:].tobytes())
        is_ours = manifest["format"] == FORMAT
    except ValueError, TypeError, LookupError, RecursionError:
        is_ours = False
    if not is_ours:
        raise ValueError(
            f"{name} was not written by jaxreplay.save: it has no readable manifest. For a "
            "dataset, use jaxreplay.datasets."
        )
    if _is_count(version := manifest.get("version")) and version > VERSION:
        raise ValueError(
            f"{name} has format version {version}, but this release reads up to {VERSION}. "
            "Upgrade jaxreplay."
        )
    for field, is_valid in _FIELDS.items():
        if field not in manifest or not is_valid(manifest[field]):
            raise damaged(name, f"its manifest has no valid {field}")
    return manifest


def _is_count(value: Any, least: int = 1) -> bool:
    return type(value) is int and value >= least


def _is_shape(value: Any, least: int) -> bool:
    return type(value) is list and all(_is_count(size, least) for size in value)


def _is_leaf(value: Any) -> bool:
    match value:
        case {"path": str(), "dtype": str(), "shape": shape}:
            return _is_shape(shape, least=0)
    return False


def _is_starts(value: Any) -> bool:
    match value:
        case {"length": int(), "stride": int(), "cross": int(0 | 1), "whole_episodes": int(0 | 1)}:
            return True
    return False


# The type of each field. `_build` checks the structure as it walks it.
_FIELDS: dict[str, Callable[[Any], bool]] = {
    "version": _is_count,
    "stack": lambda value: _is_shape(value, least=1) and len(value) <= _MAX_STACK_AXES,
    "num_envs": lambda value: value is None or _is_count(value),
    "capacity": _is_count,
    "mean_episode_length": lambda value: value is None or type(value) in (int, float),
    "observations_per_env": _is_count,
    "holds_items": lambda value: type(value) is bool,
    "priority_starts": lambda value: value is None or _is_starts(value),
    "leaves": lambda value: type(value) is list and all(map(_is_leaf, value)),
}


def _leaves_of(example: PyTree) -> list[dict[str, Any]]:
    return [
        {"path": keystr(path), "shape": list(leaf.shape), **_describe_dtype(leaf.dtype)}
        for path, leaf in tree_leaves_with_path(example)
    ]


def _describe_dtype(dtype: Any) -> dict[str, str]:
    if is_key(dtype):
        names = []
        jax.eval_shape(
            lambda key: names.append(str(jax.random.key_impl(key))), jax.ShapeDtypeStruct((), dtype)
        )
        return {"dtype": "key", "impl": names[0]}
    return {"dtype": dtype.name}


def _type_of(leaf: dict[str, Any]) -> jax.ShapeDtypeStruct:
    name = leaf["dtype"]
    dtype = jax.random.key_dtype(leaf["impl"]) if name == "key" else jnp.dtype(name)
    return jax.ShapeDtypeStruct(tuple(leaf["shape"]), dtype)


def _structure_of(tree: PyTree) -> Any:
    kind = type(tree)
    if tree is None:
        return None
    if kind is jax.ShapeDtypeStruct:
        return "leaf"
    if kind in (tuple, list):
        return {kind.__name__: [_structure_of(child) for child in tree]}
    if kind is dict and all(type(key) in (str, int) for key in tree):
        return {"dict": [[key, _structure_of(tree[key])] for key in sorted(tree)]}
    if kind is Step:
        return {"step": [_structure_of(getattr(tree, f.name)) for f in dataclasses.fields(Step)]}
    return {
        "custom": "dict with keys other than str and int" if kind is dict else kind.__qualname__
    }


def _build(structure: Any, leaves: Iterator[Any], custom: list[str]) -> PyTree:
    """The tree. A container that cannot be rebuilt becomes None, and is named in `custom`."""
    match structure:
        case None:
            return None
        case "leaf":
            return next(leaves)
        case {"tuple": [*children]}:
            return tuple(_build(child, leaves, custom) for child in children)
        case {"list": [*children]}:
            return [_build(child, leaves, custom) for child in children]
        case {"dict": [*entries]} if all(type(key) in (str, int) for key, _ in entries):
            return {key: _build(child, leaves, custom) for key, child in entries}
        case {"step": [*children]}:
            return Step(*(_build(child, leaves, custom) for child in children))
        case {"custom": str(kind)}:
            custom.append(kind)
            return None
    raise ValueError(f"structure holds {structure!r}")
