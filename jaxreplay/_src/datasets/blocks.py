"""Slicing and joining pytrees of arrays by row, so that only a few megabytes are read at once."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxreplay._src.base.optional import require
from jaxreplay._src.base.pytrees import PyTree
from jaxreplay._src.inputs.step import Step

_BLOCK_BYTES = 2**21
_SECONDS_BEFORE_PROGRESS = 2


def block_rows(tree: PyTree) -> int:
    """How many rows of `tree` make a block."""
    row_bytes = sum(math.prod(x.shape[1:]) * x.dtype.itemsize for x in jax.tree.leaves(tree))
    return max(1, _BLOCK_BYTES // row_bytes)


def read(tree: PyTree, start: int, stop: int) -> PyTree:
    """Rows `start` to `stop` as NumPy arrays, also from leaves that are still in a file."""
    return jax.tree.map(lambda leaf: np.asarray(leaf[start:stop]), tree)


def take(tree: PyTree, rows: Any) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[rows], tree)


def join(trees: Iterable[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *trees)


def regroup(pieces: Iterable[Step], size: int) -> Iterator[tuple[Step, np.ndarray]]:
    """Cuts `pieces` into blocks of `size` steps, each with a mask that is false on padding.

    A write compiles once for each shape, so the last block is padded to the size of the others.
    """
    waiting, count = [], 0
    for piece in pieces:
        waiting.append(piece)
        count += len(piece.reward)
        while count >= size:
            steps = join(waiting)
            yield read(steps, 0, size), np.ones(size, bool)
            waiting, count = [read(steps, size, count)], count - size
    if count:
        yield take(join(waiting), np.arange(size) % count), np.arange(size) < count


def with_progress(blocks: Iterable[Any], description: str, total: int, show: bool) -> Iterable[Any]:
    if not show:
        return blocks
    tqdm = require("tqdm", "datasets").tqdm
    return tqdm(blocks, description, total, unit="block", delay=_SECONDS_BEFORE_PROGRESS)
