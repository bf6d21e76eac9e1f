"""The built-in strategies. T is as far as the episode is written; evicted steps are left out."""

import itertools
from collections.abc import Sequence
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay._src.base import randomness
from jaxreplay._src.base.arguments import Numbers, Scalar, fraction, integers, one_of, scalar
from jaxreplay._src.base.pytrees import is_concrete, select, settings, static, store
from jaxreplay._src.episodes.reader import Reader
from jaxreplay._src.goals.base import Goal, Strategy, as_goal, check_strategy, choice_of

Tail = Literal["clip", "renormalize"]


@settings
class Future(Strategy):
    """A later observation of the same episode: uniform over s_t+1..s_T.

    Examples:
        >>> import jax, jaxreplay as jrp
        >>> step = jrp.Step(0.0, 1, 1.0, 0.5, False, False)
        >>> state = jrp.add(jrp.init(step, capacity=10), step)
        >>> key, index = jax.random.key(0), jrp.locate(state, 0)
        >>> goals = jrp.sample_goals(state, key, index, jrp.goals.Future())
        >>> float(goals.obs)
        0.5
    """

    def choose(self, key: Array, reader: Reader) -> Array:
        return 1 + randomness.below(key, reader.steps_after + 1)


@settings
class Final(Strategy):
    """The episode's last observation so far, s_T.

    Examples:
        >>> import jaxreplay as jrp
        >>> hindsight = jrp.Hindsight(jrp.goals.DistanceReward(0.1), strategy=jrp.goals.Final())
    """

    def choose(self, key: Array, reader: Reader) -> Array:
        return reader.steps_after + 1


@settings
class Episode(Strategy):
    """Any observation that the episode arrived at, earlier or later: uniform over s_1..s_T.

    Examples:
        >>> import jaxreplay as jrp
        >>> hindsight = jrp.Hindsight(jrp.goals.DistanceReward(0.1), strategy=jrp.goals.Episode())
    """

    def choose(self, key: Array, reader: Reader) -> Array:
        held = reader.steps_before + 1 + reader.steps_after
        return 1 - reader.steps_before + randomness.below(key, held)


@settings
class Random(Strategy):
    """The `next_obs` of a uniform transition of the whole buffer.

    Examples:
        >>> import jaxreplay as jrp
        >>> hindsight = jrp.Hindsight(jrp.goals.DistanceReward(0.1), strategy=jrp.goals.Random())
    """

    def choose(self, key: Array, reader: Reader) -> Goal:
        return Goal(reader.random_index(key))


@settings
class Current(Strategy):
    """The transition's own `obs`, s_t.

    Examples:
        >>> import jax, jaxreplay as jrp
        >>> step = jrp.Step(0.0, 1, 1.0, 0.5, False, False)
        >>> state = jrp.add(jrp.init(step, capacity=10), step)
        >>> key, index = jax.random.key(0), jrp.locate(state, 0)
        >>> goals = jrp.sample_goals(state, key, index, jrp.goals.Current())
        >>> float(goals.obs), int(goals.offset)
        (0.0, 0)
    """

    def choose(self, key: Array, reader: Reader) -> Goal:
        return Goal(reader.index(), arrives=False)


@settings
class Offset(Strategy):
    """The observation `k` steps on, or the episode's last if that is sooner: s_min(t+k, T).

    Attributes:
        k: At least 0; one integer, or one for each row. It may be traced.

    Examples:
        >>> import jaxreplay as jrp
        >>> hindsight = jrp.Hindsight(jrp.goals.DistanceReward(0.1), strategy=jrp.goals.Offset(5))
    """

    k: Numbers

    def __post_init__(self) -> None:
        k = integers("k", self.k)
        if is_concrete(k) and (np.asarray(k) < 0).any():
            raise ValueError(f"k must be at least 0, got {np.asarray(k).min()}.")
        store(self, k=k if k.ndim or not is_concrete(k) else int(k))

    def choose(self, key: Array, reader: Reader) -> Array:
        return jnp.maximum(jnp.asarray(self.k), 0)


@settings
class Geometric(Strategy):
    """A later observation, near ones more often: s_t+k, for k >= 1 with weight `gamma**(k - 1)`.

    Attributes:
        gamma: From 0 to 1, usually the discount factor. It may be traced.
        tail: The weight past T piles up on s_T with `"clip"`, as in OGBench, or is spread over
            the rest with `"renormalize"`, as in JaxGCRL.

    Examples:
        >>> import jaxreplay as jrp
        >>> strategy = jrp.goals.Geometric(0.99)
        >>> hindsight = jrp.Hindsight(jrp.goals.DistanceReward(0.1), strategy=strategy)
    """

    gamma: Scalar
    tail: Tail = static(default="clip")

    def __post_init__(self) -> None:
        one_of("tail", self.tail, Tail)
        store(self, gamma=fraction("gamma", self.gamma))

    def choose(self, key: Array, reader: Reader) -> Array:
        # P(k > n) = gamma**n, so a uniform quantile q gives k = 1 + floor(log(1 - q) / log(gamma)).
        # For gamma = 1 that divides by zero, and its limit is taken instead.
        log_gamma = jnp.log(jnp.asarray(self.gamma, jnp.float32))
        available = (reader.steps_after + 1).astype(jnp.float32)
        quantile, if_gamma_is_one = randomness.quantile(key), available
        if self.tail == "renormalize":
            if_gamma_is_one = quantile * available
            quantile *= -jnp.expm1(available * log_gamma)
        skipped = jnp.where(log_gamma < 0, jnp.log1p(-quantile) / log_gamma, if_gamma_is_one)
        return 1 + jnp.minimum(skipped, available - 1).astype(jnp.int32)


@settings
class Mix(Strategy):
    """One of several strategies, picked anew for each row.

    Attributes:
        options: Pairs of `(weight, strategy)`. Chances are in proportion to the weights, which may
            be traced.

    Examples:
        >>> from jaxreplay import goals
        >>> goals.Mix([(3, goals.Future()), (1, goals.Random())]).options
        ((3.0, Future()), (1.0, Random()))
    """

    options: Sequence[tuple[Scalar, Strategy]]

    def __post_init__(self) -> None:
        given = tuple(self.options)
        if not all(isinstance(pair, Sequence) and len(pair) == 2 for pair in given):
            raise TypeError(f"Mix takes a list of (weight, strategy), got {given!r}.")
        for _, strategy in given:
            check_strategy(strategy)
        store(self, options=tuple((scalar("weight", w), s) for w, s in given))
        known = [weight for weight, _ in self.options if is_concrete(weight)]
        all_zero = len(known) == len(self.options) and not any(known)
        if all_zero or not all(0 <= weight < np.inf for weight in known):
            raise ValueError(f"Mix needs finite weights >= 0, and one above 0, got {known}.")

    def choose(self, key: Array, reader: Reader) -> Any:
        weights, strategies = zip(*self.options, strict=True)
        # One at a time, since XLA makes slow code for a short axis of keys in each row.
        *keys, pick_key = (randomness.split(key, (), first=i) for i in range(len(strategies) + 1))
        choices = [choice_of(s, k, reader) for s, k in zip(strategies, keys, strict=True)]
        if any(isinstance(choice, Goal) for choice in choices):
            choices = [as_goal(choice, reader) for choice in choices]

        *bounds, total = itertools.accumulate(jnp.asarray(w, jnp.float32) for w in weights)
        pick = randomness.quantile(pick_key) * total
        chosen = choices[0]
        for bound, choice in zip(bounds, choices[1:], strict=True):
            chosen = select(pick >= bound, choice, chosen)
        return chosen
