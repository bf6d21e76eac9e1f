"""From a state to another that holds the same, a few megabytes at a time."""

import math

import numpy as np

from jaxreplay._src.base.devices import created_on, placement_of
from jaxreplay._src.contents.export import export_tables
from jaxreplay._src.contents.layout import Layout
from jaxreplay._src.contents.restore import restore_tables
from jaxreplay._src.contents.tables import Blocks
from jaxreplay._src.episodes.state import State


def copied(state: State, layout: Layout) -> State:
    """What saving `state` and loading it would give, in a `layout` of the same sizes."""
    tables = {name: _Stream(blocks) for name, blocks in export_tables(state).items()}
    return created_on(*placement_of(state), lambda: restore_tables(layout.abstract(), tables))


class _Stream:
    """`Blocks` as a `Table`, each of whose entries is read once."""

    def __init__(self, blocks: Blocks) -> None:
        self.shape, self.dtype = blocks.shape, np.dtype(blocks.dtype)
        self._blocks, self._left = iter(blocks.blocks), np.empty(0, np.uint8)

    def __getitem__(self, entries: slice, /) -> np.ndarray:
        shape = (len(range(self.shape[0])[entries]), *self.shape[1:])
        nbytes = math.prod(shape) * self.dtype.itemsize
        while len(self._left) < nbytes:
            self._left = np.concatenate([self._left, next(self._blocks).ravel().view(np.uint8)])
        values, self._left = self._left[:nbytes], self._left[nbytes:]
        return values.view(self.dtype).reshape(shape)
