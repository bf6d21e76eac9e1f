"""Strategies that choose a goal for transition t of an episode with observations s_0..s_T."""

import abc

from jax import Array

from jaxreplay import randomness
from jaxreplay.episodes.reader import Reader
from jaxreplay.pytrees import settings

__all__ = ["Future", "Strategy"]


class Strategy(abc.ABC):
    """Chooses the goal of one transition. A strategy is a pytree, whose leaves may be traced."""

    @abc.abstractmethod
    def choose(self, key: Array, reader: Reader) -> Array:
        """The offset j - t of the goal s_j."""


@settings
class Future(Strategy):
    """Uniform over s_t+1..s_T, with T as far as the episode is written."""

    def choose(self, key: Array, reader: Reader) -> Array:
        return 1 + randomness.below(key, reader.steps_after + 1)
