"""What a state holds, as named arrays that say nothing of how it lies in memory.

Each table lists its entries stream by stream, oldest first. A stream is one env, of one buffer if
the state is a stack. `export_tables` and `restore_tables` are the only ways in and out, and the
tables are also the arrays of a saved file.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxreplay._src.base.bits import as_bits
from jaxreplay._src.episodes.state import Offload
from jaxreplay._src.inputs.schema import Schema
from jaxreplay._src.storage.ring import Ring

_BLOCK_BYTES = 2**24
_BLOCK_ENTRIES = 2**18


class Table(Protocol):
    """An array that is read one slice at a time, from front to back."""

    shape: tuple[int, ...]
    dtype: Any

    def __getitem__(self, entries: slice, /) -> np.ndarray: ...


class Blocks(NamedTuple):
    """An array that is produced some entries at a time."""

    shape: tuple[int, ...]
    dtype: Any
    blocks: Iterable[np.ndarray]

    @classmethod
    def of(cls, array: np.ndarray) -> Blocks:
        return cls(array.shape, array.dtype, [array])


class Streams(NamedTuple):
    """What there is to know of each stream, as int64."""

    written: np.ndarray
    """Evicted steps included."""
    steps: np.ndarray
    episodes: np.ndarray
    is_open: np.ndarray
    unflagged_resets: np.ndarray
    rotation: np.ndarray
    """How far the newest step is into its ring, which decides the prioritized batch of a key."""

    @property
    def observations(self) -> np.ndarray:
        return self.steps + self.episodes


class Leaf(NamedTuple):
    """A leaf of the user's: the name of its table, and its number among those of a ring's items."""

    name: str
    number: int
    type: jax.ShapeDtypeStruct

    @property
    def stored_type(self) -> tuple[tuple[int, ...], np.dtype]:
        """The shape and dtype of one entry of its table: its bits, if NumPy lacks its dtype."""
        shape, bits = self.bits_type
        # Not `dtype.isbuiltin`, which is 0 once a dtype has been pickled or copied.
        dtype = self.type.dtype
        is_numpys = isinstance(dtype, np.dtype) and np.dtype(dtype.type).isbuiltin == 1
        return shape, dtype if is_numpys else bits

    @property
    def bits_type(self) -> tuple[tuple[int, ...], np.dtype]:
        """The same as unsigned integers, or as it is if none is that wide."""
        bits = jax.eval_shape(as_bits, self.type)
        size = bits.dtype.itemsize
        return bits.shape, np.dtype(f"u{size}") if size <= 8 else bits.dtype


def step_leaves(schema: Schema) -> list[Leaf]:
    """Those in the ring of steps, after any tag."""
    if schema.holds_items:
        return _leaves(0, item=schema.example)
    step = schema.example
    leaves = _leaves(1, reward=step.reward, action=step.action, extras=step.extras)
    agents = [Leaf("agents_terminated", len(leaves) + 1, step.terminated)]
    return leaves + agents * schema.has_agents


def observation_leaves(schema: Schema) -> list[Leaf]:
    return [] if schema.holds_items else _leaves(0, obs=schema.example.obs)


def _leaves(first: int, **trees: Any) -> list[Leaf]:
    named = [
        (f"{k}/{i}", x) for k, tree in trees.items() for i, x in enumerate(jax.tree.leaves(tree))
    ]
    return [Leaf(name, number, x) for number, (name, x) in enumerate(named, first)]


class Block(NamedTuple):
    """Some consecutive entries, padded to one size so that one compilation serves all."""

    start: int
    stop: int
    stream: np.ndarray
    ago: np.ndarray
    """How many newer entries the stream has."""

    def of(self, table: Any) -> np.ndarray:
        return table[self.start : self.stop]

    def padded(self, values: np.ndarray) -> np.ndarray:
        """`values` for its entries, with the last repeated as in `stream` and `ago`."""
        missing = len(self.stream) - len(values)
        return np.concatenate([values, values[-1:].repeat(missing, 0)]) if missing else values

    def slots(self, ring: Ring, newest: np.ndarray) -> np.ndarray:
        return ((newest[self.stream] - self.ago) % ring.slots).astype(np.int32)


def blocks(ring: Ring, counts: np.ndarray, offload: Offload | None = None) -> Iterator[Block]:
    """Covers a table with `counts` entries for each stream."""
    ends = counts.cumsum()
    entry_bytes = max(ring.item_bytes + (offload.frame_bytes if offload else 0), 1)
    size = min(max(_BLOCK_BYTES // entry_bytes, 1), _BLOCK_ENTRIES, len(counts) * ring.slots)
    for start in range(0, ends[-1], size):
        entry = np.minimum(np.arange(start, start + size), ends[-1] - 1)
        stream = np.searchsorted(ends, entry, side="right").astype(np.int32)
        yield Block(start, min(start + size, int(ends[-1])), stream, ends[stream] - 1 - entry)
