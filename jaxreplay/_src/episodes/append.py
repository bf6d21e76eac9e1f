"""Appends a block of steps to every env at once. All arrays here lead with `[time, envs]`."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._src.base.compiler import computed_once, in_one_kernel
from jaxreplay._src.base.pytrees import PyTree
from jaxreplay._src.episodes.plan import plan_items, plan_steps
from jaxreplay._src.episodes.records import StepRecord
from jaxreplay._src.episodes.running import counted
from jaxreplay._src.episodes.state import State, episodes_since
from jaxreplay._src.inputs.step import Step

_LARGE_OBS_BYTES = 2**14


def append_items(state: State, items: PyTree, mask: Array) -> State:
    """Writes the `items` in `mask` to the ring of steps."""
    cursor, targets = in_one_kernel(lambda: plan_items(state, mask), rows=mask.size)
    return state.replace(cursor=cursor, steps=state.steps.write(targets, items))


def append_steps(state: State, steps: Step, mask: Array) -> State:
    """Writes the `steps` in `mask` to all three rings."""
    if state.observations.item_bytes * mask.size >= _LARGE_OBS_BYTES:
        # XLA would otherwise make one copy for the comparison, and another for the write.
        steps = steps.replace(obs=jax.tree.map(computed_once, steps.obs))
    plan = in_one_kernel(lambda: plan_steps(state, steps, mask), rows=mask.size)
    appended = state.replace(
        cursor=plan.cursor,
        steps=state.steps.write(plan.step_targets, StepRecord.of(steps, plan.tags)),
        observations=state.observations.write_all(
            (plan.obs_targets, steps.obs), (plan.next_obs_targets, steps.next_obs)
        ),
        episodes=state.episodes.write(plan.episode_targets, plan.episodes),
    )
    # A step stores up to two observations, and so can push out up to two older steps.
    return evict_overwritten(appended, at_most=min(2 * len(mask), state.capacity_per_env))


def close_episodes(state: State, mask: Array | None) -> State:
    """Nothing stored changes: a reader sees an episode that finished without a flag."""
    open_length = jnp.where(True if mask is None else mask, 0, state.cursor.open_length)
    return state.replace(cursor=state.cursor.replace(open_length=open_length))


def evict_overwritten(state: State, at_most: int) -> State:
    """Lets go of the oldest steps, up to `at_most` per env, whose obs has been overwritten."""
    if not state.evicts_early:
        return state
    cursor = state.cursor.with_time_axis()
    rank, env = jnp.indices((at_most, cursor.size.size), dtype=jnp.int32)
    ago = jnp.maximum(cursor.size - 1 - rank, 0)
    # Its own two, one for each later step, and one more for each later episode.
    observations_needed = 2 + ago + episodes_since(state, env, ago, cursor)
    evicted = counted(observations_needed > state.observations.slots)
    return state.replace(cursor=state.cursor.replace(size=cursor.size[0] - evicted))
