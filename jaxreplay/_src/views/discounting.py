"""Discounted sums, in at least float32: a 16-bit float cannot even hold 0.99."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._src.base.pytrees import along_leading_axes, at_least_float32, zero_unless


def powers(gamma: Any, highest: int, reward_dtype: Any) -> Array:
    """`gamma**0..gamma**highest`."""
    gamma = jnp.asarray(gamma, at_least_float32(reward_dtype))
    return lax.associative_scan(jnp.multiply, jnp.where(jnp.arange(highest + 1) == 0, 1, gamma))


def discounted_sum(rewards: Array, discounts: Array, steps: Array) -> Array:
    """The sum of `discounts[k] * rewards[k]` over `k < steps`."""
    terms = along_leading_axes(discounts[: len(rewards)], rewards) * rewards.astype(discounts.dtype)
    return zero_unless(jnp.arange(len(rewards), dtype=jnp.int32) < steps, terms).sum(0)
