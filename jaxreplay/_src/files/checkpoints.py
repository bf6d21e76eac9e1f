"""From the bare arrays of a checkpoint to a state."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxreplay._src.base.bits import as_bits, from_bits, is_key
from jaxreplay._src.base.devices import created_on, placement_of
from jaxreplay._src.base.pytrees import map_rows
from jaxreplay._src.contents.layout import check_arrays
from jaxreplay._src.episodes.state import State
from jaxreplay._src.functions.calls import check_state, jit_on_state
from jaxreplay._src.priorities.updates import count_stray_masses


def from_checkpoint[StateT: State](arrays: Mapping[str, Any], like: StateT) -> StateT:
    """Rebuilds a state from an Orbax checkpoint of this or any earlier release.

    Args:
        arrays: The state's part of what Orbax restores when it is given no target, as in
            `checkpointer.restore(folder)["buffer"]`.
        like: A state from the same `init` call as the saved one. It gives the sharding or device.

    Returns:
        The saved state.

    Raises:
        ValueError: If the checkpoint does not fit the settings of `like`.

    Examples:
        >>> import tempfile, jax, orbax.checkpoint as ocp, jaxreplay as jrp
        >>> like = jrp.init_items(0, capacity=10)
        >>> with tempfile.TemporaryDirectory() as folder, ocp.PyTreeCheckpointer() as checkpointer:
        ...     checkpointer.save(f"{folder}/1", {"buffer": jax.device_get(jrp.add(like, 7))})
        ...     arrays = checkpointer.restore(f"{folder}/1")["buffer"]
        >>> int(jrp.size(jrp.from_checkpoint(arrays, like)))
        1
    """
    check_state(like, may_be_stack=True)
    remedy = "Make like with the same init call as the saved state."
    try:
        leaves = [_at(arrays, path) for path, _ in jax.tree.leaves_with_path(like)]
        fingerprint, count = set(arrays["holds"]), len(jax.tree.leaves(arrays))
    except (LookupError, TypeError) as error:
        raise ValueError(
            f"arrays lacks a part of like ({error!r}). Pass the state's own entry of what was "
            f"restored. {remedy}"
        ) from error
    # 0.2.0 wrote only the first key.
    if not fingerprint <= like.fingerprint.keys() or count != len(leaves):
        raise ValueError(
            f"The checkpoint has {count} arrays of {sorted(fingerprint)}, but like has "
            f"{len(leaves)} of {sorted(like.fingerprint)}. {remedy}"
        )
    saved = jax.tree.unflatten(jax.tree.structure(like), map(_detached, leaves))
    check_arrays(saved)
    state = created_on(*placement_of(like), lambda: like.shards.put(saved))
    if state.priorities and _has_stray_masses(state):
        raise ValueError(f"The checkpoint has priorities for another view than like. {remedy}")
    return state


def _at(tree: Any, path: Any) -> Any:
    for key in path:
        tree = tree[key.idx if isinstance(key, jax.tree_util.SequenceKey) else key.name]
    return tree


def _detached(array: Any) -> Any:
    """`array`, tied to none of the checkpoint's devices. NumPy holds only a PRNG key's bits."""
    if isinstance(array, jax.Array) and is_key(array.dtype):
        bits: Any = np.asarray(as_bits(array))
        return from_bits(bits, array.dtype)
    return np.asarray(array)


@jit_on_state()
def _has_stray_masses(state: State) -> Array:
    """Whether a transition that is no start of the declared view has a mass."""

    def on_shard(state: State) -> Array:
        return state.shards.sum(map_rows(count_stray_masses, state.stack_shape, state).sum()) > 0

    return state.shards.read(on_shard, state, axis=None)
