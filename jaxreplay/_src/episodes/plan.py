"""Works out where a block of steps goes. Its arrays lead with `[time, envs]`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._src.base.compiler import copied_together
from jaxreplay._src.base.gather import take
from jaxreplay._src.base.pytrees import PyTree, select
from jaxreplay._src.episodes.continuity import are_identical, continues
from jaxreplay._src.episodes.records import MAX_EPISODE_LENGTH, Cursor, EpisodeRecord, tag_of
from jaxreplay._src.episodes.running import counted, running
from jaxreplay._src.episodes.state import State
from jaxreplay._src.inputs.step import Step, is_terminal

# An endless episode's length steps back by this when it gets too large. Most strides divide it,
# so their starts stay where they are.
_LENGTH_PERIOD = 2**11 * 3**3 * 5**3 * 7 * 11


class Plan(NamedTuple):
    """The new cursor, the entry of each ring that each step writes to, and what to note there."""

    cursor: Cursor
    step_targets: Array
    obs_targets: Array
    next_obs_targets: Array
    episode_targets: Array
    tags: Array
    episodes: EpisodeRecord


def plan_items(state: State, mask: Array) -> tuple[Cursor, Array]:
    """The new cursor and the targets of the items in `mask`."""
    return _advanced(state.replace(cursor=copied_together(state.cursor)), *_tallied(state, mask))


def plan_steps(state: State, steps: Step, mask: Array) -> Plan:
    """Finds where episodes start among the steps in `mask`, and what follows from that."""
    time, state = len(mask), state.replace(cursor=copied_together(state.cursor))
    observations, cursor = state.observations, state.cursor.with_time_axis()
    step_count, kept = _tallied(state, mask)
    advanced, step_targets = _advanced(state, step_count, kept)

    terminal = is_terminal(steps)
    ends = terminal | steps.truncated
    after_end = _previous(cursor.open_length == 0, ends, mask)

    # A step starts an episode after a flag, or where its obs is not the previous next_obs.
    is_first = mask & ~_continues(state, steps, mask, among=mask & ~after_end)

    # Totals within the block, up to and including each step.
    episode_count = running(jnp.add, is_first.astype(jnp.int32))
    obs_count = step_count + episode_count
    # The step count just before each step's episode began, which is negative for the open one.
    before_episode = running(jnp.maximum, jnp.where(is_first, step_count - 1, -cursor.open_length))
    length = step_count - before_episode
    length = jnp.where(length > MAX_EPISODE_LENGTH, length - _LENGTH_PERIOD, length)

    next_obs_slot = observations.ahead(cursor.next_obs_slot, obs_count, at_most=2 * time)
    obs_slot = observations.behind(next_obs_slot, jnp.int32(1))
    later_obs = obs_count[-1:] - obs_count
    episode_slot = state.episodes.ahead(cursor.episode_slot, episode_count, at_most=time)
    ended = counted(mask & ends & (step_count == step_count[-1:])) > 0
    return Plan(
        cursor=advanced.replace(
            next_obs_slot=next_obs_slot[-1],
            episode_slot=episode_slot[-1],
            open_length=jnp.where(ended, 0, length[-1]),
            unflagged_resets=advanced.unflagged_resets + counted(is_first & ~after_end),
        ),
        step_targets=step_targets,
        # Only an episode's first step stores its obs. The others' is already there, as a next_obs.
        obs_targets=observations.targets(
            obs_slot, where=is_first & (later_obs + 1 < observations.slots)
        ),
        next_obs_targets=observations.targets(
            next_obs_slot, where=mask & (later_obs < observations.slots)
        ),
        # An episode's record is written once per block, by its newest step.
        episode_targets=state.episodes.targets(
            episode_slot, where=kept & _is_latest(is_first, step_count)
        ),
        tags=tag_of(episode_slot, terminal, steps.truncated),
        episodes=EpisodeRecord(cursor.serial + step_count.astype(jnp.uint32), length),
    )


def _tallied(state: State, mask: Array) -> tuple[Array, Array]:
    """How many steps are in `mask` up to and including each, and which of them are kept."""
    count = running(jnp.add, mask.astype(jnp.int32))
    # A block can be longer than a ring. What it would overwrite of itself is never written.
    return count, mask & (count[-1:] - count < state.capacity_per_env)


def _advanced(state: State, count: Array, kept: Array) -> tuple[Cursor, Array]:
    """The cursor once it has counted the steps, and the targets of those `kept`."""
    ring, cursor = state.steps, state.cursor
    slot = ring.ahead(cursor.step_slot[None], count, at_most=len(count))
    serial = cursor.serial + count[-1].astype(jnp.uint32)
    cursor = cursor.replace(
        serial=serial,
        era=cursor.era + (serial < cursor.serial).astype(jnp.uint32),
        size=jnp.minimum(cursor.size + count[-1], ring.slots),
        step_slot=slot[-1],
    )
    return cursor, ring.targets(slot, where=kept)


def _continues(state: State, steps: Step, mask: Array, among: Array) -> Array:
    """Which of the steps `among` start at the next_obs of their env's previous step."""
    if state.offload:
        steps = steps.replace(obs=state.offload.as_compared(steps.obs))

    def stored() -> PyTree:
        env = jnp.arange(mask.shape[1], dtype=jnp.int32)[None]
        return state.observations.read(env, state.cursor.next_obs_slot[None])

    def part(tree: PyTree, start: int | None, stop: int | None) -> PyTree:
        return jax.tree.map(lambda leaf: leaf[start:stop], tree)

    # A step's predecessor is nearly always just before it in the block, which needs no search.
    def all_identical() -> Array:
        first = are_identical(stored(), part(steps.obs, 0, 1), among[:1])
        rest = are_identical(part(steps.next_obs, 0, -1), part(steps.obs, 1, None), among[1:])
        return first & rest & (mask[:-1] | ~among[1:]).all()

    def previous() -> PyTree:
        return _previous(stored(), steps.next_obs, mask)

    return continues(previous, steps.obs, among, all_identical if len(mask) > 1 else None)


def _previous(stored: PyTree, values: PyTree, mask: Array) -> PyTree:
    """For each step, the `values` of its env's last step before it in `mask`, or else `stored`."""
    if len(mask) == 1:
        return stored
    time, env = jnp.indices(mask.shape, dtype=jnp.int32)
    latest = running(jnp.maximum, jnp.where(mask, time, -1))
    source = jnp.concatenate([jnp.full_like(latest[:1], -1), latest[:-1]])
    entry = jnp.maximum(source, 0) * mask.shape[1] + env
    in_block = jax.tree.map(lambda leaf: take(lax.collapse(leaf, 0, 2), entry), values)
    return select(source >= 0, in_block, stored)


def _is_latest(is_first: Array, step_count: Array) -> Array:
    """Whether no later step of the block belongs to the same episode."""
    before_start = jnp.where(is_first, step_count - 1, step_count[-1:])
    following = jnp.concatenate([before_start[1:], step_count[-1:]])
    return step_count == running(jnp.minimum, following, reverse=True)
