"""A mass for each slot of each env, and draws in proportion to them."""

import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxreplay.pytrees import record
from jaxreplay.storage.gather import DROP, computed_once, dropped_unless, entry_of, gather, put, take

# The children of a node fill one cache line.
_FAN_OUT = 16
# Summing this many masses for each draw is cheaper than keeping their sums up to date.
_MAX_TOP = 4096
# Within these, no sum overflows float32 and no share of one underflows.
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
    """Each is `[envs, nodes]`, from the slots upwards."""

    @classmethod
    def of(cls, masses: Array, shards: int = 1) -> "SumTree":
        """From `masses[envs, slots]`, which may be one of several `shards` of a tree's."""
        return cls(tuple(_pyramid(masses, _MAX_TOP // shards)))

    def read(self, env: Array, slot: Array) -> Array:
        """In a stack of trees, `env` counts through the envs of them all."""
        return take(self.levels[0].ravel(), _entry(self.levels[0], env, slot))

    def write(
        self, env: Array, slot: Array, mass: Array, *, where: Array, repeats: bool = False
    ) -> "SumTree":
        """Sets masses. If a slot `repeats` with different ones, the largest wins."""
        env, node, mass, where = (x.ravel() for x in jnp.broadcast_arrays(env, slot, mass, where))

        def written(level: Array, node: Array, values: Array, scatter: Any = lax.scatter) -> Array:
            entry = dropped_unless(where, _entry(level, env, node))
            return put(level.ravel(), entry, values, scatter).reshape(level.shape)

        levels = [written(self.levels[0], node, jnp.zeros_like(mass) if repeats else mass)]
        if repeats:
            levels[0] = written(levels[0], node, mass, lax.scatter_max)
        for level in self.levels[1:]:
            node = node // _FAN_OUT
            levels.append(written(level, node, _sum(_children(levels[-1], env, node))))
        return dataclasses.replace(self, levels=tuple(levels))


class Urn:
    """Draws from a tree, or from an arc of it.

    Attributes:
        total: The mass that is drawn from.
        depth: How many random numbers a draw takes.
    """

    def __init__(self, tree: SumTree, arc: Arc | None = None) -> None:
        *self._lower, top = tree.levels
        self._arc, self._top_width = arc, top.shape[1]
        if arc is not None:
            # Only the nodes above the arc's two ends lie partly inside it. Their sums are worked
            # out from below, since subtracting what lies outside could cancel all precision.
            env, node = jnp.arange(len(top), dtype=jnp.int32), jnp.stack([arc.first, arc.last])
            self._end_sums = [jnp.where(arc.empty, 0, tree.read(env[None], node))]
            for height in range(len(self._lower)):
                node = node // _FAN_OUT
                self._end_sums.append(_sum(self._children(height, env[None], node)))
            top = self._within_arc(len(self._lower), env, jnp.zeros_like(env), top)
        self._upper = _pyramid(top.reshape(1, -1), _FAN_OUT)
        self.total = _sum(self._upper[-1][0])
        self.depth = len(self._upper) + len(self._lower)

    def draw(self, quantiles: Array) -> tuple[Array, Array]:
        """The env and slot for `quantiles[depth, ...]` in `[0, 1)`; slot 0 if there is no mass.

        Each level has its own quantile, since one float32 cannot tell millions of slots apart.
        """
        quantile = iter(quantiles)
        node = _choose(self._upper[-1], next(quantile).ravel()).reshape(quantiles.shape[1:])
        for level in reversed(self._upper[:-1]):
            node = node * _FAN_OUT + _choose(_children(level, jnp.int32(0), node), next(quantile))
        env, node = (
            lax.div(node, jnp.int32(self._top_width)),
            lax.rem(node, jnp.int32(self._top_width)),
        )
        for height in reversed(range(len(self._lower))):
            node = node * _FAN_OUT + _choose(self._children(height, env, node), next(quantile))
        return env, node

    def _children(self, height: int, env: Array, parent: Array) -> Array:
        masses = _children(self._lower[height], env, parent, gather)
        return self._within_arc(height, env, parent * _FAN_OUT, masses)

    def _within_arc(self, height: int, env: Array, start: Array, masses: Array) -> Array:
        """The part inside the arc of consecutive nodes' `masses`."""
        if self._arc is None:
            return masses
        first, last, empty, first_sum, last_sum = (
            take(values, env)[..., None] for values in (*self._arc, *self._end_sums[height])
        )
        node = start[..., None] + lax.broadcasted_iota(jnp.int32, masses.shape, masses.ndim - 1)
        wraps, first, last = first > last, first // _FAN_OUT**height, last // _FAN_OUT**height
        inside = jnp.where(wraps, (node > first) | (node < last), (node > first) & (node < last))
        masses = jnp.where(inside & ~empty, masses, 0)
        return jnp.where(node == first, first_sum, jnp.where(node == last, last_sum, masses))


def _pyramid(masses: Array, max_top: int) -> list[Array]:
    """`masses[rows, nodes]` and the levels of sums above them."""
    rows, nodes = masses.shape
    if masses.size <= max_top or nodes == 1:
        return [masses]
    masses = jnp.pad(masses, ((0, 0), (0, -nodes % _FAN_OUT)))
    return [masses, *_pyramid(_sum(masses.reshape(rows, -1, _FAN_OUT)), max_top)]


def _entry(level: Array, env: Array, node: Array) -> Array:
    return entry_of(*jnp.broadcast_arrays(env, node), level.shape[-1])


def _children(level: Array, env: Array, parent: Array, read: Any = take) -> Array:
    entry = entry_of(*jnp.broadcast_arrays(env, parent), level.shape[-1] // _FAN_OUT)
    return read(level.reshape(-1, _FAN_OUT), entry)


def _sum(masses: Array) -> Array:
    """Over the last axis, in one fixed order, so that a rebuilt tree has the same bits."""
    return functools.reduce(jnp.add, jnp.unstack(masses, axis=-1))


def _choose(masses: Array, quantile: Array) -> Array:
    """A position on the last axis. The running sum must rise there, so its mass is not zero."""
    *sums, total = itertools.accumulate(jnp.unstack(masses, axis=-1))
    target = (1 - quantile) * total
    passed = ((below < target).astype(jnp.int32) for below in sums)
    return computed_once(sum(passed, jnp.zeros(quantile.shape, jnp.int32)))
