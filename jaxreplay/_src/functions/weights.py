"""The probability and the importance weight of each drawn row.

Each shard draws an equal share of a batch, whatever it holds. Weights make up for that too, so
that weighted estimates equal those of one big buffer.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxreplay._src.draws.eligibility import Eligible
from jaxreplay._src.draws.strided import StridedStarts
from jaxreplay._src.storage.shards import Shards


def probability_of(shards: Shards, mass: Array, shard_total: Array) -> Array:
    """The chance that one draw, which is equally likely to be any shard's, picks this `mass`."""
    return mass / jnp.where(shard_total > 0, shard_total, 1).astype(jnp.float32) / shards.count


def uniform_probability(shards: Shards, among: Eligible, shape: tuple[int, ...]) -> Array | None:
    """None where counting the starts would take a pass over the episodes."""
    if not isinstance(among, StridedStarts):
        return None
    return probability_of(shards, jnp.ones(shape, jnp.float32), among.total)


def uniform_weight(shards: Shards, among: Eligible, shape: tuple[int, ...]) -> Array:
    if shards.count == 1:
        return jnp.ones(shape, jnp.float32)
    total = among.total.astype(jnp.float32)
    return jnp.broadcast_to(total / shards.max(total), shape)


def prioritized_weight(shards: Shards, mass: Array, shard_total: Array, beta: Any) -> Array:
    """`(N * probability) ** -beta`, scaled so that the largest along the last axis is 1."""

    def largest(values: Array) -> Array:
        values = jnp.where(mass > 0, values, -jnp.inf)
        return shards.max(values.max(range(mass.ndim)[-1:], keepdims=True))

    smallest_mass = -largest(-mass)
    weight = (smallest_mass / mass) ** jnp.asarray(beta, jnp.float32)
    if shards.count > 1:
        weight *= shard_total
        weight /= largest(weight)
    return weight
