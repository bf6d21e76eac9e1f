"""Moving a buffer's contents into rings of another size."""

import jax.numpy as jnp
from jax import Array

from jaxreplay._src.base.gather import take
from jaxreplay._src.contents.layout import Layout
from jaxreplay._src.episodes.append import evict_overwritten
from jaxreplay._src.episodes.position import Position
from jaxreplay._src.episodes.records import episode_slot_of, flags_of, tag_of
from jaxreplay._src.episodes.state import State
from jaxreplay._src.priorities.sum_tree import SumTree
from jaxreplay._src.priorities.updates import stored_at


def resized(state: State, layout: Layout) -> State:
    """One shard's newest transitions, as far as they fit, ending at each ring's last slot."""
    old, slots, observation_slots = (
        state.cursor,
        layout.capacity_per_env,
        layout.observations_per_env,
    )

    def retag(env: Array, tag: Array) -> Array:
        episodes_ago = state.episodes.behind(take(old.episode_slot, env), episode_slot_of(tag))
        return tag_of(jnp.maximum(slots - 1 - episodes_ago, 0), *flags_of(tag))

    steps = state.steps.resized(slots, newest=old.step_slot)
    moved = state.replace(
        steps=steps if state.holds_items else steps.map_first(retag),
        observations=state.observations.resized(observation_slots, newest=old.next_obs_slot),
        episodes=state.episodes.resized(slots, newest=old.episode_slot),
        cursor=old.replace(
            size=jnp.minimum(old.size, slots),
            step_slot=jnp.full_like(old.size, slots - 1),
            next_obs_slot=jnp.full_like(old.size, observation_slots - 1),
            episode_slot=jnp.full_like(old.size, slots - 1),
        ),
        fingerprint=layout.abstract().fingerprint,
    )
    moved = evict_overwritten(moved, at_most=slots)
    if state.priorities is None:
        return moved
    env, slot = jnp.indices((state.envs, slots), jnp.int32)
    ago = slots - 1 - slot
    masses = stored_at(state, Position.of(state, env, ago, ago < take(moved.cursor.size, env)))
    tree = SumTree.of(masses, state.shards.count, state.priorities.tree.signed)
    return moved.replace(priorities=state.priorities.replace(tree=tree))
