"""Which transitions a view may be read around: the one rule that every draw and read shares."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._src.base.pytrees import is_concrete
from jaxreplay._src.draws.per_episode import Scattered
from jaxreplay._src.draws.starts import Starts
from jaxreplay._src.draws.strided import Stretch
from jaxreplay._src.episodes.index import Place
from jaxreplay._src.episodes.reader import Reader
from jaxreplay._src.episodes.state import State

Eligible = Stretch | Scattered


def eligible(
    state: State, starts: Starts = Starts(), history: int = 0, lookahead: Any = None
) -> Eligible:
    """The `starts` whose episode is held `history` steps back and `lookahead` steps on.

    An episode's true start or end also suffices, so only each env's oldest and newest can fail
    those two.
    """
    if not is_concrete(history):
        raise TypeError("A view's history cannot be traced. Declare it with jaxreplay.static().")
    if starts.length > state.rows.slots:
        raise ValueError(
            f"This view needs {starts.length} consecutive steps, but each env holds at most "
            f"{state.rows.slots}, its share of the capacity. Raise the capacity."
        )
    cursor = state.cursor
    stop, skipped = cursor.size, jnp.zeros_like(cursor.size)
    if history > 0:

        def without_history(env: Array, size: Array) -> Array:
            oldest = Reader(state, Place(env, jnp.maximum(size - 1, 0), size > 0))
            return jnp.where(oldest.elapsed > 0, jnp.minimum(history, oldest.steps_after + 1), 0)

        stop -= jax.vmap(without_history)(jnp.arange(len(stop), dtype=jnp.int32), stop)
    if lookahead is not None:
        skipped = jnp.clip(jnp.asarray(lookahead, jnp.int32), 0, cursor.open_length)
    if not starts.cross:
        stretch = Stretch(jnp.maximum(stop - skipped, 0), skipped)
        return stretch if starts == Starts() else Scattered(state, starts, stretch)

    stride = starts.stride
    skipped = jnp.maximum(skipped, starts.length - 1)
    written = cursor.era % stride * (2**32 % stride) + cursor.serial % stride
    skipped += ((written % stride).astype(jnp.int32) - 1 - skipped) % stride
    return Stretch(jnp.maximum(-((skipped - stop) // stride), 0), skipped, stride)
