"""Draws slots from a sum tree, in proportion to their masses."""

import itertools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._src.base.compiler import computed_once
from jaxreplay._src.base.gather import take
from jaxreplay._src.priorities.sum_tree import FAN_OUT, SumTree, children_of, pyramid, sum_children


class SlotRange(NamedTuple):
    """In each env, the slots from `first` to `last`, which may wrap around the ring."""

    first: Array
    last: Array
    empty: Array


class TreeSampler:
    """Draws from a tree, or from a range of each env's slots.

    Attributes:
        total: The mass that is drawn from.
        depth: How many random numbers a draw takes.
    """

    def __init__(self, tree: SumTree, within: SlotRange | None = None) -> None:
        *self._lower, top = tree.levels
        self._counted, top = tree.counted, tree.counted(top)
        self._range, self._slots = within, tree.slots
        if within is not None:
            # Only the nodes above the range's two ends lie partly inside it. Their sums are worked
            # out from below, since subtracting what lies outside could cancel all precision.
            env, ends = jnp.arange(len(within.first))[None], jnp.stack([within.first, within.last])
            self._ends = node = tree.node(env, ends)
            self._end_sums = [jnp.where(within.empty[None], 0, tree.counted(tree.read(env, ends)))]
            for height in range(len(self._lower)):
                node = node // FAN_OUT
                self._end_sums.append(computed_once(sum_children(self._children(height, node))))
            top = top.reshape(len(within.first), -1)
            starts = jnp.arange(0, top.size, top.shape[1], jnp.uint32)
            top = self._in_range(len(self._lower), starts, top)
        # The tree stops at a few thousand nodes. The levels above those are summed for each batch.
        self._upper = pyramid(top.reshape(1, -1), FAN_OUT)
        self.total = sum_children(self._upper[-1])
        self.depth = len(self._upper) + len(self._lower)

    def draw(self, quantiles: Array) -> tuple[Array, Array]:
        """The env and slot for `quantiles[depth, ...]` in `[0, 1)`; slot 0 if there is no mass.

        Each level has its own quantile, since one float32 cannot tell millions of slots apart.
        """
        quantile = iter(quantiles)
        node = _descend(jnp.zeros(quantiles.shape[1:], jnp.uint32), self._upper[-1], next(quantile))
        for level in reversed(self._upper[:-1]):
            node = _descend(node, children_of(level, node), next(quantile))
        for height in reversed(range(len(self._lower))):
            node = _descend(node, self._children(height, node), next(quantile))
        return (node // self._slots).astype(jnp.int32), (node % self._slots).astype(jnp.int32)

    def _children(self, height: int, parent: Array) -> Array:
        """The masses of the children of `parent`, which lie `height` levels above the slots."""
        masses = self._counted(children_of(self._lower[height], parent))
        return self._in_range(height, parent * FAN_OUT, masses)

    def _in_range(self, height: int, start: Array, masses: Array) -> Array:
        """The part inside the range of the `masses` of one env's nodes from `start` on."""
        if self._range is None:
            return masses
        span = FAN_OUT**height
        first, last, empty, first_sum, last_sum = (
            take(values, start // (self._slots // span))[..., None]
            for values in (*self._ends, self._range.empty, *self._end_sums[height])
        )
        node = start[..., None] + lax.broadcasted_iota(jnp.uint32, masses.shape, masses.ndim - 1)
        wraps, first, last = first > last, first // span, last // span
        inside = jnp.where(wraps, (node > first) | (node < last), (node > first) & (node < last))
        masses = jnp.where(inside & ~empty, masses, 0)
        return computed_once(
            jnp.where(node == first, first_sum, jnp.where(node == last, last_sum, masses))
        )


def _descend(node: Array, masses: Array, quantile: Array) -> Array:
    """The first child of `node` whose running sum reaches a target above 0, so it has mass."""
    *sums, total = itertools.accumulate(jnp.unstack(masses, axis=-1))
    target = (1 - quantile) * total
    passed = ((below < target).astype(jnp.uint32) for below in sums)
    return computed_once(sum(passed, node * FAN_OUT))
