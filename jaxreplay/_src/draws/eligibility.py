"""Which transitions a view may be read around: the one rule that every draw and read shares."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._src.base.pytrees import is_concrete
from jaxreplay._src.draws.per_episode import PerEpisodeStarts
from jaxreplay._src.draws.starts import Starts
from jaxreplay._src.draws.strided import StridedStarts
from jaxreplay._src.episodes.position import Position
from jaxreplay._src.episodes.reader import Reader
from jaxreplay._src.episodes.state import State

Eligible = StridedStarts | PerEpisodeStarts


@dataclasses.dataclass(frozen=True)
class Eligibility:
    """The `starts` whose episode is held `history` steps back and `lookahead` steps on.

    An episode's true start or end also suffices, so only each env's oldest and newest transitions
    can fail those two.

    Attributes:
        newest: Admits only so many of the newest transitions, shared equally among the envs.
    """

    starts: Starts = dataclasses.field(default_factory=Starts)
    history: int = 0
    lookahead: Any = None
    newest: Any = None

    @property
    def trims_ends(self) -> bool:
        """Whether this leaves out some of an env's oldest or newest starts, which have a mass."""
        return self._waits or self.history > 0 or self.newest is not None

    def among(self, state: State) -> Eligible:
        """The transitions of `state` that are eligible."""
        self._check(state)
        starts, cursor = self.starts, state.cursor
        # In each env, the candidates were written from `skipped` to just under `stop` steps ago.
        stop, skipped = cursor.size, jnp.zeros_like(cursor.size)
        if self.history > 0:
            stop -= self._count_without_history(state)
        if self.newest is not None:
            stop = jnp.minimum(
                stop, -(-jnp.asarray(self.newest, jnp.int32) // (state.num_envs or 1))
            )
        if self.lookahead is not None:
            skipped = jnp.clip(jnp.asarray(self.lookahead, jnp.int32), 0, cursor.open_length)
        if not starts.cross:
            bounds = StridedStarts(jnp.maximum(stop - skipped, 0), skipped)
            return PerEpisodeStarts(state, starts, bounds) if starts.need_episodes else bounds

        # The stride counts from the env's very first step, so skip on to the next multiple. That
        # takes the 64-bit number of steps written, modulo the stride.
        stride = starts.stride
        skipped = jnp.maximum(skipped, starts.length - 1)
        written = cursor.era % stride * (2**32 % stride) + cursor.serial % stride
        skipped += ((written % stride).astype(jnp.int32) - 1 - skipped) % stride
        return StridedStarts(jnp.maximum(-((skipped - stop) // stride), 0), skipped, stride)

    def stays_at_least(self, state: State, count: float) -> bool:
        """Whether, once `count` transitions are eligible, no write can leave fewer."""
        if self.lookahead is not None or self.starts.prioritized_starts != Starts():
            return False
        # How many of an env's held steps can be no start.
        unfit = self.history + (self.starts.length - 1 if self.starts.cross else 0)
        if self.newest is not None and (count > 1 or unfit):
            return False
        # An env's count only grows until it is full, or with early evictions at least half full.
        least_when_full = state.capacity_per_env // (2 if state.evicts_early else 1) - unfit
        return least_when_full >= count or not (self.history or state.evicts_early)

    @property
    def _waits(self) -> bool:
        """Whether the newest steps become eligible only later."""
        return self.lookahead is not None or (self.starts.cross and self.starts.length > 1)

    def _count_without_history(self, state: State) -> Array:
        """How many of each env's oldest transitions have lost earlier steps that they need."""

        def in_env(env: Array, size: Array) -> Array:
            oldest = Reader(state, Position(env, jnp.maximum(size - 1, 0), size > 0))
            return jnp.where(
                oldest.elapsed > 0, jnp.minimum(self.history, oldest.steps_after + 1), 0
            )

        return jax.vmap(in_env)(jnp.arange(state.envs, dtype=jnp.int32), state.cursor.size)

    def _check(self, state: State) -> None:
        if not is_concrete(self.history):
            raise TypeError(
                "A view's history cannot be traced. Declare it with jaxreplay.static()."
            )
        if self.starts.length > state.capacity_per_env:
            raise ValueError(
                f"This view needs {self.starts.length} consecutive steps, but each env holds at "
                f"most {state.capacity_per_env}, its share of the capacity. Raise the capacity."
            )
