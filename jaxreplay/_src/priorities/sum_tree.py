"""A mass for each slot of each env, and their sums.

Nodes are numbered through all envs, so that the children of node n are `16 n` to `16 n + 15`.
"""

import functools
import itertools

import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._src.base.compiler import computed_once, true_after, vectorized
from jaxreplay._src.base.gather import dropped_unless, entry_of, put, take
from jaxreplay._src.base.pytrees import Replaceable, record, static

# The children of a node fill one cache line.
FAN_OUT = 16
# Summing this many masses for each batch is cheaper than keeping their sums up to date.
_MAX_TOP = 4096
# Within these, no sum overflows float32, and none underflows when a quantile scales it.
MIN_MASS, MAX_MASS = 2.0**-96, 2.0**96


@record
class SumTree(Replaceable):
    """A sum is always computed afresh from its children, so no rounding builds up."""

    levels: tuple[Array, ...]
    """The masses of the slots, then sums of 16 of those, and so on."""
    slots: int = static()
    """Per env, padded so that no node covers slots of two envs."""
    signed: bool = static()
    """Whether a slot may hold a negative number, which counts as a mass of 0."""

    @classmethod
    def of(cls, masses: Array, shards: int = 1, signed: bool = False) -> SumTree:
        """From `masses[envs, slots]`, which may be one of several `shards` of a tree's."""
        max_top = max(_MAX_TOP // (len(masses) * shards), FAN_OUT)
        leaves, *sums = pyramid(masses, max_top)
        if signed:
            _, *sums = pyramid(jnp.maximum(masses, 0), max_top)
        return cls((leaves, *sums), len(leaves) // len(masses), signed)

    def counted(self, values: Array) -> Array:
        """The masses that stored `values` count as."""
        return jnp.maximum(values, 0) if self.signed else values

    def node(self, env: Array, slot: Array) -> Array:
        return entry_of(env, slot, self.slots)

    def read(self, env: Array, slot: Array) -> Array:
        """What a slot stores. In a stack of trees, `env` counts through the envs of them all."""
        return take(self.levels[0].ravel(), self.node(env, slot))

    def write(
        self, env: Array, slot: Array, mass: Array, *, where: Array, repeats: bool = False
    ) -> SumTree:
        """Sets masses. If a slot `repeats` with different ones, the largest wins."""
        where &= true_after(self.levels[-1])
        node, mass, where = jnp.broadcast_arrays(self.node(env, slot), mass, where)
        node, mass, where = node.ravel(), mass.ravel(), where.ravel()
        node, mass, target = computed_once((node, mass, dropped_unless(where, node)))
        leaves = put(self.levels[0], [target], jnp.zeros_like(mass) if repeats else mass)
        levels = [put(leaves, [target], mass, lax.scatter_max) if repeats else leaves]
        for level in self.levels[1:]:
            # A dropped target stays out of bounds, since the level shrinks as much as it does.
            node, target = node // FAN_OUT, target // FAN_OUT
            children = self.counted(children_of(levels[-1], node))
            levels.append(put(level, [target], sum_children(children)))
        return self.replace(levels=tuple(levels))


def pyramid(masses: Array, max_top: int) -> list[Array]:
    """`masses[envs, slots]`, padded, and levels of sums up to at most `max_top` nodes per env."""
    nodes = masses.shape[1]
    depth = next(depth for depth in itertools.count() if nodes <= max_top * FAN_OUT**depth)
    levels = [jnp.pad(masses, ((0, 0), (0, -nodes % FAN_OUT**depth))).ravel()]
    for _ in range(depth):
        levels.append(computed_once(sum_children(levels[-1].reshape(-1, FAN_OUT))))
    return levels


def children_of(level: Array, parent: Array) -> Array:
    """The values in `level` below each `parent`, along a new last axis."""
    return computed_once(vectorized(take(level.reshape(-1, FAN_OUT), parent)))


def sum_children(masses: Array) -> Array:
    """Over the last axis, in one fixed order, so that a rebuilt tree has the same bits."""
    return functools.reduce(jnp.add, jnp.unstack(masses, axis=-1))
