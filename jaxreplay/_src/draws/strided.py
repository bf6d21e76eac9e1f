"""Starts that are evenly spaced within each env, and so can be counted at once."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxreplay._src.base import randomness
from jaxreplay._src.base.gather import take
from jaxreplay._src.episodes.position import Position, split_rank


class StridedStarts(NamedTuple):
    """In each env, `counts` transitions `stride` apart, numbered through all envs from 0."""

    counts: Array
    skipped: Array
    """How many transitions of each env are newer than its newest start."""
    stride: int = 1

    @property
    def bounds(self) -> StridedStarts:
        """A run of transitions that contains all starts; `PerEpisodeStarts` has one too."""
        return self

    @property
    def total(self) -> Array:
        return self.counts.sum(dtype=jnp.int32)

    def at(self, rank: Array) -> Position:
        """The starts numbered `rank`, which is below `total` unless that is 0."""
        env, rank = split_rank(self.counts, rank)
        # With no start at all, `skipped` may point beyond the ring.
        ago = jnp.where(self.total > 0, rank * self.stride + take(self.skipped, env), 0)
        return Position(env, ago, jnp.broadcast_to(self.total > 0, env.shape))

    def draw(self, key: Array, shape: tuple[int, ...]) -> Position:
        """Uniform draws."""
        return self.at(randomness.below(randomness.split(key, shape), self.total))

    def restrict(self, position: Position) -> Position:
        """`position`, invalid where it is no start."""
        rank, remainder = jnp.divmod(position.ago - take(self.skipped, position.env), self.stride)
        return position.only(
            (remainder == 0) & (rank >= 0) & (rank < take(self.counts, position.env))
        )
