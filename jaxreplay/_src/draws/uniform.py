"""Random draws among the eligible transitions."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._src.base import randomness
from jaxreplay._src.base.gather import computed_once, take
from jaxreplay._src.draws.eligibility import Eligible
from jaxreplay._src.draws.strided import Stretch
from jaxreplay._src.episodes.index import Place
from jaxreplay._src.episodes.state import State
from jaxreplay._src.priorities.masses import masses_at
from jaxreplay._src.priorities.sum_tree import Arc, Urn


class Drawn(NamedTuple):
    places: Place
    probability: Array | None
    weight: Array


def urn(state: State, stretch: Stretch | None) -> Urn:
    """The masses from the oldest to the newest transition of `stretch`, or all of them."""
    assert state.priorities is not None
    if stretch is None:
        return Urn(state.priorities.tree)
    oldest = stretch.skipped + (stretch.counts - 1) * stretch.stride
    first, last = (
        state.rows.behind(state.cursor.row_slot, jnp.where(stretch.counts > 0, ago, 0))
        for ago in (oldest, stretch.skipped)
    )
    return Urn(state.priorities.tree, Arc(first, last, stretch.counts == 0))


def uniform(
    state: State, key: Array, shape: tuple[int, ...], among: Eligible, replace: bool
) -> Drawn:
    places = among.draw(key, shape) if replace else _without_replacement(key, shape, among)
    weight = jnp.ones(shape, jnp.float32)
    if state.shards.count > 1:
        total = among.total.astype(jnp.float32)
        weight *= total / state.shards.max(total)
    return Drawn(places, uniform_chance(state, among, shape), weight)


def by_mass(state: State, key: Array, shape: tuple[int, ...], urn: Urn, beta: Array) -> Drawn:
    quantiles = randomness.quantile(randomness.split(key, (urn.depth, *shape)))
    env, slot = urn.draw(computed_once(quantiles))
    ago = state.rows.behind(take(state.cursor.row_slot, env), slot)
    mass = masses_at(state, Place(env, ago, jnp.broadcast_to(urn.total > 0, shape)))
    places, mass = computed_once((Place(env, jnp.where(mass > 0, ago, 0), mass > 0), mass))

    # `(N * probability) ** -beta` up to a factor. A shard draws its share whatever its total.
    def largest(values: Array) -> Array:
        values = jnp.where(places.valid, values, -jnp.inf)
        return state.shards.max(values.max(range(len(shape))[-1:], keepdims=True))

    weight = (-largest(-mass) / mass) ** jnp.asarray(beta, jnp.float32)
    if state.shards.count > 1:
        weight *= urn.total
        weight /= largest(weight)
    return Drawn(places, chance(state, mass, urn.total), weight)


def uniform_chance(state: State, among: Eligible, shape: tuple[int, ...]) -> Array | None:
    """None where counting the starts would take a pass over the episodes."""
    if not isinstance(among, Stretch):
        return None
    return chance(state, jnp.ones(shape, jnp.float32), among.total)


def chance(state: State, mass: Array, shard_total: Array) -> Array:
    """That one draw, which is equally likely to be any shard's, picks what has `mass`."""
    return (
        mass / jnp.where(shard_total > 0, shard_total, 1).astype(jnp.float32) / state.shards.count
    )


def _without_replacement(key: Array, shape: tuple[int, ...], among: Eligible) -> Place:
    """Rows past the number of transitions are invalid."""
    count, total = math.prod(shape), among.total
    filled = jnp.arange(count, dtype=jnp.int32) < total
    place = among.at(jnp.where(filled, _shuffled(key, count, total), 0).reshape(shape))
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
