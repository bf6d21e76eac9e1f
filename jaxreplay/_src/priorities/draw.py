"""Draws eligible transitions in proportion to their masses."""

import jax.numpy as jnp
from jax import Array

from jaxreplay._src.base import randomness
from jaxreplay._src.base.compiler import computed_once
from jaxreplay._src.base.gather import take
from jaxreplay._src.draws.eligibility import Eligibility
from jaxreplay._src.episodes.position import Position
from jaxreplay._src.episodes.state import State
from jaxreplay._src.priorities.tree_sampler import SlotRange, TreeSampler
from jaxreplay._src.priorities.updates import masses_at


def sampler_for(state: State, rule: Eligibility) -> TreeSampler:
    """Covers the transitions eligible under `rule`, whose starts must be those that have a mass."""
    assert state.priorities is not None
    if not rule.trims_ends:
        return TreeSampler(state.priorities.tree)
    bounds = rule.among(state).bounds
    oldest = bounds.skipped + (bounds.counts - 1) * bounds.stride
    first, last = (
        state.steps.behind(state.cursor.step_slot, jnp.where(bounds.counts > 0, ago, 0))
        for ago in (oldest, bounds.skipped)
    )
    return TreeSampler(state.priorities.tree, SlotRange(first, last, bounds.counts == 0))


def draw_by_mass(
    state: State, key: Array, shape: tuple[int, ...], sampler: TreeSampler
) -> tuple[Position, Array]:
    """The transitions drawn, and their masses. With no mass to draw from, all are invalid."""
    quantiles = randomness.quantile(randomness.split(key, (sampler.depth, *shape)))
    env, slot = sampler.draw(computed_once(quantiles))
    ago = state.steps.behind(take(state.cursor.step_slot, env), slot)
    mass = masses_at(state, Position(env, ago, jnp.broadcast_to(sampler.total > 0, shape)))
    return computed_once((Position(env, jnp.where(mass > 0, ago, 0), mass > 0), mass))
