"""From tables to a state, a few megabytes at a time."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay._src.base.bits import from_bits
from jaxreplay._src.base.pytrees import PyTree, map_rows
from jaxreplay._src.contents.checked_tables import CheckedTables
from jaxreplay._src.contents.memory import check_fits
from jaxreplay._src.contents.tables import Block, Table, blocks, observation_leaves, step_leaves
from jaxreplay._src.episodes.records import Cursor, tag_of
from jaxreplay._src.episodes.state import Offload, State
from jaxreplay._src.priorities.sum_tree import SumTree
from jaxreplay._src.priorities.updates import Priorities
from jaxreplay._src.storage.ring import Ring
from jaxreplay._src.storage.shards import Shards

_Read = Callable[[Block], np.ndarray]


def restore_tables(planned: State, tables: Mapping[str, Table]) -> State:
    """The state that holds `tables`, in arrays of the abstract state `planned`.

    Raises:
        TablesError: If no such state exists.
    """
    checked = CheckedTables(planned, tables)
    check_fits(planned)
    streams, shards = checked.streams, planned.shards
    steps, observations = (
        [functools.partial(checked.bits, leaf) for leaf in leaves(planned.schema)]
        for leaves in (step_leaves, observation_leaves)
    )
    if offload := planned.offload:
        for number in offload.leaves:
            observations[number] = functools.partial(
                _codes, offload, number, observations[number], streams.observations
            )
    episodes: list[_Read] = []
    open_length = np.zeros_like(streams.steps)
    if not planned.holds_items:
        table = checked.episodes
        steps.insert(0, functools.partial(_tags, checked))
        episodes = [
            lambda block: block.of(table.last_serial),
            lambda block: block.of(table.lengths),
        ]
        open_length[streams.is_open > 0] = table.lengths[table.is_open]
    # The oldest observation and episode of each stream go to slot 0.
    fields: dict[str, Any] = {
        "serial": streams.written & 0xFFFFFFFF,
        "era": streams.written >> 32,
        "size": streams.steps,
        "step_slot": streams.rotation,
        "next_obs_slot": np.maximum(streams.observations - 1, 0),
        "episode_slot": np.maximum(streams.episodes - 1, 0),
        "open_length": open_length,
        "unflagged_resets": streams.unflagged_resets,
    }
    filled = functools.partial(_filled, shards)
    return planned.replace(
        priorities=_priorities(planned, checked),
        cursor=_put(shards, Cursor(**fields), planned.cursor),
        steps=filled(planned.steps, streams.steps, fields["step_slot"], steps),
        observations=filled(
            planned.observations,
            streams.observations,
            fields["next_obs_slot"],
            observations,
            offload,
        ),
        episodes=filled(planned.episodes, streams.episodes, fields["episode_slot"], episodes),
    )


def _codes(
    offload: Offload, leaf: int, read: _Read, counts: np.ndarray, block: Block
) -> np.ndarray:
    """Offloads one leaf of the block's observations, and gives what the ring holds for it."""
    frames = read(block)
    stream, ago = block.stream[: len(frames)], block.ago[: len(frames)]
    return offload.restore(leaf, stream, counts[stream] - 1 - ago, frames)


def _tags(checked: CheckedTables, block: Block) -> np.ndarray:
    episode, terminated, truncated = checked.flags(block)
    counts = checked.streams.episodes
    slot = episode - (counts.cumsum() - counts)[block.stream[: len(episode)]]
    return tag_of(slot.astype(np.int32), terminated, truncated)


def _priorities(planned: State, checked: CheckedTables) -> Priorities | None:
    if (priorities := planned.priorities) is None:
        return None
    streams, shards, signed = checked.streams, planned.shards, priorities.tree.signed
    scalars = {
        name: _put(shards, checked.priority_scalar(name), getattr(priorities, name))
        for name in priorities.SCALARS
    }
    masses = np.zeros((len(streams.steps), planned.capacity_per_env), np.float32)
    for block in blocks(planned.steps, streams.steps):
        slots = block.slots(planned.steps, streams.rotation)
        masses[block.stream, slots] = block.padded(checked.masses(block, signed))
    masses = shards.put(masses.reshape(*planned.cursor.size.shape, -1))
    return priorities.replace(tree=_tree_of(shards, signed, masses), **scalars)


def _put(shards: Shards, values: PyTree, types: PyTree) -> PyTree:
    return shards.put(
        jax.tree.map(lambda x, to: x.astype(to.dtype).reshape(to.shape), values, types)
    )


def _filled(
    shards: Shards,
    planned: Ring,
    counts: np.ndarray,
    newest: np.ndarray,
    leaves: Sequence[_Read],
    offload: Offload | None = None,
) -> Ring:
    """A ring in which each stream has `counts` entries up to its `newest` slot."""
    ring = shards.create(lambda: jax.tree.map(jnp.zeros_like, planned))
    for block in blocks(ring, counts, offload) if leaves else ():
        entries = (
            block.stream,
            block.slots(ring, newest),
            [block.padded(read(block)) for read in leaves],
        )
        # Waiting for the previous write keeps blocks from piling up.
        ring = _write(shards, len(counts) // shards.count, jax.block_until_ready(ring), *entries)
    return ring


@functools.partial(jax.jit, static_argnames=("shards", "streams_each"), donate_argnames="ring")
def _write(shards: Shards, streams_each: int, ring: Ring, *entries: Any) -> Ring:
    def on_shard(ring: Ring, stream: Array, slot: Array, bits: list[Array]) -> Ring:
        leaves = [from_bits(x, to.dtype) for x, to in zip(bits, ring.packing.leaves, strict=True)]
        owner, stream = jnp.divmod(stream, streams_each)
        return ring.overwrite(stream, slot, leaves, 0, where=owner == shards.index)

    return shards.write(on_shard, ring, *entries)


@functools.partial(jax.jit, static_argnames=("shards", "signed"))
def _tree_of(shards: Shards, signed: bool, masses: Array) -> SumTree:
    def on_shard(masses: Array) -> SumTree:
        return map_rows(lambda x: SumTree.of(x, shards.count, signed), masses.shape[:-2], masses)

    return shards.read(on_shard, masses, axis=0)
