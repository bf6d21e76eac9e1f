"""Lasting names for transitions."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._src.base.arguments import check_type, integers
from jaxreplay._src.base.devices import jit_on_state
from jaxreplay._src.base.gather import take
from jaxreplay._src.base.pytrees import map_rows, record, zero_unless
from jaxreplay._src.episodes.records import Cursor
from jaxreplay._src.episodes.state import State, check_state

T = TypeVar("T")


@record
class Index:
    """Names transitions for good: once one is evicted, its index reads as invalid.

    Attributes:
        env: The env that made the transition.
        serial: Counts that env's steps from 1, modulo 2**32. An all-zero index names nothing.
        era: How often `serial` had wrapped.
    """

    env: Array
    serial: Array
    era: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.env.shape


@record
class Place:
    """Where a transition is in one particular state. An invalid place is still safe to read."""

    env: Array
    ago: Array
    """How many steps the env has written since."""
    valid: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.env.shape

    @classmethod
    def of(cls, state: State, env: Array, ago: Array, valid: Array) -> "Place":
        held = (env >= 0) & (env < state.envs) & (ago >= 0)
        env = jnp.where(held, env, 0)
        valid &= held & (ago < cursor_of(state, env).size)
        return cls(env, jnp.where(valid, ago, 0), valid)

    @classmethod
    def nowhere(cls, shape: tuple[int, ...]) -> "Place":
        return cls(jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.int32), jnp.zeros(shape, bool))

    @classmethod
    def find(cls, state: State, index: Index, mask: Array | None = None) -> "Place":
        env = index.env - state.first_env
        cursor = cursor_of(state, env)
        ago = (cursor.serial - index.serial).astype(jnp.int32)
        valid = index.era == _era(cursor, index.serial)
        return cls.of(state, env, ago, valid if mask is None else valid & mask)

    def slot(self, state: State) -> Array:
        return state.rows.behind(take(state.cursor.row_slot, self.env), self.ago)

    def index(self, state: State) -> Index:
        cursor = cursor_of(state, self.env)
        serial = cursor.serial - self.ago.astype(jnp.uint32)
        return zero_unless(
            self.valid, Index(self.env + state.first_env, serial, _era(cursor, serial))
        )


def check_index(index: Index) -> None:
    remedy = "Take it from a batch, or from locate(state, position)."
    check_type("index", index, Index, remedy)
    shapes = [
        () if isinstance(part, int) else getattr(part, "shape", type(part))
        for part in vars(index).values()
    ]
    if len(set(shapes)) > 1 or not isinstance(shapes[0], tuple):
        raise ValueError(f"index must hold three arrays of one shape, got {shapes}. {remedy}")
    for part in vars(index).values():
        if not isinstance(part, int) and part.dtype.kind not in "iu":
            raise TypeError(f"index must hold integers, got {part.dtype}. {remedy}")


def map_index(
    function: Callable[..., T], state: State, index: Index, *rows: Any, shared: tuple[Any, ...] = ()
) -> T:
    """`function(state, place, *row, *shared)` for each row of `index`, on the shard that has it."""

    def on_shard(state: State, split: tuple[Any, ...], *shared: Any) -> T:
        places = Place.find(state, split[0])
        return map_rows(
            lambda *row: function(state, *row, *shared), places.shape, places, *split[1:]
        )

    owner = jnp.where((index.serial | index.era) == 0, -1, _shard_of(state, index.env))
    return state.shards.read_rows(on_shard, state, owner, (index, *rows), *shared)


def _shard_of(state: State, env: Array) -> Array:
    return jnp.clip(env // ((state.num_envs or 1) // state.shards.count), 0, state.shards.count - 1)


def cursor_of(state: State, env: Array) -> Cursor:
    return jax.tree.map(lambda values: take(values, env), state.cursor)


def _era(cursor: Cursor, serial: Array) -> Array:
    return cursor.era - (serial > cursor.serial).astype(jnp.uint32)


def locate(state: State, position: Any, env: Any = 0) -> Index:
    """Names the transitions at `position` in `env`: 0 is the oldest held, -1 the newest.

    The two broadcast against each other. Either out of range gives an index that names nothing.
    """
    check_state(state)
    return _locate(state, integers("position", position), integers("env", env))


@jit_on_state()
def _locate(state: State, position: Array, env: Array) -> Index:
    def on_shard(state: State, rows: tuple[Array, Array]) -> Index:
        position, env = rows[0], rows[1] - state.first_env
        ago = jnp.where(position < 0, 0, cursor_of(state, env).size) - 1 - position
        return Place.of(state, env, ago, jnp.ones(env.shape, bool)).index(state)

    position, env = jnp.broadcast_arrays(position, env)
    return state.shards.read_rows(on_shard, state, _shard_of(state, env), (position, env))
