"""The settings that fix a state's arrays."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import keystr

from jaxreplay._src.base.arguments import positive_int, scalar
from jaxreplay._src.draws.starts import Starts
from jaxreplay._src.episodes.records import Cursor, EpisodeRecord, StepRecord
from jaxreplay._src.episodes.state import Offload, State
from jaxreplay._src.inputs.schema import X64_REMEDY, Schema, check_precision, summary
from jaxreplay._src.priorities.updates import Priorities
from jaxreplay._src.storage.ring import Ring
from jaxreplay._src.storage.shards import Shards

# Sizes are int32, entries of the observations uint32, and a step's tag spends two bits on flags.
MAX_ENV_CAPACITY = 2**29
MAX_CAPACITY = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class Layout:
    """Everything about a state but what it holds.

    Attributes:
        starts: The transitions that have a mass, or None without priorities.
    """

    schema: Schema
    capacity_per_env: int
    observations_per_env: int
    mean_episode_length: float | None
    starts: Starts | None
    shards: Shards
    offload: Offload | None = None

    @classmethod
    def of(cls, state: State) -> Layout:
        sizes = state.capacity_per_env, state.observations_per_env, state.mean_episode_length
        starts = state.priorities.starts if state.priorities else None
        return cls(state.schema, *sizes, starts, state.shards, state.offload)

    @classmethod
    def planned(
        cls,
        schema: Schema,
        capacity: int,
        mean_episode_length: float | None,
        starts: Starts | None,
        shards: Shards,
    ) -> Layout:
        """With room for `capacity` transitions in episodes of that length, or by default of any."""
        envs = schema.num_envs or 1
        steps = -(-positive_int("capacity", capacity) // envs)
        if steps > MAX_ENV_CAPACITY or (steps + 1) * envs > MAX_CAPACITY:
            raise ValueError(
                f"capacity must be at most {MAX_ENV_CAPACITY:,} for each env and {MAX_CAPACITY:,} "
                f"in all, got {capacity:,} for {envs} env(s)."
            )
        episodes = steps
        if mean_episode_length is not None:
            mean_episode_length = checked_episode_length(mean_episode_length)
            # One more, since the oldest and the newest episode are held only in part.
            episodes = min(steps, math.ceil(steps / mean_episode_length) + 1)
        # An episode has one observation more than it has steps.
        return cls(schema, steps, steps + episodes, mean_episode_length, starts, shards)

    def with_capacity(self, capacity: int) -> Layout:
        planned = self.planned(
            self.schema, capacity, self.mean_episode_length, self.starts, self.shards
        )
        return dataclasses.replace(planned, offload=self.offload)

    def empty(self, alpha: Any = 0, epsilon: Any = 0) -> State:
        envs, slots = self.schema.num_envs or 1, self.capacity_per_env
        example = self.schema.example
        step, obs, episode = example, None, None
        if not self.schema.holds_items:
            signed: Any = jax.ShapeDtypeStruct((), jnp.int32)
            unsigned: Any = jax.ShapeDtypeStruct((), jnp.uint32)
            step, obs = StepRecord.of(example, tag=signed), example.obs
            obs = self.offload.stored_type(obs) if self.offload else obs
            episode = EpisodeRecord(unsigned, signed)
        steps = Ring.zeros(step, envs, slots)
        observations = Ring.zeros(obs, envs, self.observations_per_env)
        return State(
            steps=steps,
            observations=observations,
            episodes=Ring.zeros(episode, envs, slots),
            cursor=Cursor.zeros(envs),
            priorities=Priorities.empty(envs, slots, alpha, epsilon, self.starts)
            if self.starts
            else None,
            fingerprint=self.fingerprint(steps, observations),
            schema=self.schema,
            mean_episode_length=self.mean_episode_length,
            shards=self.shards,
            offload=self.offload,
        )

    def abstract(self, stack: tuple[int, ...] = ()) -> State:
        """The shapes and dtypes of such a state, or of a `stack` of them."""
        single = _abstract(self, jax.enable_x64.value)
        # Without their shardings, which name whatever mesh was set when they were cached.
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(stack + x.shape, x.dtype), single)

    def fingerprint(self, *rings: Ring) -> dict[str, None]:
        """The settings that the shapes of a state's arrays do not show, as the keys of a dict.

        Checkpointers such as Orbax ignore static fields but compare dict keys, so they then refuse
        to restore a checkpoint into a state with other settings.
        """
        hidden = [f"{r.slots} slots" for r in rings if r.columns and r.resembles_smaller]
        if self.starts and self.starts != Starts():
            hidden.append(f"priorities for {self.starts}")
        keys = [self.schema.signature]
        if hidden:
            keys.append(f"{', '.join(hidden)} (saved by 0.2.0? Use jaxreplay.from_checkpoint)")
        if self.offload:
            keys.append(self.offload.fingerprint)
        return dict.fromkeys(keys)


@functools.lru_cache(maxsize=256)
def _abstract(layout: Layout, x64: bool) -> State:
    """`x64` only keys the cache, since the dtypes depend on it."""
    return jax.eval_shape(layout.empty)


def checked_episode_length(value: float) -> float:
    if not 1 <= scalar("mean_episode_length", value) < math.inf:
        raise ValueError(f"mean_episode_length must be at least 1, got {value}.")
    return float(value)


def check_arrays(state: State) -> None:
    """Refuses arrays that were restored into a state with other settings, JAX's included."""
    check_precision("This state", state.schema.leaves_by_path)
    expected = jax.tree.leaves_with_path(Layout.of(state).abstract(state.stack_shape))
    for (path, like), leaf in zip(expected, jax.tree.leaves(state), strict=True):
        if (leaf.shape, leaf.dtype) != (like.shape, like.dtype):
            is_halved = 2 * leaf.dtype.itemsize == like.dtype.itemsize >= 8
            if leaf.shape == like.shape and is_halved:
                raise ValueError(f"This state has lost half of its 64-bit values. {X64_REMEDY}")
            raise ValueError(
                f"This state's arrays do not fit its settings: state{keystr(path)} is "
                f"{summary(leaf)}, where capacity={state.capacity} and num_envs={state.num_envs} "
                f"call for {summary(like)}. Restore a checkpoint into a state from the same "
                "init call as the saved one, and change its capacity afterwards with resize."
            )
