"""From a file's arrays to a state. Their sizes are checked before anything is allocated."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding

from jaxreplay._src.base.devices import created_on, placement_of
from jaxreplay._src.base.memory import check_fits
from jaxreplay._src.base.pytrees import PyTree, map_rows
from jaxreplay._src.contents.tables import (
    Block,
    Leaf,
    Streams,
    blocks,
    observation_leaves,
    row_leaves,
    stored_type,
)
from jaxreplay._src.episodes.records import MAX_EPISODE_LENGTH, Cursor, tag_of
from jaxreplay._src.episodes.state import State
from jaxreplay._src.files.manifest import damaged, read_manifest
from jaxreplay._src.files.npz import Path, StoredArray, open_npz
from jaxreplay._src.priorities.sum_tree import MAX_MASS, MIN_MASS, SumTree
from jaxreplay._src.storage.packing import as_bits, from_bits
from jaxreplay._src.storage.ring import Ring
from jaxreplay._src.storage.shards import Shards

_Read = Callable[[Block], np.ndarray]


def load(
    path: Path, *, like: Any = None, sharding: NamedSharding | None = None, device: Any = None
) -> State:
    """Reads what `save` wrote. The same key then gives the same batch as before.

    Args:
        path: A local file. One that is damaged, foreign or too new raises `ValueError`.
        like: The example given to `init`, or a state made from it. It is needed only for
            containers other than dicts, tuples and lists.
        sharding, device: As for `init`, whatever the saved state's were; by default those of a
            state given as `like`. With a sharding, every process must call `load`.

    Returns:
        The state, or the stack of states, that was saved.

    >>> import tempfile, jaxreplay as jrp
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     jrp.save(f"{folder}/buffer.npz", jrp.add(jrp.init_items(0, capacity=10), 7))
    ...     int(jrp.size(jrp.load(f"{folder}/buffer.npz")))
    1
    """
    if sharding is None and device is None and isinstance(like, State):
        device, sharding = placement_of(like)

    def read() -> State:
        with open_npz(path) as arrays:
            empty = read_manifest(str(path), arrays, like, sharding)
            loader = _Loader(str(path), arrays, empty)
            check_fits(empty)
            return loader.state()

    return created_on(device, sharding, read)


class _Loader:
    def __init__(self, name: str, arrays: Mapping[str, StoredArray], empty: State) -> None:
        self._name, self._arrays, self._empty = name, arrays, empty
        count = empty.cursor.size.size
        self._streams = streams = Streams._make(
            self._array(f"streams/{field}", count, (), np.int64)[:] for field in Streams._fields
        )
        self._check(
            (np.array(streams) >= 0)
            & (streams.steps <= np.minimum(streams.written, empty.rows.slots))
            & (streams.rotation < empty.rows.slots)
            & (streams.episodes <= streams.steps)
            & ((streams.episodes > 0) == (streams.steps > 0) * (not empty.holds_items))
            & (streams.observations <= empty.observations.slots),
            "its counts of steps and episodes do not fit its capacity",
        )
        self._check(
            ((streams.written > 0) == (streams.steps > 0))
            & (streams.is_open <= np.minimum(streams.episodes, 1))
            & (streams.unflagged_resets <= np.minimum(streams.written, 2**31 - 1))
            & ((streams.unflagged_resets == 0) | (streams.episodes > 0)),
            "its counters do not fit the steps that it holds",
        )
        steps, observations = streams.steps.sum(), streams.observations.sum()
        for leaf in row_leaves(empty.schema):
            self._array(leaf.name, steps, *stored_type(leaf.type))
        for leaf in observation_leaves(empty.schema):
            self._array(leaf.name, observations, *stored_type(leaf.type))

    def state(self) -> State:
        empty, streams = self._empty, self._streams
        # The oldest observation and episode of each stream go to slot 0.
        newest = {
            "row_slot": streams.rotation,
            "next_obs_slot": np.maximum(streams.observations - 1, 0),
            "episode_slot": np.maximum(streams.episodes - 1, 0),
        }
        rows = [self._reader(leaf) for leaf in row_leaves(empty.schema)]
        observations = [self._reader(leaf) for leaf in observation_leaves(empty.schema)]
        extents: list[_Read] = []
        open_length = np.zeros_like(streams.steps)
        if not empty.holds_items:
            tags, extents, open_length = self._episodes()
            rows.insert(0, tags)
        cursor = newest | {
            "serial": streams.written & 0xFFFFFFFF,
            "era": streams.written >> 32,
            "size": streams.steps,
            "open_length": open_length,
            "unflagged_resets": streams.unflagged_resets,
        }
        return dataclasses.replace(
            empty,
            priorities=self._priorities(),
            cursor=self._put(Cursor._make(cursor[name] for name in Cursor._fields), empty.cursor),
            rows=self._filled(empty.rows, streams.steps, newest["row_slot"], rows),
            observations=self._filled(
                empty.observations, streams.observations, newest["next_obs_slot"], observations
            ),
            episodes=self._filled(
                empty.episodes, streams.episodes, newest["episode_slot"], extents
            ),
        )

    def _episodes(self) -> tuple[_Read, list[_Read], np.ndarray]:
        """Readers of the rows' tags and of the episodes' extents, and each stream's open length."""
        streams = self._streams
        steps, step_ends, ends = (
            streams.steps.sum(),
            streams.steps.cumsum(),
            streams.episodes.cumsum(),
        )
        lengths = self._array("episode_lengths", ends[-1], (), np.int32)[:]
        flags = [self._array(name, steps, (), bool) for name in ("terminated", "truncated")]

        # Only a stream's oldest episode can have lost steps, so count back from its newest.
        stream = np.repeat(np.arange(len(ends)), streams.episodes)
        total = lengths.cumsum(dtype=np.int64)
        later_steps = total[ends[stream] - 1] - total
        oldest = np.diff(stream, prepend=-1) > 0
        held = streams.steps[stream] - later_steps
        self._check(
            (lengths > 0)
            & (lengths <= np.minimum(streams.written[stream] - later_steps, MAX_EPISODE_LENGTH))
            & (held > 0)
            & (~oldest | (held <= lengths)),
            "its episode lengths do not add up to its steps",
        )
        last_serial = (streams.written[stream] - later_steps).astype(np.uint32)
        episode_ends = step_ends[stream] - later_steps
        open_length = np.zeros_like(ends)
        has_steps = streams.steps > 0
        open_length[has_steps] = lengths[ends[has_steps] - 1] * streams.is_open[has_steps]

        def tags(block: Block) -> np.ndarray:
            step = np.arange(block.start, block.stop)
            owner = block.stream[: len(step)]
            episode = np.searchsorted(episode_ends, step, side="right")
            is_open = (episode == ends[owner] - 1) & (streams.is_open[owner] > 0)
            ends_episode = (step == episode_ends[episode] - 1) & ~is_open
            # As bytes, since a bool in a file may hold any of their values.
            terminated, truncated = (_slice(x, block).view(np.uint8) for x in flags)
            self._check(
                (terminated | truncated) <= ends_episode,
                "a step is terminated or truncated, but does not end its episode",
            )
            slot = episode - (ends - streams.episodes)[owner]
            return tag_of(slot.astype(np.int32), terminated, truncated)

        return tags, [functools.partial(_slice, x) for x in (last_serial, lengths)], open_length

    def _priorities(self) -> Any:
        empty, streams, rows = self._empty.priorities, self._streams, self._empty.rows
        shards = self._empty.shards
        if empty is None:
            self._check("masses" not in self._arrays, "it holds masses, but declares no priorities")
            return None
        stored = self._array("masses", streams.steps.sum(), (), np.float32)
        numbers: dict[str, Any] = {
            name: self._array(f"priority/{name}", like.size, (), like.dtype)[:]
            for name in empty.NUMBERS
            for like in [getattr(empty, name)]
        }
        for name in ("alpha", "epsilon"):
            self._check(
                np.isfinite(numbers[name]) & (numbers[name] >= 0),
                f"its {name} is negative or not finite",
            )
        self._check(_is_mass(numbers["largest"]), "its largest mass is NaN or out of range")
        masses = np.zeros((len(streams.steps), rows.slots), np.float32)
        for block in blocks(rows, streams.steps):
            values = _padded(_slice(stored, block), block)
            self._check((values == 0) | _is_mass(values), "its masses are NaN or out of range")
            masses[block.stream, block.slots(rows, streams.rotation)] = values
        return dataclasses.replace(
            empty,
            tree=_tree_of(shards, shards.put(masses.reshape(*self._empty.cursor.size.shape, -1))),
            **{name: self._put(x, getattr(empty, name)) for name, x in numbers.items()},
        )

    def _put(self, values: PyTree, types: PyTree) -> PyTree:
        shaped = jax.tree.map(lambda x, to: x.astype(to.dtype).reshape(to.shape), values, types)
        return self._empty.shards.put(shaped)

    def _filled(
        self, empty: Ring, counts: np.ndarray, newest: np.ndarray, leaves: list[_Read]
    ) -> Ring:
        shards = self._empty.shards
        ring = shards.create(lambda: jax.tree.map(jnp.zeros_like, empty))
        for block in blocks(ring, counts) if leaves else ():
            entries = (
                block.stream,
                block.slots(ring, newest),
                [_padded(read(block), block) for read in leaves],
            )
            # Waiting for the previous write keeps blocks from piling up.
            ring = _write(
                shards, len(counts) // shards.count, jax.block_until_ready(ring), *entries
            )
        return ring

    def _reader(self, leaf: Leaf) -> _Read:
        dtype = jax.eval_shape(as_bits, leaf.type).dtype
        return lambda block: _slice(self._arrays[leaf.name], block).view(dtype)

    def _array(self, name: str, count: Any, shape: tuple[int, ...], dtype: Any) -> StoredArray:
        array, expected = self._arrays.get(name), f"{np.dtype(dtype)}{[int(count), *shape]}"
        held = "nothing" if array is None else f"{array.dtype}{list(array.shape)}"
        self._check(held == expected, f"it declares {expected} for {name}, but holds {held}")
        return self._arrays[name]

    def _check(self, holds: Any, problem: str) -> None:
        if not np.all(holds):
            raise damaged(self._name, problem)


def _is_mass(values: np.ndarray) -> np.ndarray:
    return (values >= MIN_MASS) & (values <= MAX_MASS)


def _slice(values: Any, block: Block) -> np.ndarray:
    return values[block.start : block.stop]


def _padded(values: np.ndarray, block: Block) -> np.ndarray:
    """Repeats the last entry, as `block` does."""
    missing = len(block.stream) - len(values)
    return np.concatenate([values, values[-1:].repeat(missing, 0)]) if missing else values


@functools.partial(jax.jit, static_argnames=("shards", "streams_each"), donate_argnames="ring")
def _write(shards: Shards, streams_each: int, ring: Ring, *entries: Any) -> Ring:
    def on_shard(ring: Ring, stream: Array, slot: Array, bits: list[Array]) -> Ring:
        leaves = [from_bits(x, to.dtype) for x, to in zip(bits, ring.packing.leaves, strict=True)]
        owner, stream = jnp.divmod(stream, streams_each)
        return ring.overwrite(stream, slot, leaves, where=owner == shards.index)

    return shards.write(on_shard, ring, *entries)


@functools.partial(jax.jit, static_argnames="shards")
def _tree_of(shards: Shards, masses: Array) -> SumTree:
    def on_shard(masses: Array) -> SumTree:
        return map_rows(lambda x: SumTree.of(x, shards.count), masses.shape[:-2], masses)

    return shards.read(on_shard, masses, axis=0)
