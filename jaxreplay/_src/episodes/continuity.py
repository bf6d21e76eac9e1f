"""Whether a step picks up where the previous one left off."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._src.base.bits import as_bits, is_key
from jaxreplay._src.base.compiler import ONE_PASS_WIDTH, largest_of_each, vectorized
from jaxreplay._src.base.pytrees import PyTree, at_least_float32


def continues(
    previous_next_obs: Callable[[], PyTree],
    obs: PyTree,
    among: Array,
    all_identical: Callable[[], Array] | None = None,
) -> Array:
    """Which of the steps `among` have an `obs` that is `previous_next_obs()` up to rounding.

    Args:
        previous_next_obs: A function, so that each comparison reads the store within its own
            kernel. A shared read would be copied to memory first.
        all_identical: A quicker test that they all have the same bits, which may wrongly say no.
    """

    def within_rounding() -> Array:
        return among & _in_all_leaves(_close, previous_next_obs(), obs, among.shape)

    # Nearly always the bits are the same, which is several times cheaper for a CPU to see.
    def bits_first() -> Array:
        same = all_identical() if all_identical else are_identical(previous_next_obs(), obs, among)
        return lax.cond(same, lambda: among, within_rounding)

    return lax.platform_dependent(cpu=bits_first, default=within_rounding)


def are_identical(a: PyTree, b: PyTree, among: Array) -> Array:
    """Whether `a` and `b` have the same bits wherever `among`, along their leading axes, is set."""
    return (_in_all_leaves(_identical, a, b, among.shape) | ~among).all()


def _in_all_leaves(
    matches: Callable[[Array, Array], Array], a: PyTree, b: PyTree, shape: tuple[int, ...]
) -> Array:
    result = jnp.ones(shape, bool)
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        flat = (*shape, math.prod(x.shape[len(shape) :]))
        result &= matches(x.reshape(flat), y.reshape(flat))
    return result


def _identical(a: Array, b: Array) -> Array:
    """Whether all bits along the last axis are equal."""
    if is_key(a.dtype) or as_bits(a).dtype not in (jnp.uint8, jnp.uint16, jnp.uint32, jnp.uint64):
        return (a == b).all(-1)
    differences = vectorized(as_bits(a) ^ as_bits(b))
    if differences.shape[-1] <= ONE_PASS_WIDTH:
        return lax.reduce_or(differences, [differences.ndim - 1]) == 0
    # XLA takes one pass only if there are two arrays to reduce.
    return lax.max(*largest_of_each(differences, differences)) == 0


def _close(a: Array, b: Array) -> Array:
    """Whether all values along the last axis are equal up to float rounding."""
    if not jnp.issubdtype(a.dtype, jnp.inexact):
        return _identical(a, b)
    wide = at_least_float32(a.dtype)
    stored_rounding, computed_rounding = _rounding(a.dtype), _rounding(wide)
    a, b = a.astype(wide), b.astype(wide)
    magnitude = jnp.minimum(jnp.abs(a), jnp.abs(b))
    finite = jnp.isfinite(a) & jnp.isfinite(b)
    error = jnp.where(finite, jnp.abs(a - b), jnp.inf)
    is_close = finite & (error <= stored_rounding * magnitude)
    is_same = (a == b) | (jnp.isnan(a) & jnp.isnan(b))
    largest_other_error, largest_magnitude = largest_of_each(
        jnp.where(is_close | is_same, 0, error), jnp.where(finite, magnitude, 0)
    )
    # A value near zero is often a difference of larger ones, and carries their rounding. Its
    # neighbours hint at that scale; the cap keeps one huge entry from hiding all the others.
    return largest_other_error <= computed_rounding * jnp.minimum(1, largest_magnitude)


def _rounding(dtype: Any) -> float:
    # XLA computes narrow floats in float32, and a few of their ulps would be several percent.
    epsilons = {1: 0, 2: 2}.get(dtype.itemsize, 4)
    return epsilons * float(jnp.finfo(dtype).eps)
