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
    """Uniform over s_t+1..s_T."""

    def choose(self, key: Array, reader: Reader) -> Array:
        return 1 + randomness.below(key, reader.steps_after + 1)


@settings
class Final(Strategy):
    """s_T."""

    def choose(self, key: Array, reader: Reader) -> Array:
        return reader.steps_after + 1


@settings
class Episode(Strategy):
    """Uniform over s_1..s_T."""

    def choose(self, key: Array, reader: Reader) -> Array:
        held = reader.steps_before + 1 + reader.steps_after
        return 1 - reader.steps_before + randomness.below(key, held)


@settings
class Random(Strategy):
    """The `next_obs` of a uniform transition of the whole buffer."""

    def choose(self, key: Array, reader: Reader) -> Goal:
        return Goal(reader.random_index(key))


@settings
class Current(Strategy):
    """s_t."""

    def choose(self, key: Array, reader: Reader) -> Goal:
        return Goal(reader.index(), arrives=False)


@settings
class Offset(Strategy):
    """s_min(t+k, T), for one `k >= 0` or one for each row."""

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
    """s_t+k, for k >= 1 with weight `gamma**(k - 1)`.

    Attributes:
        tail: The weight past T piles up on s_T with `"clip"`, as in OGBench, or is spread over
            the rest with `"renormalize"`, as in JaxGCRL.
    """

    gamma: Scalar
    tail: Tail = static(default="clip")

    def __post_init__(self) -> None:
        one_of("tail", self.tail, Tail)
        store(self, gamma=fraction("gamma", self.gamma))

    def choose(self, key: Array, reader: Reader) -> Array:
        # Inverts the geometric distribution function. With gamma = 1 that would be 0 / 0.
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
    """For each row, one of `(weight, strategy)`, with chance in proportion to its weight."""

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
        *keys, pick_key = randomness.split(key, (len(strategies) + 1,))
        choices = [choice_of(s, k, reader) for s, k in zip(strategies, keys, strict=True)]
        if any(isinstance(choice, Goal) for choice in choices):
            choices = [as_goal(choice, reader) for choice in choices]

        *bounds, total = itertools.accumulate(jnp.asarray(w, jnp.float32) for w in weights)
        pick = randomness.quantile(pick_key) * total
        chosen = choices[0]
        for bound, choice in zip(bounds, choices[1:], strict=True):
            chosen = select(pick >= bound, choice, chosen)
        return chosen
