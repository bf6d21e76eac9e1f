"""A mass for each slot of each env, and draws in proportion to them.

Nodes are numbered through all envs, so that the children of node n are `16 n` to `16 n + 15`.
"""

import dataclasses
import functools
import itertools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._src.base.gather import computed_once, entry_of, gather, put, take, true_after
from jaxreplay._src.base.pytrees import record, static

# The children of a node fill one cache line.
_FAN_OUT = 16
# Summing this many masses for each batch is cheaper than keeping their sums up to date.
_MAX_TOP = 4096
# Within these, no sum overflows float32, and none underflows when a quantile scales it.
MIN_MASS, MAX_MASS = 2.0**-96, 2.0**96


class Arc(NamedTuple):
    """In each env, the slots from `first` to `last`, which may wrap around the ring."""

    first: Array
    last: Array
    empty: Array


@record
class SumTree:
    """A sum is always computed afresh from its children, so no rounding builds up."""

    levels: tuple[Array, ...]
    """From the slots upwards."""
    slots: int = static()
    """An env's, padded so that each level has a whole number of nodes for it."""

    @classmethod
    def of(cls, masses: Array, shards: int = 1) -> "SumTree":
        """From `masses[envs, slots]`, which may be one of several `shards` of a tree's."""
        max_top = max(_MAX_TOP // (len(masses) * shards), _FAN_OUT)
        levels = _pyramid(masses, max_top)
        return cls(tuple(levels), slots=len(levels[0]) // len(masses))

    def node(self, env: Array, slot: Array) -> Array:
        return entry_of(env, slot, self.slots)

    def read(self, env: Array, slot: Array) -> Array:
        """In a stack of trees, `env` counts through the envs of them all."""
        return take(self.levels[0].ravel(), self.node(env, slot))

    def write(
        self, env: Array, slot: Array, mass: Array, *, where: Array, repeats: bool = False
    ) -> "SumTree":
        """Sets masses. If a slot `repeats` with different ones, the largest wins."""
        where &= true_after(self.levels[-1])
        node, mass, where = jnp.broadcast_arrays(self.node(env, slot), mass, where)
        node, mass, where = computed_once((node.ravel(), mass.ravel(), where.ravel()))
        leaves = put(self.levels[0], [node], jnp.zeros_like(mass) if repeats else mass, where=where)
        levels = [
            put(leaves, [node], mass, where=where, scatter=lax.scatter_max) if repeats else leaves
        ]
        for level in self.levels[1:]:
            node = node // _FAN_OUT
            levels.append(put(level, [node], _sum(take(_families(levels[-1]), node)), where=where))
        return dataclasses.replace(self, levels=tuple(levels))


class Urn:
    """Draws from a tree, or from an arc of it.

    Attributes:
        total: The mass that is drawn from.
        depth: How many random numbers a draw takes.
    """

    def __init__(self, tree: SumTree, arc: Arc | None = None) -> None:
        *self._lower, top = tree.levels
        self._arc, self._slots = arc, tree.slots
        if arc is not None:
            # Only the nodes above the arc's two ends lie partly inside it. Their sums are worked
            # out from below, since subtracting what lies outside could cancel all precision.
            env, ends = jnp.arange(len(arc.first))[None], jnp.stack([arc.first, arc.last])
            self._ends = node = tree.node(env, ends)
            self._end_sums = [jnp.where(arc.empty[None], 0, tree.read(env, ends))]
            for height in range(len(self._lower)):
                node = node // _FAN_OUT
                self._end_sums.append(computed_once(_sum(self._children(height, node))))
            top = top.reshape(len(arc.first), -1)
            starts = jnp.arange(0, top.size, top.shape[1], jnp.uint32)
            top = self._within_arc(len(self._lower), starts, top)
        self._upper = _pyramid(top.reshape(1, -1), _FAN_OUT)
        self.total = _sum(self._upper[-1])
        self.depth = len(self._upper) + len(self._lower)

    def draw(self, quantiles: Array) -> tuple[Array, Array]:
        """The env and slot for `quantiles[depth, ...]` in `[0, 1)`; slot 0 if there is no mass.

        Each level has its own quantile, since one float32 cannot tell millions of slots apart.
        """
        quantile = iter(quantiles)
        node = _descend(jnp.zeros(quantiles.shape[1:], jnp.uint32), self._upper[-1], next(quantile))
        for level in reversed(self._upper[:-1]):
            node = _descend(node, take(_families(level), node), next(quantile))
        for height in reversed(range(len(self._lower))):
            node = _descend(node, self._children(height, node), next(quantile))
        return (node // self._slots).astype(jnp.int32), (node % self._slots).astype(jnp.int32)

    def _children(self, height: int, parent: Array) -> Array:
        masses = gather(_families(self._lower[height]), parent)
        return self._within_arc(height, parent * _FAN_OUT, masses)

    def _within_arc(self, height: int, start: Array, masses: Array) -> Array:
        """The part inside the arc of the `masses` of one env's nodes from `start` on."""
        if self._arc is None:
            return masses
        span = _FAN_OUT**height
        first, last, empty, first_sum, last_sum = (
            take(values, start // (self._slots // span))[..., None]
            for values in (*self._ends, self._arc.empty, *self._end_sums[height])
        )
        node = start[..., None] + lax.broadcasted_iota(jnp.uint32, masses.shape, masses.ndim - 1)
        wraps, first, last = first > last, first // span, last // span
        inside = jnp.where(wraps, (node > first) | (node < last), (node > first) & (node < last))
        masses = jnp.where(inside & ~empty, masses, 0)
        return computed_once(
            jnp.where(node == first, first_sum, jnp.where(node == last, last_sum, masses))
        )


def _pyramid(masses: Array, max_top: int) -> list[Array]:
    """`masses[rows, nodes]`, padded, and levels of sums up to one of at most `max_top` a row."""
    nodes = masses.shape[1]
    depth = next(depth for depth in itertools.count() if nodes <= max_top * _FAN_OUT**depth)
    levels = [jnp.pad(masses, ((0, 0), (0, -nodes % _FAN_OUT**depth))).ravel()]
    for _ in range(depth):
        levels.append(computed_once(_sum(_families(levels[-1]))))
    return levels


def _families(level: Array) -> Array:
    return level.reshape(-1, _FAN_OUT)


def _sum(masses: Array) -> Array:
    """Over the last axis, in one fixed order, so that a rebuilt tree has the same bits."""
    return functools.reduce(jnp.add, jnp.unstack(masses, axis=-1))


def _descend(node: Array, masses: Array, quantile: Array) -> Array:
    """One of `node`'s children. The running sum must rise there, so its mass is not zero."""
    *sums, total = itertools.accumulate(jnp.unstack(masses, axis=-1))
    target = (1 - quantile) * total
    passed = ((below < target).astype(jnp.uint32) for below in sums)
    return computed_once(sum(passed, node * _FAN_OUT))
