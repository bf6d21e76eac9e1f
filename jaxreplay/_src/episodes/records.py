"""What a state keeps for each step, each episode and each env."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxreplay._src.base.pytrees import PyTree
from jaxreplay._src.inputs.step import Step

# An endless episode's length is counted up to here, far past any capacity.
MAX_EPISODE_LENGTH = 2**30


class Row(NamedTuple):
    """A step without its observations."""

    tag: Array
    """The slot of the step's episode, above two flag bits. First, for `Ring.read_first`."""
    reward: Array
    action: PyTree
    extras: PyTree
    """Last, for `Ring.overwrite`."""

    @classmethod
    def of(cls, step: Step, episode_slot: Array) -> "Row":
        tag = tag_of(episode_slot, step.terminated, step.truncated)
        return cls(tag, step.reward, step.action, step.extras)


def tag_of(episode_slot: Any, terminated: Any, truncated: Any) -> Any:
    return episode_slot << 2 | terminated.astype("int32") << 1 | truncated.astype("int32")


def flags_of(tag: Any) -> tuple[Any, Any]:
    """`terminated` and `truncated`."""
    return (tag & 2) != 0, (tag & 1) != 0


def episode_slot_of(tag: Array) -> Array:
    return tag >> 2


class Extent(NamedTuple):
    """How far an episode has been written."""

    last_serial: Array
    length: Array
    """Evicted steps included."""


class Cursor(NamedTuple):
    """Where the newest step of each env is."""

    serial: Array
    """The number of steps ever written, modulo 2**32."""
    era: Array
    """How often `serial` has wrapped."""
    size: Array
    row_slot: Array
    next_obs_slot: Array
    episode_slot: Array
    open_length: Array
    """The length of the newest episode, or 0 once it has ended."""
    unflagged_resets: Array

    def written(self, at_most: int) -> Array:
        return jnp.where(self.era > 0, at_most, jnp.minimum(self.serial, at_most)).astype(jnp.int32)
