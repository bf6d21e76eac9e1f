"""Keeps priorities in step with the store: exactly the held starts have mass."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxreplay._src.base.gather import take
from jaxreplay._src.draws.eligibility import eligible
from jaxreplay._src.episodes.index import Place
from jaxreplay._src.episodes.state import State
from jaxreplay._src.priorities.sum_tree import MAX_MASS, MIN_MASS


def after_write(before: State, after: State, time: int) -> State:
    """Gives the largest recent mass to what a write of up to `time` steps has made a start."""
    if after.priorities is None:
        return after
    starts, slots, size = after.priorities.starts, after.rows.slots, after.cursor.size
    added = (after.cursor.serial - before.cursor.serial).astype(jnp.int32)[None]

    def run(first: Array | int, count: Array, at_most: int) -> Array:
        """How long ago `count` consecutive steps were written, padded with -1."""
        rank = jnp.arange(min(at_most, slots), dtype=jnp.int32)[:, None]
        return jnp.where(rank < count, first + rank, -1)

    # None of these has a mass to keep.
    runs = [run(0, added, time)]
    if starts.length > 1:
        runs.append(run(starts.length - 1, added, time))
    if starts.whole_episodes:
        was_open = before.cursor.open_length[None]
        runs.append(run(added + was_open - 1, was_open, 1))
    if after.evicts_early:
        runs.append(run(size[None], before.cursor.size[None] + added - size[None], 2 * time))
    ago = jnp.concatenate(runs)
    if not ago.size:
        return after

    env = jnp.indices(ago.shape, jnp.int32)[1]
    in_ring = (ago >= 0) & (ago < slots)
    place = eligible(after, starts).restrict(Place.of(after, env, ago, in_ring))
    slot = after.rows.behind(take(after.cursor.row_slot, env), jnp.where(in_ring, ago, 0))
    mass = jnp.where(place.valid, after.priorities.largest, 0)
    tree = after.priorities.tree.write(env, slot, mass, where=in_ring)
    return dataclasses.replace(after, priorities=dataclasses.replace(after.priorities, tree=tree))


def with_errors(state: State, place: Place, errors: Array) -> State:
    """Sets the masses of the valid places from their errors."""
    old = state.priorities
    assert old is not None
    place = eligible(state, old.starts).restrict(place)
    finite = jnp.isfinite(errors)
    priority = jnp.abs(errors) + old.epsilon
    # Not every backend's power is exact for an exponent of 1.
    mass = jnp.where(old.alpha == 1, priority, priority**old.alpha)
    mass = jnp.where(mass > 0, jnp.clip(mass, MIN_MASS, MAX_MASS), 0)
    known = place.valid & finite
    extremes = [signed.max(where=known, initial=-jnp.inf) for signed in (mass, -mass)]
    highest, minus_lowest = state.shards.max(jnp.stack(extremes))

    # If a transition whose error is NaN kept its mass, it would stay among the likeliest for good.
    mass = jnp.where(finite, mass, -minus_lowest)
    written = place.valid & (highest >= 0)
    # Halving forgets an outlier, and the initial mass of 1, within a few dozen updates.
    largest = jnp.where(highest > 0, jnp.maximum(old.largest / 2, highest), old.largest)
    priorities = dataclasses.replace(
        old,
        tree=old.tree.write(place.env, place.slot(state), mass, where=written, repeats=True),
        largest=largest,
        skipped=old.skipped + state.shards.sum((place.valid & ~finite).sum(dtype=jnp.uint32)),
    )
    return dataclasses.replace(state, priorities=priorities)


def masses_at(state: State, place: Place) -> Array:
    assert state.priorities is not None
    return jnp.where(place.valid, state.priorities.tree.read(place.env, place.slot(state)), 0)
