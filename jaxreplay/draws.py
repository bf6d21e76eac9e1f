"""Which transitions a view may be read around, and random draws among them."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay import randomness
from jaxreplay.episodes.index import Place
from jaxreplay.episodes.reader import Reader
from jaxreplay.episodes.state import State
from jaxreplay.episodes.stretch import Stretch
from jaxreplay.pytrees import is_concrete
from jaxreplay.storage.gather import take


def eligible(state: State, history: int, lookahead: Any = None) -> Stretch:
    """The transitions whose episode is held `history` steps back and `lookahead` steps on.

    An episode's true start or end also suffices, so only each env's oldest and newest can fail.
    """
    if not is_concrete(history):
        raise TypeError("A view's history cannot be traced. Declare it with jaxreplay.static().")
    held = Stretch.held(state)
    counts, skipped = held.counts, held.skipped
    if history > 0:

        def without_history(env: Array, size: Array) -> Array:
            oldest = Reader(state, Place(env, jnp.maximum(size - 1, 0), size > 0))
            return jnp.where(oldest.elapsed > 0, jnp.minimum(history, oldest.steps_after + 1), 0)

        counts -= jax.vmap(without_history)(jnp.arange(len(counts), dtype=jnp.int32), counts)
    if lookahead is not None:
        skipped = jnp.clip(jnp.asarray(lookahead, jnp.int32), 0, state.cursor.open_length)
    return Stretch(jnp.maximum(counts - skipped, 0), skipped)


def with_replacement(key: Array, shape: tuple[int, ...], among: Stretch) -> Place:
    return among.at(randomness.below(randomness.split(key, shape), among.total))


def without_replacement(key: Array, shape: tuple[int, ...], among: Stretch) -> Place:
    """Rows past the number of transitions are invalid."""
    count = math.prod(shape)
    filled = jnp.arange(count, dtype=jnp.int32) < among.total
    place = among.at(jnp.where(filled, _shuffled(key, count, among.total), 0).reshape(shape))
    return Place(place.env, place.ago, filled.reshape(shape))


def _shuffled(key: Array, count: int, total: Array) -> Array:
    """The start of a Fisher-Yates shuffle of `range(total)`, worked out with no such array.

    Step i takes the value at a random position from i on, and leaves there the value that
    position i held.
    """
    step = jnp.arange(count, dtype=jnp.int32)
    keys = randomness.split(key, (count,))
    target = step + randomness.below(keys, jnp.maximum(total - step, 1))

    # Position i held what the last step to target it left there, and so on back to a step whose
    # position was untouched. Each round doubles the length of the chains followed.
    swapped = jnp.where(target > step, target, count)
    source = jnp.full_like(step, -1).at[swapped].max(step, mode="drop")
    source = jnp.where(source < 0, step, source)
    left = lax.fori_loop(0, count.bit_length(), lambda _, hop: take(hop, hop), source)

    target, step = lax.sort((target, step), num_keys=1, is_stable=True)
    repeated = (target == jnp.roll(target, 1)) & (step > jnp.roll(step, 1))
    taken = jnp.where(repeated, take(left, jnp.roll(step, 1)), target)
    return jnp.zeros_like(step).at[step].set(taken)
