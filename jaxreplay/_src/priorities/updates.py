"""Keeps priorities in step with the store: exactly the held starts have a mass.

A step may bring its own error, and become a start only once later steps are written. Until then
its slot stores its mass with a minus sign, which counts as none.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay._src.base.pytrees import Replaceable, record, static
from jaxreplay._src.draws.eligibility import Eligibility
from jaxreplay._src.draws.starts import Starts
from jaxreplay._src.episodes.position import Position
from jaxreplay._src.episodes.running import running
from jaxreplay._src.episodes.state import State
from jaxreplay._src.priorities.sum_tree import MAX_MASS, MIN_MASS, SumTree


@record
class Priorities(Replaceable):
    tree: SumTree
    """The mass of each slot of `State.steps`."""
    alpha: Array
    epsilon: Array
    largest: Array
    """The largest mass of recent updates, which new starts get."""
    skipped: Array
    """How many errors were not finite."""
    starts: Starts = static()
    """The transitions that have a mass."""

    SCALARS = ("alpha", "epsilon", "largest", "skipped")

    @classmethod
    def empty(cls, envs: int, slots: int, alpha: Any, epsilon: Any, starts: Starts) -> Priorities:
        return cls(
            tree=SumTree.of(jnp.zeros((envs, slots), jnp.float32), signed=starts.come_later),
            alpha=lax.stop_gradient(jnp.array(alpha, jnp.float32)),
            epsilon=lax.stop_gradient(jnp.array(epsilon, jnp.float32)),
            largest=jnp.ones((), jnp.float32),
            skipped=jnp.zeros((), jnp.uint32),
            starts=starts,
        )

    def mass_of(self, errors: Array) -> Array:
        priority = jnp.abs(errors.astype(jnp.float32)) + self.epsilon
        # Not every backend's power is exact for an exponent of 1.
        mass = jnp.where(self.alpha == 1, priority, priority**self.alpha)
        return jnp.where(mass > 0, jnp.clip(mass, MIN_MASS, MAX_MASS), 0)

    def serve(self, starts: Starts) -> bool:
        """Whether a view with these `starts` can be drawn by these masses."""
        return self.starts == starts.prioritized_starts

    def are_never_zero(self) -> bool:
        """Whether even an error of 0 gives a mass. This waits for the device."""
        return bool(np.array(self.epsilon) ** np.array(self.alpha) >= MIN_MASS)


def masses_at(state: State, position: Position) -> Array:
    assert state.priorities is not None
    return state.priorities.tree.counted(stored_at(state, position))


def stored_at(state: State, position: Position) -> Array:
    """`masses_at`, with the negative masses that wait for their step to become a start."""
    assert state.priorities is not None
    stored = state.priorities.tree.read(position.env, position.slot(state))
    return jnp.where(position.valid, stored, 0)


def refresh_masses(before: State, after: State, time: int) -> State:
    """`after` a write of up to `time` steps per env, with a mass for exactly its starts."""
    if (priorities := after.priorities) is None:
        return after
    added = (after.cursor.serial - before.cursor.serial).astype(jnp.int32)[None]
    ago = _affected(before, after, priorities.starts, added, time)
    if not ago.size:
        return after

    env = jnp.indices(ago.shape, jnp.int32)[1]
    in_ring = (ago >= 0) & (ago < after.capacity_per_env)
    held = Position.of(after, env, ago, in_ring)
    is_start = Eligibility(priorities.starts).among(after).restrict(held).valid
    mass = jnp.where(is_start, priorities.largest, 0)
    if priorities.starts.come_later:
        waiting = stored_at(after, held.only(ago >= added))
        # The sign bit also marks a mass of 0 that waits.
        mass = jnp.where(jnp.signbit(waiting), jnp.where(is_start, -waiting, waiting), mass)
    slot = Position(env, jnp.where(in_ring, ago, 0), in_ring).slot(after)
    tree = priorities.tree.write(env, slot, mass, where=in_ring)
    return after.replace(priorities=priorities.replace(tree=tree))


def _affected(before: State, after: State, starts: Starts, added: Array, time: int) -> Array:
    """How long ago the steps were written whose masses start afresh, as `[count, envs]`.

    They have just been written, completed or evicted. Entries of -1 are padding.
    """

    def run(newest: Array | int, count: Array, at_most: int) -> Array:
        rank = jnp.arange(min(at_most, after.capacity_per_env), dtype=jnp.int32)[:, None]
        return jnp.where(rank < count, newest + rank, -1)

    runs = [run(0, added, time)]
    if starts.length > 1:  # Each new step may complete the window that ends in it.
        runs.append(run(starts.length - 1, added, time))
    if starts.whole_episodes:  # The episode that was open may have ended.
        was_open = before.cursor.open_length[None]
        runs.append(run(added + was_open - 1, was_open, 1))
    if after.evicts_early:  # An early eviction frees a slot that no new step overwrites.
        size = after.cursor.size[None]
        runs.append(run(size, before.cursor.size[None] + added - size, 2 * time))
    return jnp.concatenate(runs)


def with_new_step_errors(state: State, errors: Array, mask: Array) -> State:
    """Sets the masses of the block of steps in `mask[time, envs]` that was just written."""
    if (old := state.priorities) is None:
        return state
    count = running(jnp.add, mask.astype(jnp.int32))
    env, finite = jnp.indices(mask.shape, jnp.int32)[1], jnp.isfinite(errors)
    position = Position.of(state, env, count[-1:] - count, mask & finite)
    is_start, mass = (
        Eligibility(old.starts).among(state).restrict(position).valid,
        old.mass_of(errors),
    )
    mass = jnp.where(is_start, mass, -mass if old.starts.come_later else 0)
    priorities = old.replace(
        tree=old.tree.write(position.env, position.slot(state), mass, where=position.valid),
        skipped=old.skipped + state.shards.sum((mask & ~finite).sum(dtype=jnp.uint32)),
    )
    return state.replace(priorities=priorities)


def with_errors(state: State, position: Position, errors: Array) -> State:
    """Sets the masses of the valid positions that are starts."""
    old = state.priorities
    assert old is not None
    position = Eligibility(old.starts).among(state).restrict(position)
    mass, finite = old.mass_of(errors), jnp.isfinite(errors)
    known = position.valid & finite
    extremes = [signed.max(where=known, initial=-jnp.inf) for signed in (mass, -mass)]
    highest, minus_lowest = state.shards.max(jnp.stack(extremes))

    # If a transition whose error is NaN kept its mass, it would stay among the likeliest for good.
    mass = jnp.where(finite, mass, -minus_lowest)
    written = position.valid & (highest >= 0)
    priorities = old.replace(
        tree=old.tree.write(position.env, position.slot(state), mass, where=written, repeats=True),
        # Halving forgets an outlier, and the initial mass of 1, within a few dozen updates.
        largest=jnp.where(highest > 0, jnp.maximum(old.largest / 2, highest), old.largest),
        skipped=old.skipped + state.shards.sum((position.valid & ~finite).sum(dtype=jnp.uint32)),
    )
    return state.replace(priorities=priorities)


def count_stray_masses(state: State) -> Array:
    """How many transitions have a mass and are no starts, which takes a pass over them all."""
    assert state.priorities is not None
    env, ago = jnp.indices((state.envs, state.capacity_per_env), jnp.int32)
    position = Position.of(state, env, ago, ago >= 0)
    starts = Eligibility(state.priorities.starts).among(state).restrict(position)
    return (masses_at(state, position) > masses_at(state, starts)).sum(dtype=jnp.int32)
