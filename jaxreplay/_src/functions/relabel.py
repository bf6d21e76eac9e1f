"""Relabeling reads each row again, through its own view, from a reader that swaps the goal."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._src.base import randomness
from jaxreplay._src.base.arguments import check_key, check_type
from jaxreplay._src.base.devices import jit_on_state
from jaxreplay._src.base.gather import computed_once
from jaxreplay._src.base.pytrees import PyTree, is_concrete, select
from jaxreplay._src.draws.eligibility import eligible
from jaxreplay._src.episodes.index import Place, map_index
from jaxreplay._src.episodes.reader import Reader
from jaxreplay._src.episodes.state import State, check_state
from jaxreplay._src.goals.base import Strategy, draw_goal, for_each_row
from jaxreplay._src.goals.hindsight import (
    Hindsight,
    check_hindsight,
    goal_reached_at,
    obs_under,
    step_under,
)
from jaxreplay._src.goals.unchanged import check_types, check_values
from jaxreplay._src.inputs.step import Step
from jaxreplay._src.views.base import Batch, BatchT, read_row


def relabel(state: State, key: Array, batch: BatchT, hindsight: Hindsight) -> BatchT:
    """Gives rows of `batch` new goals.

    A relabeled row equals the row that would have been read had its episode been recorded under
    the new goal. The other rows, and those evicted since, are returned unchanged.

    Args:
        batch: From `sample` or `get` on this buffer, before any change to its values.

    Raises:
        ValueError: Outside `jit`, if the batch's observations, actions or rewards were changed.
    """
    check_state(state)
    check_key(key)
    check_type("batch", batch, Batch, "Pass what sample or get returned.")
    check_hindsight(hindsight)
    relabeled = _relabel(state, key, batch, hindsight)
    if is_concrete(relabeled):
        check_values(state, batch)
    return relabeled


@jit_on_state()
def _relabel(state: State, key: Array, batch: BatchT, hindsight: Hindsight) -> BatchT:
    shape = batch.index.shape
    strategies = for_each_row(hindsight.strategy, shape)
    keys = (randomness.split(key, shape, stream) for stream in (randomness.COINS, randomness.GOALS))
    return map_index(
        _relabel_row, state, batch.index, batch, strategies, *keys, shared=(hindsight,)
    )


def _relabel_row(
    state: State,
    place: Place,
    row: BatchT,
    strategy: Strategy,
    coin_key: Array,
    goal_key: Array,
    hindsight: Hindsight,
) -> BatchT:
    place = eligible(state, history=row.view.history).restrict(place)
    stored = Reader(state, place)
    source, there, offset = draw_goal(strategy, goal_key, stored)
    goal = goal_reached_at(hindsight, there.obs(offset))
    kept = {field.name: getattr(row, field.name) for field in dataclasses.fields(Batch)}
    new = dataclasses.replace(
        read_row(row.view, _UnderGoal(stored, hindsight, goal, row.view.span)),
        **kept | {"relabeled": jnp.bool_(True), "goal_index": source.index},
    )
    check_types(row, new)
    chosen = randomness.quantile(coin_key) < jnp.asarray(hindsight.probability, jnp.float32)
    return select(computed_once(chosen & place.valid & there.valid), new, row)


class _UnderGoal(Reader):
    """Reads an episode as if it had been recorded under `goal`, up to `span` steps ahead."""

    def __init__(self, stored: Reader, task: Hindsight, goal: PyTree, span: int | None) -> None:
        # Takes over what `stored` has looked up already.
        vars(self).update(vars(stored))
        self._stored, self._task, self._goal = stored, task, goal
        if task.terminated_fn is not None:
            if span is None or not is_concrete(span):
                raise ValueError(
                    "With terminated_fn, a row stops where the new goal ends its episode. Give "
                    "your view a static `span`: the most steps that a row covers."
                )
            offsets = jnp.arange(span, dtype=jnp.int32)
            # Read while steps_after is still the stored one.
            terminated = self.step(offsets).terminated
            self.steps_after = jnp.where(terminated, offsets, self.steps_after).min()
            self.finished |= terminated.any()

    def obs(self, offset: Any = 0) -> PyTree:
        return self._each(obs_under, offset)(self._stored.obs(self._clamp(offset, beyond=1)))

    def step(self, offset: Any = 0) -> Step:
        return self._each(step_under, offset)(self._stored.step(self._clamp(offset)))

    def later(self, steps: Any) -> Reader:
        raise ValueError(
            "Rows that cross episodes cannot be relabeled, since a goal belongs to one episode. "
            'Use boundary="pad" or "inside".'
        )

    def _each(self, under: Callable[..., Any], offset: Any) -> Callable[[Any], Any]:
        function: Callable[[Any], Any] = functools.partial(under, self._task, self._goal)
        for _ in range(jnp.ndim(offset)):
            function = jax.vmap(function)
        return function
