"""From a state to a file's arrays, a few megabytes at a time."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxreplay.episodes.records import Extent, flags_of
from jaxreplay.episodes.state import State, check_state
from jaxreplay.files.manifest import manifest_of
from jaxreplay.files.tables import (
    Streams,
    blocks,
    observation_leaves,
    row_leaves,
    stored_type,
    without_key,
)
from jaxreplay.npz import Blocks, Path, write_npz
from jaxreplay.pytrees import is_concrete, map_rows
from jaxreplay.storage.ring import Ring
from jaxreplay.storage.sum_tree import SumTree

_read_masses = jax.jit(SumTree.read)


def save(path: Path, state: State) -> None:
    """Writes everything in `state`, or in a stack of states, to one npz file.

    A file already at `path` is replaced only once the new one is whole.
    """
    if isinstance(path, State):
        raise TypeError("save takes the path first: save(path, state).")
    check_state(state, may_be_stack=True)
    if not is_concrete(state):
        raise TypeError("save cannot run under jit, scan or vmap. Save the state that they return.")
    write_npz(path, _arrays(state))


def _arrays(state: State) -> dict[str, Blocks]:
    cursor = jax.tree.map(lambda leaf: np.array(leaf, np.int64).ravel(), state.cursor)
    streams = Streams(
        written=cursor.era << 32 | cursor.serial,
        steps=cursor.size,
        episodes=np.array(
            0 * cursor.size if state.holds_items else _episodes(state), np.int64
        ).ravel(),
        is_open=(cursor.open_length > 0).astype(np.int64),
        unflagged_resets=cursor.unflagged_resets,
        rotation=cursor.row_slot,
    )
    arrays = {"manifest": Blocks.of(manifest_of(state))}
    arrays |= {f"streams/{name}": Blocks.of(values) for name, values in streams._asdict().items()}

    steps = functools.partial(_table, state.rows, streams.steps, cursor.row_slot)
    observations = functools.partial(
        _table, state.observations, streams.observations, cursor.next_obs_slot
    )
    for table, ring, leaves in [
        (steps, state.rows, row_leaves(state.schema)),
        (observations, state.observations, observation_leaves(state.schema)),
    ]:
        for leaf in leaves:
            read = functools.partial(_read_leaf, ring, leaf.position)
            arrays[leaf.name] = table(read, *stored_type(leaf.type))
    if not state.holds_items:
        for i, name in enumerate(["terminated", "truncated"]):
            arrays[name] = steps(functools.partial(_read_flag, state.rows, i), (), bool)
        read = functools.partial(_read_leaf, state.episodes, Extent._fields.index("length"))
        arrays["episode_lengths"] = _table(
            state.episodes, streams.episodes, cursor.episode_slot, read, (), np.int32
        )
    if priorities := state.priorities:
        arrays["masses"] = steps(functools.partial(_read_masses, priorities.tree), (), np.float32)
        for name in priorities.NUMBERS:
            arrays[f"priority/{name}"] = Blocks.of(np.array(getattr(priorities, name)).ravel())
    return arrays


def _table(
    ring: Ring,
    counts: np.ndarray,
    newest: np.ndarray,
    read: Callable[[Any, Any], Array],
    shape: tuple[int, ...],
    dtype: Any,
) -> Blocks:
    def values() -> Iterator[np.ndarray]:
        for block in blocks(ring, counts):
            padded = np.asarray(read(block.stream, block.slots(ring, newest)))
            yield padded[: block.stop - block.start]

    return Blocks((int(counts.sum()), *shape), dtype, values())


@jax.jit
def _episodes(state: State) -> Array:
    return map_rows(State.episodes_held, state.stack_shape, state)


@functools.partial(jax.jit, static_argnames="position")
def _read_leaf(ring: Ring, position: int, stream: Array, slot: Array) -> Array:
    return without_key(jax.tree.leaves(ring.read(stream, slot))[position])


def _read_flag(rows: Ring, which: int, stream: Array, slot: Array) -> Any:
    return flags_of(np.asarray(_read_leaf(rows, 0, stream, slot)))[which]
