"""The JSON that says what kind of buffer a file holds."""

import dataclasses
import functools
import json
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr, tree_leaves_with_path

from jaxreplay.arguments import positive_int
from jaxreplay.episodes.schema import Schema, summary
from jaxreplay.episodes.starts import Starts
from jaxreplay.episodes.state import State
from jaxreplay.npz import StoredArray
from jaxreplay.pytrees import PyTree
from jaxreplay.step import Step
from jaxreplay.storage.packing import is_key
from jaxreplay.storage.shards import shards_for

FORMAT, VERSION = "jaxreplay", 1


def manifest_of(state: State) -> np.ndarray:
    example = state.schema.example
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "stack": state.stack_shape,
        "num_envs": state.num_envs,
        "capacity": state.capacity,
        "mean_episode_length": state.mean_episode_length,
        "observations_per_env": state.observations.slots,
        "holds_items": state.holds_items,
        "priority_starts": state.priorities and dataclasses.asdict(state.priorities.starts),
        "structure": _structure_of(example),
        "leaves": _leaves_of(example),
    }
    return np.frombuffer(json.dumps(manifest).encode(), np.uint8)


def read_manifest(name: str, arrays: Mapping[str, StoredArray], like: Any, sharding: Any) -> State:
    """The shapes and dtypes of the state that file `name` holds."""
    manifest = _parse(name, arrays)
    try:
        describe = Schema.of_items if manifest["holds_items"] else Schema.of_steps
        leaves = {
            leaf["path"]: jax.ShapeDtypeStruct(tuple(leaf["shape"]), _dtype(name, leaf))
            for leaf in manifest["leaves"]
        }
        if like is None:
            like = _build(name, manifest["structure"], iter(leaves.values()))
        empty = functools.partial(
            State.empty,
            capacity=manifest["capacity"],
            mean_episode_length=manifest["mean_episode_length"],
            observation_slots=positive_int("observations", manifest["observations_per_env"]),
        )
        num_envs, stack = manifest["num_envs"], tuple(manifest["stack"])
        starts = manifest["priority_starts"] and Starts(**manifest["priority_starts"])
    except (KeyError, TypeError) as error:
        raise ValueError(f"{name} is damaged: its manifest is malformed ({error!r}).") from error

    schema = describe(like.schema.example if isinstance(like, State) else like, num_envs)
    if _leaves_of(schema.example) != manifest["leaves"]:
        raise ValueError(
            f"like describes {summary(schema.example)}, but {name} holds {summary(leaves)}."
        )
    if stack and sharding is not None:
        raise ValueError(f"{name} holds a stack of {stack} buffers, which cannot be sharded.")
    state = jax.eval_shape(lambda: empty(schema, shards=shards_for(sharding, num_envs)))
    if starts:
        state = jax.eval_shape(lambda state: state.with_priorities(0, 0, starts), state)
    return jax.tree.map(lambda leaf: leaf.update(shape=stack + leaf.shape), state)


def _parse(name: str, arrays: Mapping[str, StoredArray]) -> dict[str, Any]:
    try:
        manifest = json.loads(arrays["manifest"][:].tobytes())
        is_ours, is_newer = manifest["format"] == FORMAT, manifest["version"] > VERSION
    except (ValueError, TypeError, LookupError):
        is_ours = False
    if not is_ours:
        raise ValueError(
            f"{name} was not written by jaxreplay.save: it has no manifest. For a dataset, use "
            "jaxreplay.datasets."
        )
    if is_newer:
        raise ValueError(
            f"{name} has format version {manifest['version']}, but this release reads up to "
            f"{VERSION}. Upgrade jaxreplay."
        )
    return manifest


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


def _dtype(name: str, leaf: dict[str, Any]) -> Any:
    if leaf["dtype"] == "key":
        return jax.random.key_dtype(leaf["impl"])
    dtype = jnp.dtype(leaf["dtype"])
    if dtype != jax.dtypes.canonicalize_dtype(dtype):
        raise ValueError(
            f"{name} holds {dtype} in {leaf['path'] or 'its item'}, which JAX would round. First "
            'call jax.config.update("jax_enable_x64", True).'
        )
    return dtype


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


def _build(name: str, structure: Any, leaves: Iterator[Any]) -> PyTree:
    match structure:
        case None:
            return None
        case {"tuple": children}:
            return tuple(_build(name, child, leaves) for child in children)
        case {"list": children}:
            return [_build(name, child, leaves) for child in children]
        case {"dict": entries}:
            return {key: _build(name, child, leaves) for key, child in entries}
        case {"step": children}:
            return Step(*(_build(name, child, leaves) for child in children))
        case {"custom": kind}:
            raise ValueError(
                f"{name} holds a {kind} that cannot be rebuilt from a file. Pass like= with the "
                "example given to init, or with a state made from it."
            )
    return next(leaves)
