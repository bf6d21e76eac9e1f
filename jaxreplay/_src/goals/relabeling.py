"""Relabeling runs any view over a reader that swaps the goal, so no view knows of goals."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._src.base import randomness
from jaxreplay._src.base.compiler import computed_once
from jaxreplay._src.base.pytrees import PyTree, is_concrete, select, zero_unless
from jaxreplay._src.episodes.reader import Reader
from jaxreplay._src.goals.base import Strategy, draw_goal, for_each_row
from jaxreplay._src.goals.hindsight import Hindsight, goal_reached_at, obs_under, step_under
from jaxreplay._src.inputs.step import Step, is_terminal
from jaxreplay._src.views.base import Batch, View, read_row


class Chances(NamedTuple):
    """What decides each row's new goal. Every leaf has the batch's shape."""

    strategy: Strategy
    coin_key: Array
    goal_key: Array

    @classmethod
    def of(cls, hindsight: Hindsight, key: Array, shape: tuple[int, ...]) -> Chances:
        keys = (randomness.split(key, shape, s) for s in (randomness.COINS, randomness.GOALS))
        return cls(for_each_row(hindsight.strategy, shape), *keys)


def read_relabeled[BatchT: Batch](
    view: View[BatchT], stored: Reader, hindsight: Hindsight, chances: Chances
) -> BatchT:
    """One row, which by chance is under a new goal. It has `relabeled` and `goal_index` set."""
    source, there, offset = draw_goal(chances.strategy, chances.goal_key, stored)
    goal = goal_reached_at(hindsight, there.obs(offset))
    coin = randomness.quantile(chances.coin_key) < jnp.asarray(hindsight.probability, jnp.float32)
    chosen = computed_once(coin & stored.valid & there.valid)
    row = read_row(view, _UnderGoal(stored, hindsight, goal, chosen, view.span))
    return row.replace(relabeled=chosen, goal_index=zero_unless(chosen, source.index))


class _UnderGoal(Reader):
    """If `chosen`, reads an episode as if recorded under `goal`, up to `span` steps ahead."""

    def __init__(
        self, stored: Reader, task: Hindsight, goal: PyTree, chosen: Array, span: int | None
    ) -> None:
        # Takes over what `stored` has looked up already.
        vars(self).update(vars(stored))
        self._stored, self._task, self._goal, self._chosen = stored, task, goal, chosen
        if task.terminated_fn is not None:
            if span is None or not is_concrete(span):
                raise ValueError(
                    "With terminated_fn, a row stops where the new goal ends its episode. Give "
                    "your view a static `span`: the most steps that a row covers."
                )
            # The episode now ends at the first step that terminates under the new goal.
            offsets = jnp.arange(span, dtype=jnp.int32)
            terminal = is_terminal(self.step(offsets))
            self.steps_after = jnp.where(terminal, offsets, self.steps_after).min()
            self.finished |= terminal.any()

    def obs(self, offset: Any = 0) -> PyTree:
        return self._under(obs_under, offset, self._stored.obs(self._clamp(offset, beyond=1)))

    def step(self, offset: Any = 0) -> Step:
        return self._under(step_under, offset, self._stored.step(self._clamp(offset)))

    def later(self, steps: Any) -> Reader:
        raise ValueError(
            "Rows that cross episodes cannot be relabeled, since a goal belongs to one episode. "
            'Use boundary="pad" or "inside".'
        )

    def _under(self, change: Callable[..., Any], offset: Any, stored: Any) -> Any:
        """`stored`, with `change` applied to the value at each offset if this row is chosen."""
        function: Callable[[Any], Any] = functools.partial(change, self._task, self._goal)
        for _ in range(jnp.ndim(offset)):
            function = jax.vmap(function)
        return select(self._chosen, function(stored), stored)
