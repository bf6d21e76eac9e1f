"""From a state to its tables, a few megabytes at a time."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxreplay._src.base.bits import as_bits
from jaxreplay._src.contents.tables import (
    Blocks,
    Leaf,
    Streams,
    blocks,
    observation_leaves,
    step_leaves,
)
from jaxreplay._src.episodes.records import EpisodeRecord, flags_of
from jaxreplay._src.episodes.state import Offload, State, counts_by_env
from jaxreplay._src.priorities.sum_tree import SumTree
from jaxreplay._src.storage.ring import Ring
from jaxreplay._src.storage.shards import Shards


def streams_of(state: State) -> Streams:
    return _streams(*_counts(state))


def export_tables(state: State) -> dict[str, Blocks]:
    """Each table is read only as its blocks are asked for. Every process must ask for them all."""
    cursor, episodes = _counts(state)
    streams, shards = _streams(cursor, episodes), state.shards
    tables = {f"streams/{name}": Blocks.of(values) for name, values in streams._asdict().items()}

    steps = _RingReader(shards, state.steps, streams.steps, cursor.step_slot)
    obs = _RingReader(
        shards, state.observations, streams.observations, cursor.next_obs_slot, state.offload
    )
    tables |= {leaf.name: steps.leaf(leaf) for leaf in step_leaves(state.schema)}
    tables |= {leaf.name: obs.leaf(leaf) for leaf in observation_leaves(state.schema)}
    if not state.holds_items:
        records = _RingReader(shards, state.episodes, streams.episodes, cursor.episode_slot)
        tables["terminated"], tables["truncated"] = steps.flag(0), steps.flag(1)
        length = EpisodeRecord._fields.index("length")
        tables["episode_lengths"] = records.read(state.episodes, length, (), np.int32)
    if priorities := state.priorities:
        tables["masses"] = steps.read(priorities.tree, 0, (), np.float32)
        for name in priorities.SCALARS:
            tables[f"priority/{name}"] = Blocks.of(np.array(getattr(priorities, name)).ravel())
    return tables


def _counts(state: State) -> tuple[Any, np.ndarray]:
    return jax.tree.map(lambda x: np.array(x, np.int64).ravel(), counts_by_env(state))


def _streams(cursor: Any, episodes: np.ndarray) -> Streams:
    return Streams(
        written=cursor.era << 32 | cursor.serial,
        steps=cursor.size,
        episodes=episodes,
        is_open=(cursor.open_length > 0).astype(np.int64),
        unflagged_resets=cursor.unflagged_resets,
        rotation=cursor.step_slot,
    )


class _RingReader(NamedTuple):
    """Reads the `counts` entries that each stream has up to its `newest` slot."""

    shards: Shards
    ring: Ring
    counts: np.ndarray
    newest: np.ndarray
    offload: Offload | None = None

    def leaf(self, leaf: Leaf) -> Blocks:
        return self.read(self.ring, leaf.number, *leaf.stored_type)

    def flag(self, which: int) -> Blocks:
        tags = self.read(self.ring, 0, (), bool)
        return tags._replace(blocks=(flags_of(block)[which] for block in tags.blocks))

    def read(
        self, store: Ring | SumTree, number: int, shape: tuple[int, ...], dtype: Any
    ) -> Blocks:
        """One leaf of what `store` has in the ring's slots."""

        def values() -> Iterator[np.ndarray]:
            for block in blocks(self.ring, self.counts, self.offload):
                owner, stream = np.divmod(block.stream, len(self.counts) // self.shards.count)
                slot = block.slots(self.ring, self.newest)
                bits = _read_bits(self.shards, number, store, owner, stream, slot)
                held = np.asarray(bits)[: block.stop - block.start]
                if self.offload and number in self.offload.leaves:
                    held = self.offload.read(number, stream[: len(held)], held)
                yield held

        return Blocks((int(self.counts.sum()), *shape), dtype, values())


@functools.partial(jax.jit, static_argnames=("shards", "number"))
def _read_bits(shards: Shards, number: int, store: Ring | SumTree, *where: Array) -> Array:
    def on_shard(store: Ring | SumTree, owner: Array, stream: Array, slot: Array) -> Array:
        return as_bits(shards.of_owner(owner, jax.tree.leaves(store.read(stream, slot))[number]))

    return shards.read(on_shard, store, *where, axis=None)
