"""The arrays of a file. Each lists its entries stream by stream, oldest first.

A stream is one env, of one buffer if the state is a stack.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay._src.inputs.schema import Schema
from jaxreplay._src.storage.packing import as_bits
from jaxreplay._src.storage.ring import Ring

_BLOCK_BYTES = 2**24
_BLOCK_ROWS = 2**18


class Streams(NamedTuple):
    """What there is to know of each stream, as int64."""

    written: np.ndarray
    """Evicted steps included."""
    steps: np.ndarray
    episodes: np.ndarray
    is_open: np.ndarray
    unflagged_resets: np.ndarray
    rotation: np.ndarray
    """The slot of the newest step. It only decides which prioritized batch a key gives."""

    @property
    def observations(self) -> np.ndarray:
        return self.steps + self.episodes


class Leaf(NamedTuple):
    """A leaf of the user's, and its place among those of a ring's items."""

    name: str
    position: int
    type: jax.ShapeDtypeStruct


def row_leaves(schema: Schema) -> list[Leaf]:
    if schema.holds_items:
        return _leaves(0, item=schema.example)
    step = schema.example
    return _leaves(1, reward=step.reward, action=step.action, extras=step.extras)


def observation_leaves(schema: Schema) -> list[Leaf]:
    return [] if schema.holds_items else _leaves(0, obs=schema.example.obs)


def _leaves(first: int, **trees: Any) -> list[Leaf]:
    named = [
        (f"{k}/{i}", x) for k, tree in trees.items() for i, x in enumerate(jax.tree.leaves(tree))
    ]
    return [Leaf(name, position, x) for position, (name, x) in enumerate(named, first)]


class Block(NamedTuple):
    """Some consecutive entries, padded to one size so that one compilation serves all."""

    start: int
    stop: int
    stream: np.ndarray
    ago: np.ndarray
    """How many newer entries the stream has."""

    def slots(self, ring: Ring, newest: np.ndarray) -> np.ndarray:
        return ((newest[self.stream] - self.ago) % ring.slots).astype(np.int32)


def blocks(ring: Ring, counts: np.ndarray) -> Iterator[Block]:
    """Covers a table with `counts` entries for each stream."""
    ends = counts.cumsum()
    size = min(
        max(_BLOCK_BYTES // max(ring.item_bytes, 1), 1), _BLOCK_ROWS, len(counts) * ring.slots
    )
    for start in range(0, ends[-1], size):
        entry = np.minimum(np.arange(start, start + size), ends[-1] - 1)
        stream = np.searchsorted(ends, entry, side="right").astype(np.int32)
        yield Block(start, min(start + size, int(ends[-1])), stream, ends[stream] - 1 - entry)


def stored_type(leaf: jax.ShapeDtypeStruct) -> tuple[tuple[int, ...], np.dtype]:
    """The shape and dtype of one entry in a file: its bits, if NumPy lacks its dtype."""
    bits = jax.eval_shape(as_bits, leaf)
    is_numpys = isinstance(leaf.dtype, np.dtype) and leaf.dtype.isbuiltin == 1
    return bits.shape, leaf.dtype if is_numpys else np.dtype(f"u{bits.dtype.itemsize}")
