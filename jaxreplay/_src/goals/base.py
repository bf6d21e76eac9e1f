"""What every goal strategy has in common."""

import abc
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._src.base.arguments import check_pytree, check_type, integers
from jaxreplay._src.base.compiler import computed_once
from jaxreplay._src.base.pytrees import record
from jaxreplay._src.episodes.index import Index
from jaxreplay._src.episodes.reader import Reader


@record
class Goal:
    """An observation anywhere in the buffer, as a strategy may choose it.

    Attributes:
        index: A transition.
        arrives: Whether the goal is that transition's `next_obs`, and not its `obs`.

    Examples:
        >>> import jaxreplay as jrp
        >>> step = jrp.Step(0.0, 1, 1.0, 0.5, False, False)
        >>> state = jrp.add(jrp.init(step, capacity=10), step)
        >>> jrp.goals.Goal(jrp.locate(state, 0)).arrives
        True
    """

    index: Index
    arrives: Any = True


class Strategy(abc.ABC):
    """Chooses the goal of one transition t, in an episode with observations s_0..s_T.

    A strategy is a pytree. Each leaf is a scalar or has one value for each row, and may be traced.

    For one of your own, subclass it under `@settings` and define `choose`.

    Examples:
        >>> import jax, jaxreplay as jrp
        >>> @jrp.settings
        ... class First(jrp.goals.Strategy):
        ...     def choose(self, key, reader):
        ...         return -reader.steps_before
        >>> step = jrp.Step(0.0, 1, 1.0, 0.5, False, False)
        >>> state = jrp.add(jrp.init(step, capacity=10), step)
        >>> float(jrp.sample_goals(state, jax.random.key(0), jrp.locate(state, 0), First()).obs)
        0.0
    """

    @abc.abstractmethod
    def choose(self, key: Array, reader: Reader) -> Any:
        """Chooses one goal, with no batch axis.

        Args:
            key: A PRNG key for this row.
            reader: Transition t and the episode around it.

        Returns:
            The offset j - t of the goal s_j, which is clamped to the episode, or a `Goal`.
        """


def check_strategy(strategy: Strategy) -> None:
    check_type("strategy", strategy, Strategy, "Pass one such as jaxreplay.goals.Future().")
    check_pytree("strategy", strategy)


def for_each_row(strategy: Strategy, shape: tuple[int, ...]) -> Strategy:
    """`strategy` with every setting broadcast to the batch's `shape`."""

    def broadcast(path: Any, leaf: Array) -> Array:
        if jnp.shape(leaf) not in ((), shape):
            raise ValueError(
                f"strategy{jax.tree_util.keystr(path)} must be a scalar or have the batch's shape "
                f"{shape}, got {leaf.shape}."
            )
        return jnp.broadcast_to(leaf, shape)

    return jax.tree.map_with_path(broadcast, strategy)


def choice_of(strategy: Strategy, key: Array, reader: Reader) -> Array | Goal:
    """`strategy.choose`, checked, with an offset clamped to the episode."""
    choice = strategy.choose(key, reader)
    if isinstance(choice, Index) or any(jnp.ndim(leaf) for leaf in jax.tree.leaves(choice)):
        raise TypeError(
            f"{type(strategy).__name__}.choose must return one offset or one Goal(index), with no "
            f"batch axis, got {jax.tree.map(jnp.shape, choice)} as its shape."
        )
    if isinstance(choice, Goal):
        return Goal(choice.index, jnp.asarray(choice.arrives, bool))
    offset = integers(f"The result of {type(strategy).__name__}.choose", choice)
    return jnp.clip(offset, -reader.steps_before, reader.steps_after + 1)


def as_goal(choice: Array | Goal, reader: Reader) -> Goal:
    """An offset as the `Goal` that names the same observation."""
    if isinstance(choice, Goal):
        return choice
    # An observation is named as the `next_obs` of the step before it. The episode's first held
    # one has no such step, so it is named as the `obs` of its own.
    return Goal(reader.index(choice - 1), choice > -reader.steps_before)


def draw_goal(strategy: Strategy, key: Array, reader: Reader) -> tuple[Goal, Reader, Array]:
    """A goal, a reader in its episode, and its offset for that reader."""
    choice = computed_once(choice_of(strategy, key, reader))
    if isinstance(choice, Goal):
        return choice, reader.at(choice.index), choice.arrives.astype(jnp.int32)
    return as_goal(choice, reader), reader, choice
