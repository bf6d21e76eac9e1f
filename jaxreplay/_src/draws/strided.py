"""A run of evenly spaced transitions in each env, numbered through from 0."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._src.base import randomness
from jaxreplay._src.base.gather import computed_once, take
from jaxreplay._src.episodes.index import Place
from jaxreplay._src.episodes.state import State


class Stretch(NamedTuple):
    counts: Array
    skipped: Array
    """How many newer transitions each env has."""
    stride: int = 1

    @classmethod
    def held(cls, state: State) -> "Stretch":
        return cls(state.cursor.size, jnp.zeros_like(state.cursor.size))

    @property
    def stretch(self) -> "Stretch":
        """As for scattered starts, the stretch that they all lie in."""
        return self

    @property
    def total(self) -> Array:
        return self.counts.sum(dtype=jnp.int32)

    def at(self, rank: Array) -> Place:
        """The transitions numbered `rank`, which is below `total` unless that is 0."""
        counts = self.counts

        def by_division() -> tuple[Array, Array]:
            env = lax.div(rank, counts[0])
            return env, rank - env * counts[0]

        def by_search(method: str = "scan") -> tuple[Array, Array]:
            firsts = jnp.cumsum(counts, dtype=jnp.int32) - counts
            env = jnp.searchsorted(firsts, rank, side="right", method=method).astype(jnp.int32) - 1
            return env, rank - take(firsts, env)

        # Both give the same answer, and envs usually advance together. An accelerator would wait
        # for the host at a branch or a loop.
        evenly_filled = (counts == counts[0]).all() & (counts[0] > 0)
        env, ago = lax.platform_dependent(
            cpu=lambda: computed_once(lax.cond(evenly_filled, by_division, by_search)),
            default=lambda: by_search("scan_unrolled"),
        )
        # An empty stretch may skip more than a ring holds.
        ago = jnp.where(self.total > 0, ago * self.stride + take(self.skipped, env), 0)
        return Place(env, ago, jnp.broadcast_to(self.total > 0, env.shape))

    def draw(self, key: Array, shape: tuple[int, ...]) -> Place:
        """Uniform draws."""
        return self.at(randomness.below(randomness.split(key, shape), self.total))

    def restrict(self, place: Place) -> Place:
        """`place`, invalid where it lies outside."""
        rank, remainder = jnp.divmod(place.ago - take(self.skipped, place.env), self.stride)
        inside = (remainder == 0) & (rank >= 0) & (rank < take(self.counts, place.env))
        return Place(place.env, place.ago, place.valid & inside)
