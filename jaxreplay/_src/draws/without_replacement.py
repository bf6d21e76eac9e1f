"""Uniform draws in which no transition appears twice."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._src.base import randomness
from jaxreplay._src.base.gather import take
from jaxreplay._src.draws.eligibility import Eligible
from jaxreplay._src.episodes.position import Position


def draw_without_replacement(key: Array, shape: tuple[int, ...], among: Eligible) -> Position:
    """Rows past the number of eligible transitions are invalid."""
    count, total = math.prod(shape), among.total
    filled = jnp.arange(count, dtype=jnp.int32) < total
    position = among.at(jnp.where(filled, _shuffled(key, count, total), 0).reshape(shape))
    return Position(position.env, position.ago, filled.reshape(shape))


def _shuffled(key: Array, count: int, total: Array) -> Array:
    """The first `count` values of a Fisher-Yates shuffle of `range(total)`, with no such array.

    Swap i takes the value of a random cell from i on, its target, and leaves there the value that
    cell i held. All targets can be drawn at once, and what each swap finds follows from them.
    """
    swap = jnp.arange(count, dtype=jnp.int32)
    keys = randomness.split(key, (count,))
    target = swap + randomness.below(keys, jnp.maximum(total - swap, 1))

    # Cell i held what the last swap to target it left there, and so on back to a swap whose cell
    # was untouched. Each round doubles the length of the chains followed.
    targeted = jnp.where(target > swap, target, count)
    source = jnp.full_like(swap, -1).at[targeted].max(swap, mode="drop")
    source = jnp.where(source < 0, swap, source)
    left = lax.fori_loop(0, count.bit_length(), lambda _, hop: take(hop, hop), source)

    # A swap finds what the previous one with its target left, or else the cell's own number.
    target, swap = lax.sort((target, swap), num_keys=1, is_stable=True)
    repeated = (target == jnp.roll(target, 1)) & (swap > jnp.roll(swap, 1))
    taken = jnp.where(repeated, take(left, jnp.roll(swap, 1)), target)
    return jnp.zeros_like(swap).at[swap].set(taken)
