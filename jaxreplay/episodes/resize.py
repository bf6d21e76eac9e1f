"""Moving a buffer's contents into rings of another size."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jaxreplay.episodes.append import evict_overwritten
from jaxreplay.episodes.state import State, check_state, ring_sizes


def resize(state: State, capacity: int) -> State:
    """A buffer of another capacity that holds each env's newest transitions, as far as they fit.

    Indices, open episodes and counters carry over. Both buffers are in memory at once.
    """
    check_state(state)
    return _resize(state, *ring_sizes(capacity, state.rows.envs, state.mean_episode_length))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _resize(state: State, slots: int, observation_slots: int) -> State:
    old = state.cursor
    cursor = old._replace(
        size=jnp.minimum(old.size, slots),
        row_slot=jnp.full_like(old.size, slots - 1),
        next_obs_slot=jnp.full_like(old.size, observation_slots - 1),
        episode_slot=jnp.full_like(old.size, slots - 1),
    )
    rows = state.rows.resized(slots, newest=old.row_slot)
    slot, env = jnp.indices((slots, rows.envs), dtype=jnp.int32)
    row = rows.read(env, slot)
    episodes_ago = state.episodes.behind(old.episode_slot[None], row.episode_slot)
    row = row.in_episode(jnp.maximum(slots - 1 - episodes_ago, 0))
    resized = dataclasses.replace(
        state,
        rows=rows.write(slot, row, where=jnp.ones(slot.shape, bool)),
        observations=state.observations.resized(observation_slots, newest=old.next_obs_slot),
        episodes=state.episodes.resized(slots, newest=old.episode_slot),
        cursor=cursor,
    )
    return evict_overwritten(resized, at_most=slots)
