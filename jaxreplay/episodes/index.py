"""Lasting names for transitions."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay.arguments import check_type, integers
from jaxreplay.episodes.records import Cursor
from jaxreplay.episodes.state import State, check_state
from jaxreplay.pytrees import record, zero_unless
from jaxreplay.storage.gather import take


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

    @classmethod
    def of(cls, state: State, env: Array, ago: Array, valid: Array) -> "Place":
        held = (env >= 0) & (env < len(state.cursor.size)) & (ago >= 0)
        env = jnp.where(held, env, 0)
        valid &= held & (ago < cursor_of(state, env).size)
        return cls(env, jnp.where(valid, ago, 0), valid)

    @classmethod
    def nowhere(cls, shape: tuple[int, ...]) -> "Place":
        return cls(jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.int32), jnp.zeros(shape, bool))

    @classmethod
    def find(cls, state: State, index: Index, mask: Array | None = None) -> "Place":
        cursor = cursor_of(state, index.env)
        ago = (cursor.serial - index.serial).astype(jnp.int32)
        valid = index.era == _era(cursor, index.serial)
        return cls.of(state, index.env, ago, valid if mask is None else valid & mask)

    def slot(self, state: State) -> Array:
        return state.rows.behind(take(state.cursor.row_slot, self.env), self.ago)

    def index(self, state: State) -> Index:
        cursor = cursor_of(state, self.env)
        serial = cursor.serial - self.ago.astype(jnp.uint32)
        return zero_unless(self.valid, Index(self.env, serial, _era(cursor, serial)))


def check_index(index: Index) -> None:
    check_type("index", index, Index, "Take it from a batch, or from locate(state, position).")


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


@jax.jit
def _locate(state: State, position: Array, env: Array) -> Index:
    position, env = jnp.broadcast_arrays(position, env)
    ago = jnp.where(position < 0, 0, cursor_of(state, env).size) - 1 - position
    return Place.of(state, env, ago, jnp.ones(env.shape, bool)).index(state)
