"""Whether a step picks up where the previous one left off."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay.pytrees import PyTree
from jaxreplay.storage.packing import as_bits

_ULPS = 4


def continues(previous_next_obs: PyTree, obs: PyTree, among: Array) -> Array:
    """Which of the steps `among` have an `obs` that is `previous_next_obs` up to rounding."""

    def in_all_leaves(matches: Callable[[Array, Array], Array]) -> Array:
        result = among
        for a, b in zip(jax.tree.leaves(previous_next_obs), jax.tree.leaves(obs), strict=True):
            shape = (*among.shape, a.size // among.size)
            result &= matches(a.reshape(shape), b.reshape(shape))
        return result

    # Nearly always the bits are the same, which is several times cheaper to see.
    all_identical = (in_all_leaves(_identical) == among).all()
    return lax.cond(all_identical, lambda: among, lambda: in_all_leaves(_close))


def _identical(a: Array, b: Array) -> Array:
    a, b = as_bits(a), as_bits(b)
    if not jnp.issubdtype(a.dtype, jnp.integer):
        return (a == b).all(-1)
    return lax.reduce_or(a ^ b, (a.ndim - 1,)) == 0


def _close(a: Array, b: Array) -> Array:
    if not jnp.issubdtype(a.dtype, jnp.inexact):
        return _identical(a, b)
    # XLA computes narrow floats in float32 and rounds the result.
    wide = a.dtype if a.dtype.itemsize >= 4 else jnp.float32
    stored_eps, computed_eps = float(jnp.finfo(a.dtype).eps), float(jnp.finfo(wide).eps)
    a, b = a.astype(wide), b.astype(wide)
    magnitude = jnp.minimum(jnp.abs(a), jnp.abs(b))
    finite = jnp.isfinite(a) & jnp.isfinite(b)
    # A value near zero is often a difference of larger ones, and carries their rounding. Its
    # neighbours hint at that scale; the cap keeps one huge entry from hiding all the others.
    scale = jnp.minimum(1, magnitude.max(-1, keepdims=True, where=finite, initial=0))
    tolerance = _ULPS * jnp.maximum(stored_eps * magnitude, computed_eps * scale)
    within = finite & (jnp.abs(a - b) <= tolerance)
    return (within | (a == b) | (jnp.isnan(a) & jnp.isnan(b))).all(-1)
