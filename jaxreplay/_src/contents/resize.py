"""Moving a buffer's contents into rings of another size."""

import dataclasses
import functools

import jax.numpy as jnp
from jax import Array

from jaxreplay._src.base.devices import jit_on_state
from jaxreplay._src.base.gather import take
from jaxreplay._src.base.memory import check_fits
from jaxreplay._src.episodes.append import evict_overwritten
from jaxreplay._src.episodes.index import Place
from jaxreplay._src.episodes.records import episode_slot_of, flags_of, tag_of
from jaxreplay._src.episodes.state import State, check_state, ring_sizes
from jaxreplay._src.priorities.masses import masses_at
from jaxreplay._src.priorities.sum_tree import SumTree


def resize(state: State, capacity: int) -> State:
    """A buffer of another capacity that holds each env's newest transitions, as far as they fit.

    Indices, open episodes, priorities and counters carry over. Both buffers are in memory at once.
    """
    check_state(state)
    sizes = ring_sizes(capacity, state.envs, state.mean_episode_length)
    check_fits(state.abstract(*sizes), beside=state)
    return _resize(state, *sizes)


@jit_on_state(static_argnums=(1, 2))
def _resize(state: State, slots: int, observation_slots: int) -> State:
    moved = functools.partial(_moved, slots, observation_slots)
    return state.shards.write(moved, state).fingerprinted()


def _moved(slots: int, observation_slots: int, state: State) -> State:
    old = state.cursor
    cursor = old._replace(
        size=jnp.minimum(old.size, slots),
        row_slot=jnp.full_like(old.size, slots - 1),
        next_obs_slot=jnp.full_like(old.size, observation_slots - 1),
        episode_slot=jnp.full_like(old.size, slots - 1),
    )

    def retag(env: Array, tag: Array) -> Array:
        episodes_ago = state.episodes.behind(take(old.episode_slot, env), episode_slot_of(tag))
        return tag_of(jnp.maximum(slots - 1 - episodes_ago, 0), *flags_of(tag))

    rows = state.rows.resized(slots, newest=old.row_slot)
    resized = dataclasses.replace(
        state,
        rows=rows if state.holds_items else rows.map_first(retag),
        observations=state.observations.resized(observation_slots, newest=old.next_obs_slot),
        episodes=state.episodes.resized(slots, newest=old.episode_slot),
        cursor=cursor,
    )
    resized = evict_overwritten(resized, at_most=slots)
    if state.priorities is None:
        return resized
    env, slot = jnp.indices((state.envs, slots), jnp.int32)
    ago = slots - 1 - slot
    masses = masses_at(state, Place.of(state, env, ago, ago < take(resized.cursor.size, env)))
    priorities = dataclasses.replace(state.priorities, tree=SumTree.of(masses, state.shards.count))
    return dataclasses.replace(resized, priorities=priorities)
