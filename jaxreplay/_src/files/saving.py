"""From a state to a file's arrays, a few megabytes at a time."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.experimental import multihost_utils

from jaxreplay._src.base.pytrees import is_concrete
from jaxreplay._src.contents.tables import (
    Leaf,
    Streams,
    blocks,
    observation_leaves,
    row_leaves,
    stored_type,
)
from jaxreplay._src.episodes.records import Extent, flags_of
from jaxreplay._src.episodes.state import State, check_state, counts_by_env
from jaxreplay._src.files.manifest import manifest_of
from jaxreplay._src.files.npz import Blocks, Path, write_npz
from jaxreplay._src.priorities.sum_tree import SumTree
from jaxreplay._src.storage.packing import as_bits
from jaxreplay._src.storage.ring import Ring
from jaxreplay._src.storage.shards import Shards


def save(path: Path, state: State) -> None:
    """Writes everything in `state`, or in a stack of states, to one npz file.

    Args:
        path: A local file; missing folders are made. A file already there is replaced only once
            the new one is whole, and never if it is read-only.
        state: If it spans processes, all of them must call `save`.

    Returns:
        Nothing, once the file is on disk.

    >>> import os, tempfile, jaxreplay as jrp
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     jrp.save(f"{folder}/buffer.npz", jrp.init_items(0, capacity=10))
    ...     os.listdir(folder)
    ['buffer.npz']
    """
    if isinstance(path, State):
        raise TypeError("save takes the path first: save(path, state).")
    check_state(state, may_be_stack=True)
    if not is_concrete(state):
        raise TypeError("save cannot run under jit, scan or vmap. Save the state that they return.")
    if state.stack_shape and state.sharding:
        raise ValueError("A stack of sharded states cannot be saved as one. Save each of them.")
    is_local = getattr(state.cursor.size, "is_fully_addressable", True)
    with state.readable() as readable:
        (write_npz if is_local else _write_together)(path, _arrays(readable))


def _write_together(path: Path, arrays: dict[str, Blocks]) -> None:
    """Every process takes part in each read, and the first one writes."""
    is_writer, failure = jax.process_index() == 0, None
    if is_writer:
        try:
            write_npz(path, arrays)
        except Exception as error:
            failure = error
    # The others would wait for ever for reads that a failed writer had left out.
    for array in arrays.values():
        for _ in array.blocks:
            pass
    if multihost_utils.broadcast_one_to_all(failure is not None):
        raise failure or OSError(f"Process 0 could not write {path}.")


def _arrays(state: State) -> dict[str, Blocks]:
    cursor, episodes = jax.tree.map(lambda x: np.array(x, np.int64).ravel(), counts_by_env(state))
    streams = Streams(
        written=cursor.era << 32 | cursor.serial,
        steps=cursor.size,
        episodes=episodes,
        is_open=(cursor.open_length > 0).astype(np.int64),
        unflagged_resets=cursor.unflagged_resets,
        rotation=cursor.row_slot,
    )
    arrays = {"manifest": Blocks.of(manifest_of(state))}
    arrays |= {f"streams/{name}": Blocks.of(values) for name, values in streams._asdict().items()}

    steps = _Table(state.shards, state.rows, streams.steps, cursor.row_slot)
    observations = _Table(
        state.shards, state.observations, streams.observations, cursor.next_obs_slot
    )
    arrays |= {leaf.name: steps.leaf(leaf) for leaf in row_leaves(state.schema)}
    arrays |= {leaf.name: observations.leaf(leaf) for leaf in observation_leaves(state.schema)}
    if not state.holds_items:
        extents = _Table(state.shards, state.episodes, streams.episodes, cursor.episode_slot)
        arrays["terminated"], arrays["truncated"] = steps.flag(0), steps.flag(1)
        length = Extent._fields.index("length")
        arrays["episode_lengths"] = extents.read(state.episodes, length, (), np.int32)
    if priorities := state.priorities:
        arrays["masses"] = steps.read(priorities.tree, 0, (), np.float32)
        for name in priorities.NUMBERS:
            arrays[f"priority/{name}"] = Blocks.of(np.array(getattr(priorities, name)).ravel())
    return arrays


class _Table(NamedTuple):
    shards: Shards
    ring: Ring
    counts: np.ndarray
    newest: np.ndarray

    def leaf(self, leaf: Leaf) -> Blocks:
        return self.read(self.ring, leaf.position, *stored_type(leaf.type))

    def flag(self, which: int) -> Blocks:
        tags = self.read(self.ring, 0, (), bool)
        return tags._replace(blocks=(flags_of(block)[which] for block in tags.blocks))

    def read(
        self, store: Ring | SumTree, position: int, shape: tuple[int, ...], dtype: Any
    ) -> Blocks:
        """One leaf of what `store` has in the ring's slots."""

        def values() -> Iterator[np.ndarray]:
            for block in blocks(self.ring, self.counts):
                owner, stream = np.divmod(block.stream, len(self.counts) // self.shards.count)
                slot = block.slots(self.ring, self.newest)
                bits = _read_bits(self.shards, position, store, owner, stream, slot)
                yield np.asarray(bits)[: block.stop - block.start]

        return Blocks((int(self.counts.sum()), *shape), dtype, values())


@functools.partial(jax.jit, static_argnames=("shards", "position"))
def _read_bits(shards: Shards, position: int, store: Ring | SumTree, *where: Array) -> Array:
    def on_shard(store: Ring | SumTree, owner: Array, stream: Array, slot: Array) -> Array:
        return as_bits(shards.of_owner(owner, jax.tree.leaves(store.read(stream, slot))[position]))

    return shards.read(on_shard, store, *where, axis=None)
