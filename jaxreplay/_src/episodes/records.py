"""What a state keeps for each step, each episode and each env."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._src.base.gather import take
from jaxreplay._src.base.pytrees import PyTree, Replaceable, record, saved_as
from jaxreplay._src.inputs.schema import Schema
from jaxreplay._src.inputs.step import Step

# An endless episode's length is counted up to here, far past any capacity.
MAX_EPISODE_LENGTH = 2**30


class StepRecord(NamedTuple):
    """A step without its observations."""

    tag: Array
    """The slot of the step's episode, above the two flags. First, for `Ring.read_first`."""
    reward: Array
    action: PyTree
    extras: PyTree
    agents_terminated: Array | None
    """Only with a flag per agent. The tag then says whether all are set."""

    @classmethod
    def of(cls, step: Step, tag: Any) -> StepRecord:
        has_agents = step.terminated.ndim > step.truncated.ndim
        agents_terminated = step.terminated if has_agents else None
        return cls(tag, step.reward, step.action, step.extras, agents_terminated)


def first_leaf(schema: Schema, field: str) -> int:
    """The number, among the leaves of a `StepRecord`, of the first in `field`."""
    earlier = StepRecord.of(schema.example, tag=0)[: StepRecord._fields.index(field)]
    return len(jax.tree.leaves(earlier))


def tag_of(episode_slot: Any, terminated: Any, truncated: Any) -> Any:
    return episode_slot << 2 | terminated.astype("int32") << 1 | truncated.astype("int32")


def flags_of(tag: Any) -> tuple[Any, Any]:
    """`terminated` and `truncated`."""
    return (tag & 2) != 0, (tag & 1) != 0


def episode_slot_of(tag: Array) -> Array:
    return tag >> 2


class EpisodeRecord(NamedTuple):
    """How far an episode has been written."""

    last_serial: Array
    """The serial number of its newest step."""
    length: Array
    """Evicted steps included."""


@record
class Cursor(Replaceable):
    """Where the newest step of each env is. Every field has one entry per env."""

    serial: Array
    """The number of steps ever written, modulo 2**32."""
    era: Array
    """How often `serial` has wrapped."""
    size: Array
    """The number of steps held."""
    step_slot: Array = saved_as("row_slot")
    next_obs_slot: Array
    episode_slot: Array
    open_length: Array
    """The length of the newest episode, or 0 once it has ended."""
    unflagged_resets: Array

    @classmethod
    def zeros(cls, envs: int) -> Cursor:
        names = [field.name for field in dataclasses.fields(cls)]
        return cls(
            *(jnp.zeros(envs, "uint32" if x in ("serial", "era") else "int32") for x in names)
        )

    def of(self, env: Array) -> Cursor:
        return jax.tree.map(lambda values: take(values, env), self)

    def with_time_axis(self) -> Cursor:
        return jax.tree.map(lambda values: values[None], self)

    def era_of(self, serial: Array) -> Array:
        """The era of the latest step to have had this serial number."""
        return self.era - (serial > self.serial).astype(jnp.uint32)

    def written(self, at_most: int) -> Array:
        """The number of steps ever written, or `at_most`."""
        return jnp.where(self.era > 0, at_most, jnp.minimum(self.serial, at_most)).astype(jnp.int32)
