"""What every goal strategy has in common."""

import abc
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay.arguments import check_pytree, check_type, integers
from jaxreplay.episodes.index import Index
from jaxreplay.episodes.reader import Reader
from jaxreplay.pytrees import record
from jaxreplay.storage.gather import computed_once


@record
class Goal:
    """An observation anywhere in the buffer."""

    index: Index
    arrives: Any = True
    """Whether it is that transition's `next_obs`, and not its `obs`."""


class Strategy(abc.ABC):
    """Chooses the goal of one transition t, in an episode with observations s_0..s_T.

    A strategy is a pytree. Each leaf is a scalar or has one value for each row, and may be traced.
    """

    @abc.abstractmethod
    def choose(self, key: Array, reader: Reader) -> Any:
        """The offset j - t of the goal s_j, or a `Goal`."""


def check_strategy(strategy: Strategy) -> None:
    check_type("strategy", strategy, Strategy, "Pass one such as jaxreplay.goals.Future().")
    check_pytree("strategy", strategy)


def for_each_row(strategy: Strategy, shape: tuple[int, ...]) -> Strategy:
    def broadcast(path: Any, leaf: Array) -> Array:
        if jnp.shape(leaf) not in ((), shape):
            raise ValueError(
                f"strategy{jax.tree_util.keystr(path)} must be a scalar or have the batch's shape "
                f"{shape}, got {leaf.shape}."
            )
        return jnp.broadcast_to(leaf, shape)

    return jax.tree.map_with_path(broadcast, strategy)


def as_goal(choice: Any, reader: Reader) -> Goal:
    if isinstance(choice, Goal):
        return Goal(choice.index, jnp.asarray(choice.arrives, bool))
    offset = _as_offset(choice)
    # No held transition arrives at the episode's first held observation.
    return Goal(reader.index(offset - 1), offset > -reader.steps_before)


def follow(choice: Any, reader: Reader) -> tuple[Reader, Array, Goal]:
    """A reader in the episode of a strategy's choice, the goal's offset for it, and the goal."""
    choice = computed_once(choice)
    goal = as_goal(choice, reader)
    if isinstance(choice, Goal):
        return reader.at(goal.index), goal.arrives.astype(jnp.int32), goal
    return reader, jnp.clip(_as_offset(choice), -reader.steps_before, reader.steps_after + 1), goal


def _as_offset(choice: Any) -> Array:
    offset = jnp.asarray(integers("The result of Strategy.choose", choice))
    if offset.shape:
        raise ValueError(f"Strategy.choose must return one offset, got shape {offset.shape}.")
    return offset
