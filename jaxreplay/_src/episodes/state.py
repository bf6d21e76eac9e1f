"""The buffer's state.

Each env has three rings. `rows` has one slot for each step. `observations` has one for each
step and one more for each episode, so that an episode's observations lie one after another.
`episodes` says where each episode ends. A row names its episode, and everything else about a
step follows from how many steps and episodes ago it was written. A buffer of plain items keeps
them in `rows`, and nothing in the other two.
"""

import dataclasses
import functools
import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding
from jax.tree_util import keystr

from jaxreplay._src.base.arguments import check_type, positive_int, scalar
from jaxreplay._src.base.devices import jit_on_state
from jaxreplay._src.base.pytrees import is_concrete, map_rows, record, static
from jaxreplay._src.draws.starts import Starts
from jaxreplay._src.episodes.records import Cursor, Extent, Row, episode_slot_of
from jaxreplay._src.inputs.schema import Schema, summary
from jaxreplay._src.priorities.sum_tree import SumTree
from jaxreplay._src.storage.ring import Ring
from jaxreplay._src.storage.shards import Shards, readable

# Sizes are int32, entries of the observations uint32, and a row's tag spends two bits on flags.
MAX_ENV_CAPACITY = 2**29
MAX_CAPACITY = 2**31 - 1


@record
class Priorities:
    tree: SumTree
    """The mass of each slot of `State.rows`."""
    alpha: Array
    epsilon: Array
    largest: Array
    """The largest mass of recent updates, which new transitions get."""
    skipped: Array
    starts: Starts = static()
    """The transitions that have a mass."""

    NUMBERS = ("alpha", "epsilon", "largest", "skipped")


@record
class State:
    """An immutable replay buffer, made by `init`. Its pytree leaves are private."""

    rows: Ring
    observations: Ring
    episodes: Ring
    cursor: Cursor
    priorities: Priorities | None
    holds: dict[str, None]
    """See `fingerprinted`."""
    schema: Schema = static()
    mean_episode_length: float | None = static()
    shards: Shards = static()

    @classmethod
    def empty(
        cls,
        schema: Schema,
        capacity: int,
        mean_episode_length: float | None,
        shards: Shards,
        observation_slots: int | None = None,
    ) -> "State":
        envs = schema.num_envs or 1
        slots, usual_observation_slots = ring_sizes(capacity, envs, mean_episode_length)
        row, obs, extent = schema.example, None, None
        if not schema.holds_items:
            signed: Any = jax.ShapeDtypeStruct((), jnp.int32)
            unsigned: Any = jax.ShapeDtypeStruct((), jnp.uint32)
            step = schema.example
            row = Row(signed, step.reward, step.action, step.extras)
            obs, extent = step.obs, Extent(unsigned, signed)
        state = cls(
            rows=Ring.zeros(row, envs, slots),
            observations=Ring.zeros(obs, envs, observation_slots or usual_observation_slots),
            episodes=Ring.zeros(extent, envs, slots),
            cursor=Cursor._make(
                jnp.zeros(envs, jnp.uint32 if name in ("serial", "era") else jnp.int32)
                for name in Cursor._fields
            ),
            priorities=None,
            holds={},
            schema=schema,
            mean_episode_length=mean_episode_length and float(mean_episode_length),
            shards=shards,
        )
        return state.fingerprinted()

    def with_priorities(self, alpha: Any, epsilon: Any, starts: Starts) -> "State":
        """This state, which must be empty, with priorities."""
        priorities = Priorities(
            tree=SumTree.of(jnp.zeros((self.envs, self.rows.slots), jnp.float32)),
            alpha=lax.stop_gradient(jnp.array(alpha, jnp.float32)),
            epsilon=lax.stop_gradient(jnp.array(epsilon, jnp.float32)),
            largest=jnp.ones((), jnp.float32),
            skipped=jnp.zeros((), jnp.uint32),
            starts=starts,
        )
        return dataclasses.replace(self, priorities=priorities).fingerprinted()

    def fingerprinted(self) -> "State":
        """This state, with the settings that its arrays' shapes do not show as keys of `holds`.

        Checkpointers such as Orbax ignore static fields but compare dict keys, so they then refuse
        to restore a checkpoint into a state with other settings.
        """
        hidden = [
            f"{ring.slots} slots"
            for ring in (self.rows, self.observations)
            if ring.columns and ring.resembles_smaller
        ]
        if self.priorities and self.priorities.starts != Starts():
            hidden.append(f"priorities for {self.priorities.starts}")
        keys = [self.schema.signature]
        if hidden:
            keys.append(f"{', '.join(hidden)} (saved by 0.2.0? Use jaxreplay.from_checkpoint)")
        return dataclasses.replace(self, holds=dict.fromkeys(keys))

    def abstract(self, slots: int, observation_slots: int) -> "State":
        """The shapes and dtypes of one such state with rings of these sizes."""
        starts = self.priorities.starts if self.priorities else None
        return abstract_state(self.schema, self.shards, starts, slots, observation_slots)

    def check_arrays(self) -> None:
        """Refuses arrays that were restored into a state with other settings."""
        abstract = self.abstract(self.rows.slots, self.observations.slots)
        expected = jax.tree.leaves_with_path(abstract)
        for (path, like), leaf in zip(expected, jax.tree.leaves(self), strict=True):
            if (leaf.shape, leaf.dtype) != (self.stack_shape + like.shape, like.dtype):
                raise ValueError(
                    f"This state's arrays do not fit its settings: state{keystr(path)} is "
                    f"{summary(leaf)}, where capacity={self.capacity} and num_envs={self.num_envs} "
                    f"call for {summary(like)}. Restore a checkpoint into a state from the same "
                    "init call as the saved one, and change its capacity afterwards with resize."
                )

    @property
    def num_envs(self) -> int | None:
        return self.schema.num_envs

    @property
    def envs(self) -> int:
        """The number of streams here: 1 without an env axis, and on a shard only its own."""
        return self.cursor.size.shape[-1]

    @property
    def first_env(self) -> Any:
        """On a shard, the number in the whole buffer of its first env."""
        return self.shards.index * self.envs

    @property
    def sharding(self) -> NamedSharding | None:
        return self.shards.sharding

    @property
    def capacity(self) -> int:
        """The most transitions held: the capacity asked for, rounded up to whole envs."""
        return self.rows.slots * (self.num_envs or 1)

    @property
    def stack_shape(self) -> tuple[int, ...]:
        """The leading axes that `vmap` has added, if this is a stack of buffers."""
        return self.cursor.size.shape[:-1]

    @property
    def nbytes(self) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    @property
    def unflagged_resets(self) -> Array:
        """How often an episode was cut because `obs` was not the previous `next_obs`."""
        return self.cursor.unflagged_resets.sum(-1, dtype=jnp.int32)

    @property
    def early_evictions(self) -> Array:
        """How many more transitions would be held, were episodes as long as declared."""
        return _early_evictions(self)

    @property
    def skipped_priorities(self) -> Array:
        """How many errors `update_priorities` has skipped because they were not finite."""
        if self.priorities is None:
            return jnp.zeros(self.stack_shape, jnp.uint32)
        # A copy, which outlives the next donating write.
        return self.priorities.skipped.copy()

    @property
    def holds_items(self) -> bool:
        return self.schema.holds_items

    @property
    def evicts_early(self) -> bool:
        """Whether short episodes can use up the room for observations."""
        return self.observations.slots < 2 * self.rows.slots

    def readable(self) -> AbstractContextManager["State"]:
        """This state, in a form that can be read outside the `shard_map` that may have made it."""
        return readable(self) if self.sharding is None else nullcontext(self)

    def check_has_episodes(self) -> None:
        if self.holds_items:
            raise ValueError(
                "This needs steps and episodes, but the buffer holds plain items. Read it with "
                "jaxreplay.Items, or make it with jaxreplay.init."
            )

    def check_takes_steps(self) -> None:
        """Early evictions need the user's consent, which is `mean_episode_length`."""
        if self.evicts_early and self.mean_episode_length is None:
            raise ValueError(
                "This state has room for its dataset and no more, so added steps could each evict "
                "several imported ones. Import it with spare_capacity, or call resize(state, "
                "state.capacity + n) to make room for n steps."
            )

    def episodes_held(self) -> Array:
        """How many episodes each env holds, whole or in part."""
        cursor = self.cursor
        env = jnp.arange(self.envs, dtype=jnp.int32)
        later = self.episodes_ago(env, jnp.maximum(cursor.size - 1, 0), cursor)
        return jnp.where(cursor.size > 0, later + 1, 0)

    def episodes_ago(self, env: Array, ago: Array, cursor: Cursor) -> Array:
        """How many episodes `env` has started since the step written `ago` steps back."""
        self.check_has_episodes()
        tag = self.rows.read_first(env, self.rows.behind(cursor.row_slot, ago))
        return self.episodes.behind(cursor.episode_slot, episode_slot_of(tag))

    @property
    def is_donated(self) -> bool:
        """Whether a write with `donate=True` has consumed this state."""
        sizes = self.cursor.size
        return isinstance(sizes, jax.Array) and is_concrete(sizes) and sizes.is_deleted()

    def __repr__(self) -> str:
        from jaxreplay._src.inspect.text import state_text

        return state_text(self)

    def _repr_html_(self) -> str:
        from jaxreplay._src.inspect.html import state_html

        return state_html(self)


@functools.lru_cache(maxsize=256)
def abstract_state(
    schema: Schema, shards: Shards, starts: Starts | None, slots: int, observation_slots: int
) -> State:
    """The shapes and dtypes of a state with these settings, and with `starts` priorities."""

    def empty() -> State:
        state = State.empty(schema, slots * (schema.num_envs or 1), None, shards, observation_slots)
        return state.with_priorities(0, 0, starts) if starts else state

    return jax.eval_shape(empty)


def ring_sizes(capacity: int, envs: int, mean_episode_length: float | None) -> tuple[int, int]:
    """Each env's slots for steps and for observations."""
    slots = -(-positive_int("capacity", capacity) // envs)
    if slots > MAX_ENV_CAPACITY or (slots + 1) * envs > MAX_CAPACITY:
        raise ValueError(
            f"capacity must be at most {MAX_ENV_CAPACITY:,} for each env and {MAX_CAPACITY:,} "
            f"in all, got {capacity:,} for {envs} env(s)."
        )
    if mean_episode_length is None:
        return slots, 2 * slots
    if not 1 <= scalar("mean_episode_length", mean_episode_length) < math.inf:
        raise ValueError(f"mean_episode_length must be at least 1, got {mean_episode_length}.")
    return slots, min(2 * slots, slots + math.ceil(slots / mean_episode_length) + 1)


def size(state: State) -> Array:
    """The number of transitions held, all envs together."""
    check_state(state)
    return _size(state)


@jit_on_state()
def _size(state: State) -> Array:
    return state.cursor.size.sum(dtype=jnp.int32)


@jit_on_state()
def counts_by_env(state: State) -> tuple[Cursor, Array]:
    """The cursor and the number of episodes held, on every process. `state` may be a stack."""

    def on_shard(state: State) -> tuple[Cursor, Array]:
        episodes = jnp.zeros_like(state.cursor.size)
        if not state.holds_items:
            episodes = map_rows(State.episodes_held, state.stack_shape, state)
        return state.shards.join((state.cursor, episodes))

    return state.shards.read(on_shard, state, axis=None)


@jit_on_state()
def _early_evictions(state: State) -> Array:
    cursor, episodes = counts_by_env(state)
    # An episode's last step frees two observations when it leaves.
    is_full = cursor.size + episodes >= state.observations.slots - 1
    return jnp.where(is_full, cursor.written(state.rows.slots) - cursor.size, 0).sum(
        -1, dtype=jnp.int32
    )


def check_state(state: State, *, may_be_stack: bool = False) -> None:
    check_type(
        "state",
        state,
        State,
        "Pass what init or the latest write returned. A Buffer has methods of its own, and lends "
        "its state with borrow().",
    )
    if state.is_donated:
        raise ValueError(
            "state was donated to an earlier call. Use the state that call returned; with a "
            "Buffer or a Recorder, borrow its state again or keep a snapshot()."
        )
    if state.stack_shape and not may_be_stack:
        raise ValueError(
            f"state is a stack of {state.stack_shape} buffers. Pick one with "
            "jax.tree.map(lambda leaf: leaf[i], state), or call a jittable function under jax.vmap."
        )
