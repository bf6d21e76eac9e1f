"""Discounted sums to the end of an episode."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._src.base.arguments import fraction, scalar
from jaxreplay._src.base.devices import jit_on_state
from jaxreplay._src.base.pytrees import varying_with, zero_unless
from jaxreplay._src.episodes.index import Index, Place, check_index, map_index
from jaxreplay._src.episodes.reader import Reader
from jaxreplay._src.episodes.state import State, check_state
from jaxreplay._src.views.discounting import discounted_sum, powers

_STEPS_AT_A_TIME = 32


def returns_to_go(
    state: State, index: Index, gamma: Any, *, failure_return: Any = None, step_reward: Any = 0.0
) -> Array:
    """The discounted sum of rewards from each transition to its episode's end, or so far.

    It takes time in proportion to the longest of those sums. An invalid index gives 0.

    Args:
        failure_return: For sparse rewards: the return of a finished episode whose remaining
            rewards all equal `step_reward`.
    """
    check_state(state)
    state.check_has_episodes()
    check_index(index)
    if failure_return is not None:
        failure_return = scalar("failure_return", failure_return)
    gamma, step_reward = fraction("gamma", gamma), scalar("step_reward", step_reward)
    return _returns_to_go(state, index, (gamma, failure_return, step_reward))


@jit_on_state()
def _returns_to_go(state: State, index: Index, settings: tuple[Any, ...]) -> Array:
    return map_index(_return_of, state, index, shared=settings)


def _return_of(
    state: State, place: Place, gamma: Array, failure_return: Array | None, step_reward: Array
) -> Array:
    reward, reader = state.schema.example.reward, Reader(state, place)
    discounts = powers(gamma, _STEPS_AT_A_TIME, reward.dtype)
    steps = jnp.where(place.valid, reader.steps_after + 1, 0)

    # From the end backwards, so that no rounding of a long product of discounts builds up.
    def prepend(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        stop, total, failed = carry
        start = stop - _STEPS_AT_A_TIME
        rewards = reader.step(start + jnp.arange(_STEPS_AT_A_TIME, dtype=jnp.int32)).reward
        total = discounted_sum(rewards, discounts, steps - start) + discounts[-1] * total
        return start, total, failed & (rewards == jnp.asarray(step_reward, reward.dtype)).all()

    stop = steps + -steps % _STEPS_AT_A_TIME
    initial = stop, jnp.zeros(reward.shape, discounts.dtype), reader.finished
    _, total, failed = lax.while_loop(
        lambda carry: carry[0] > 0, prepend, varying_with((steps, gamma, step_reward), initial)
    )
    if failure_return is not None:
        total = jnp.where(failed, jnp.asarray(failure_return, total.dtype), total)
    return zero_unless(place.valid, total)
