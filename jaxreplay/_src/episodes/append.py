"""Appends a block of steps to every env at once. All arrays here lead with `[time, envs]`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._src.base.gather import take
from jaxreplay._src.base.pytrees import PyTree, select
from jaxreplay._src.episodes.continuity import continues
from jaxreplay._src.episodes.records import MAX_EPISODE_LENGTH, Cursor, Extent, Row
from jaxreplay._src.episodes.state import State
from jaxreplay._src.inputs.step import Step

# An endless episode's length steps back by this, which keeps the phase of every stride it divides.
_LENGTH_PERIOD = 2**11 * 3**3 * 5**3 * 7 * 11
_CUMULATIVE: dict[Any, Any] = {
    jnp.add: lax.cumsum,
    jnp.maximum: lax.cummax,
    jnp.minimum: lax.cummin,
}


def append_rows(state: State, rows: PyTree, mask: Array) -> State:
    """All that a buffer of plain items needs."""
    ring, cursor = state.rows, state.cursor
    count = _running(jnp.add, mask.astype(jnp.int32))
    slot = ring.ahead(cursor.row_slot[None], count)
    serial = cursor.serial + count[-1].astype(jnp.uint32)
    return dataclasses.replace(
        state,
        # A block can be longer than a ring. What it would overwrite of itself is never written.
        rows=ring.write(slot, rows, where=mask & (count[-1:] - count < ring.slots)),
        cursor=cursor._replace(
            serial=serial,
            era=cursor.era + (serial < cursor.serial).astype(jnp.uint32),
            size=jnp.minimum(cursor.size + count[-1], ring.slots),
            row_slot=slot[-1],
        ),
    )


def append_steps(state: State, steps: Step, mask: Array) -> State:
    time, envs = mask.shape
    observations, cursor = state.observations, _with_time_axis(state.cursor)

    ends = steps.terminated | steps.truncated
    after_end = _previous(cursor.open_length == 0, ends, mask)

    def previous_obs() -> PyTree:
        env = jnp.arange(envs, dtype=jnp.int32)[None]
        return _previous(state.observations.read(env, cursor.next_obs_slot), steps.next_obs, mask)

    starts = mask & ~continues(previous_obs, steps.obs, among=mask & ~after_end)

    # Totals up to and including each step.
    step_count = _running(jnp.add, mask.astype(jnp.int32))
    episode_count = _running(jnp.add, starts.astype(jnp.int32))
    obs_count = step_count + episode_count
    length = step_count - _running(
        jnp.maximum, jnp.where(starts, step_count - 1, -cursor.open_length)
    )
    length = jnp.where(length > MAX_EPISODE_LENGTH, length - _LENGTH_PERIOD, length)

    next_obs_slot = observations.ahead(cursor.next_obs_slot, obs_count)
    later_obs = obs_count[-1:] - obs_count
    observations = observations.write(
        observations.behind(next_obs_slot, jnp.int32(1)),
        steps.obs,
        where=starts & (later_obs + 1 < observations.slots),
    ).write(next_obs_slot, steps.next_obs, where=mask & (later_obs < observations.slots))

    episode_slot = state.episodes.ahead(cursor.episode_slot, episode_count)
    kept = mask & (step_count[-1:] - step_count < state.rows.slots)
    episodes = state.episodes.write(
        episode_slot,
        Extent(cursor.serial + step_count.astype(jnp.uint32), length),
        where=kept & _is_latest(starts, step_count),
    )

    ended = (mask & ends & (step_count == step_count[-1:])).any(0)
    unflagged_resets = (starts & ~after_end).sum(0, dtype=jnp.int32)
    appended = dataclasses.replace(
        state,
        observations=observations,
        episodes=episodes,
        cursor=state.cursor._replace(
            next_obs_slot=next_obs_slot[-1],
            episode_slot=episode_slot[-1],
            open_length=jnp.where(ended, 0, length[-1]),
            unflagged_resets=state.cursor.unflagged_resets + unflagged_resets,
        ),
    )
    appended = append_rows(appended, Row.of(steps, episode_slot), mask)
    return evict_overwritten(appended, at_most=min(2 * time, state.rows.slots))


def _with_time_axis(cursor: Cursor) -> Cursor:
    return jax.tree.map(lambda leaf: leaf[None], cursor)


def _running(
    operation: Callable[[Array, Array], Array], values: Array, reverse: bool = False
) -> Array:
    """A cumulative sum, maximum or minimum over time."""

    def in_order() -> Array:
        def step(total: Array, value: Array) -> tuple[Array, Array]:
            return (operation(total, value),) * 2

        first = values[-1 if reverse else 0]
        start = jnp.zeros_like(first) if operation is jnp.add else first
        return lax.scan(step, start, values, reverse=reverse)[1]

    if len(values) <= 4:
        return lax.associative_scan(operation, values, reverse=reverse)
    in_parallel = _CUMULATIVE[operation]
    return lax.platform_dependent(
        cpu=in_order, default=lambda: in_parallel(values, reverse=reverse)
    )


def _previous(stored: PyTree, values: PyTree, mask: Array) -> PyTree:
    """For each step, the values of its env's last written step before it."""
    if len(mask) == 1:
        return stored
    time, env = jnp.indices(mask.shape, dtype=jnp.int32)
    latest = _running(jnp.maximum, jnp.where(mask, time, -1))
    source = jnp.concatenate([jnp.full_like(latest[:1], -1), latest[:-1]])
    entry = jnp.maximum(source, 0) * mask.shape[1] + env
    in_block = jax.tree.map(lambda leaf: take(lax.collapse(leaf, 0, 2), entry), values)
    return select(source >= 0, in_block, stored)


def _is_latest(starts: Array, step_count: Array) -> Array:
    """Whether no later step of the block belongs to the same episode."""
    before_start = jnp.where(starts, step_count - 1, step_count[-1:])
    following = jnp.concatenate([before_start[1:], step_count[-1:]])
    return step_count == _running(jnp.minimum, following, reverse=True)


def evict_overwritten(state: State, at_most: int) -> State:
    """Lets go of the oldest steps whose observations have been overwritten."""
    if not state.evicts_early:
        return state
    cursor = _with_time_axis(state.cursor)
    rank, env = jnp.indices((at_most, cursor.size.size), dtype=jnp.int32)
    ago = jnp.maximum(cursor.size - 1 - rank, 0)
    observations_needed = ago + state.episodes_ago(env, ago, cursor) + 2
    evicted = (observations_needed > state.observations.slots).sum(0, dtype=jnp.int32)
    return dataclasses.replace(state, cursor=state.cursor._replace(size=cursor.size[0] - evicted))
