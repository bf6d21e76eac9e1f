"""The buffer's state.

Each env has three rings. `steps` has one slot per step. `observations` has one per step and one
more per episode, so that an episode's observations lie one after another. `episodes` says where
each episode ends. A step's record names its episode, and everything else about the step follows
from how many steps and episodes ago it was written. A buffer of plain items keeps them in `steps`,
and nothing in the other two.
"""

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding

from jaxreplay._src.base.devices import is_on_devices
from jaxreplay._src.base.pytrees import (
    PyTree,
    Replaceable,
    map_rows,
    record,
    saved_as,
    static,
)
from jaxreplay._src.episodes.records import Cursor, episode_slot_of
from jaxreplay._src.inputs.schema import Schema
from jaxreplay._src.storage.ring import Ring
from jaxreplay._src.storage.shards import Shards, with_auto_axes

if TYPE_CHECKING:
    from jaxreplay._src.priorities.updates import Priorities


class Offload(Protocol):
    """Frames that a `Buffer` keeps on the host. `State.observations` has a code for each.

    Attributes:
        name: The kind of place that they are in.
        leaves: The types of the offloaded leaves, by their number within an observation.
        frame_bytes: The size of those leaves together.
        fingerprint: A key of `State.fingerprint`, at which checkpointers raise.
    """

    name: str
    leaves: Mapping[int, Any]
    frame_bytes: int
    fingerprint: str

    @property
    def guarded(self) -> Offload:
        """The same, but a read that fails gives zeros, and leaves its error for the `Buffer`."""

    @property
    def is_closed(self) -> bool:
        """Whether the frames are gone."""

    @property
    def nbytes(self) -> int:
        """The room that the frames take."""

    def stored_type(self, obs: PyTree) -> PyTree:
        """The type of an observation, with codes in place of frames."""

    def as_compared(self, obs: PyTree) -> PyTree:
        """A block of `obs`, whose codes equal the previous `next_obs`'s where their frames do."""

    def with_frames(self, obs: PyTree, env: Array, valid: Array) -> PyTree:
        """Stored observations with frames in place of codes, or with zeros where not `valid`."""

    def read(self, leaf: int, env: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """On the host, one leaf of those frames as rows of bytes."""

    def restore(self, leaf: int, env: np.ndarray, number: np.ndarray, frames: np.ndarray) -> Any:
        """Stores one leaf of frames that are numbered from 0 per env, and gives their codes."""


@record
class State[DefaultBatch = Any](Replaceable):
    """An immutable replay buffer: what `init` makes, and what every write returns anew.

    Pass it to `add`, `sample` and the other functions, carry it through `scan`, or checkpoint it
    like any pytree. Printing it shows what it holds. For type checkers, `State[ItemBatch]` is a
    state whose draws give that batch by default.

    The members below are for you. The others, and the leaves, are private.

    Attributes:
        capacity: The most transitions held: the capacity asked for, rounded up to whole envs.
        num_envs: As given to `init`.
        env_sizes: How many transitions each env holds.
        nbytes: The memory that it takes, on all devices together.
        sharding: As given to `init`.
        holds_items: Whether `init_items` made it.
        stack_shape: The leading axes that `vmap` has added, if this is a stack of buffers.
        is_donated: Whether a write with `donate=True` has consumed it.
        unflagged_resets: How often an episode was cut because `obs` was not the last `next_obs`.
        early_evictions: How many more transitions it would hold, were episodes as long as declared.
        skipped_priorities: How many errors were NaN or infinite.

    Examples:
        >>> import jaxreplay as jrp
        >>> step = jrp.Step(0.0, 1, 1.0, 0.5, False, False)
        >>> state = jrp.add(jrp.init(step, capacity=10), step)
        >>> state.capacity, int(state.env_sizes)
        (10, 1)
    """

    steps: Ring = saved_as("rows")
    observations: Ring
    episodes: Ring
    cursor: Cursor
    priorities: "Priorities | None"  # noqa: UP037 (inspect.signature would look the name up)
    fingerprint: dict[str, None] = saved_as("holds")
    """See `Layout.fingerprint`."""
    schema: Schema = static()
    mean_episode_length: float | None = static()
    shards: Shards = static()
    offload: Offload | None = static(default=None)

    @property
    def capacity(self) -> int:
        return self.capacity_per_env * (self.num_envs or 1)

    @property
    def num_envs(self) -> int | None:
        return self.schema.num_envs

    @property
    def env_sizes(self) -> Array:
        # A copy, which outlives the next donating write.
        return jnp.copy(self.cursor.size if self.num_envs else self.cursor.size[..., 0])

    @property
    def nbytes(self) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    @property
    def sharding(self) -> NamedSharding | None:
        return self.shards.sharding

    @property
    def holds_items(self) -> bool:
        return self.schema.holds_items

    @property
    def stack_shape(self) -> tuple[int, ...]:
        return self.cursor.size.shape[:-1]

    @property
    def is_donated(self) -> bool:
        sizes = self.cursor.size
        return is_on_devices(sizes) and sizes.is_deleted()

    @property
    def unflagged_resets(self) -> Array:
        return self.cursor.unflagged_resets.sum(-1, dtype=jnp.int32)

    @property
    def early_evictions(self) -> Array:
        return _early_evictions(self)

    @property
    def skipped_priorities(self) -> Array:
        if self.priorities is None:
            return jnp.zeros(self.stack_shape, jnp.uint32)
        return jnp.copy(self.priorities.skipped)

    @property
    def capacity_per_env(self) -> int:
        return self.steps.slots

    @property
    def observations_per_env(self) -> int:
        return self.observations.slots

    @property
    def evicts_early(self) -> bool:
        """Whether short episodes can use up the room for observations before that for steps."""
        return self.may_evict_early(self.capacity_per_env)

    def may_evict_early(self, size: int) -> bool:
        """Whether so many steps of one env can need more observations than it has room for."""
        return self.observations_per_env < 2 * size

    @property
    def envs(self) -> int:
        """The number of envs here: 1 without an env axis, and on a shard only its own."""
        return self.cursor.size.shape[-1]

    @property
    def first_env(self) -> Any:
        """On a shard, the number in the whole buffer of its first env."""
        return self.shards.index * self.envs

    def __repr__(self) -> str:
        from jaxreplay._src.inspect.text import state_text

        return state_text(self)

    def _repr_html_(self) -> str:
        from jaxreplay._src.inspect.html import state_html

        return state_html(self)


def check_has_episodes(state: State) -> None:
    if state.holds_items:
        raise ValueError(
            "This needs steps and episodes, but the buffer holds plain items. Read it with "
            "jaxreplay.Items, or make it with jaxreplay.init."
        )


def check_takes_steps(state: State) -> None:
    """Early evictions need the user's consent, which is `mean_episode_length`."""
    if state.evicts_early and state.mean_episode_length is None:
        raise ValueError(
            "This state has room for its dataset and no more, so added steps could each evict "
            "several imported ones. Import it with spare_capacity, or call resize(state, "
            "state.capacity + n) to make room for n steps."
        )


def outlived_error() -> ValueError:
    return ValueError(
        "This state has outlived its offloaded frames: its Buffer has evicted them since, or is "
        "closed or gone. To keep a state, take the Buffer's snapshot()."
    )


def readable(state: State) -> AbstractContextManager[State]:
    """`state`, in a form that can be read outside the user's `shard_map` that may have made it."""
    return with_auto_axes(state) if state.sharding is None else nullcontext(state)


def for_batch(state: State, shape: tuple[int, ...]) -> State:
    """`state`, which reads in the way that suits a batch of this `shape`."""
    rows = math.prod(shape)
    steps, observations = (x.replace(batch_rows=rows) for x in (state.steps, state.observations))
    return state.replace(steps=steps, observations=observations)


def episodes_since(state: State, env: Array, ago: Array, cursor: Cursor) -> Array:
    """How many episodes `env`, with this `cursor`, has started since the step `ago` steps back."""
    check_has_episodes(state)
    tag = state.steps.read_first(env, state.steps.behind(cursor.step_slot, ago))
    return state.episodes.behind(cursor.episode_slot, episode_slot_of(tag))


def episodes_among(state: State, newest: Array) -> Array:
    """How many episodes the `newest` held steps of each env belong to."""
    env = jnp.arange(state.envs, dtype=jnp.int32)
    later = episodes_since(state, env, jnp.maximum(newest - 1, 0), state.cursor)
    return jnp.where(newest > 0, later + 1, 0)


@jax.jit
def counts_by_env(state: State) -> tuple[Cursor, Array]:
    """The cursor and the number of episodes held, on every process. `state` may be a stack."""

    def episodes_held(state: State) -> Array:
        sizes = state.cursor.size
        return jnp.zeros_like(sizes) if state.holds_items else episodes_among(state, sizes)

    def on_shard(state: State) -> tuple[Cursor, Array]:
        counts = state.cursor, map_rows(episodes_held, state.stack_shape, state)
        return state.shards.join(counts, axis=len(state.stack_shape))

    return state.shards.read(on_shard, state, axis=None)


@jax.jit
def _early_evictions(state: State) -> Array:
    cursor, episodes = counts_by_env(state)
    # An episode's last step frees two observations when it leaves, so a full ring may have a gap.
    is_full = cursor.size + episodes >= state.observations_per_env - 1
    missing = cursor.written(state.capacity_per_env) - cursor.size
    return jnp.where(is_full, missing, 0).sum(-1, dtype=jnp.int32)
