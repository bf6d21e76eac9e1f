"""Discounted sums to the end of an episode."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._src.base.arguments import Scalar, fraction, scalar
from jaxreplay._src.base.pytrees import varying_with, zero_unless
from jaxreplay._src.episodes.index import Index, check_index
from jaxreplay._src.episodes.position import Position
from jaxreplay._src.episodes.reader import Reader
from jaxreplay._src.episodes.state import State, check_has_episodes
from jaxreplay._src.functions.calls import check_state, jit_on_state, map_index
from jaxreplay._src.views.discounting import discounted_sum, powers, while_alive

_STEPS_AT_A_TIME = 64


def returns_to_go(
    state: State,
    index: Index,
    gamma: Scalar,
    *,
    failure_return: Scalar | None = None,
    step_reward: Scalar = 0.0,
) -> Array:
    """The discounted sum of rewards from each transition to its episode's end, or so far.

    It takes time in proportion to the longest of those sums. With a `terminated` flag per agent,
    an agent's sum stops at its first terminated step.

    Args:
        state: The buffer.
        index: The transitions at which the sums begin.
        gamma: The discount factor, which may be traced.
        failure_return: For sparse rewards: the return of a finished episode whose remaining
            rewards all equal `step_reward`.
        step_reward: The reward of a step that achieves nothing.

    Returns:
        Sums in the shape of `index` and then the reward's; 0 where `index` names nothing held.

    Examples:
        >>> import jaxreplay as jrp
        >>> step = jrp.Step(0.0, 1, 1.0, 0.5, False, False)
        >>> state = jrp.add(jrp.init(step, capacity=10), step)
        >>> state = jrp.add(state, step.replace(obs=0.5))
        >>> float(jrp.returns_to_go(state, jrp.locate(state, 0), gamma=0.5))
        1.5
    """
    check_state(state)
    check_has_episodes(state)
    check_index(index)
    if failure_return is not None:
        failure_return = scalar("failure_return", failure_return)
    gamma, step_reward = fraction("gamma", gamma), scalar("step_reward", step_reward)
    return _returns_to_go(state, index, (gamma, failure_return, step_reward))


@jit_on_state()
def _returns_to_go(state: State, index: Index, settings: tuple[Any, ...]) -> Array:
    return map_index(_return_of, state, index, shared=settings)


def _return_of(
    state: State, position: Position, gamma: Array, failure_return: Array | None, step_reward: Array
) -> Array:
    reward, reader = state.schema.example.reward, Reader(state, position)
    discounts = powers(gamma, _STEPS_AT_A_TIME, reward.dtype)
    steps = jnp.where(position.valid, reader.steps_after + 1, 0)

    # Sums a chunk of steps at a time, from the episode's end backwards. Going forwards would need
    # a running product of discounts, whose rounding errors build up over a long episode.
    def prepend(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        stop, total, only_step_rewards = carry
        start = stop - _STEPS_AT_A_TIME
        # Under vmap a finished row waits for the others, and should fetch nothing new meanwhile.
        chunk = reader.step(jnp.maximum(start, 0) + jnp.arange(_STEPS_AT_A_TIME, dtype=jnp.int32))
        rewards, is_step_reward = (
            chunk.reward,
            chunk.reward == jnp.asarray(step_reward, reward.dtype),
        )
        if state.schema.has_agents:  # An agent's return stops at its first terminated step.
            alive, goes_on = while_alive(chunk.terminated), ~chunk.terminated.any(0)
            rewards, is_step_reward = zero_unless(alive, rewards), is_step_reward | ~alive
            total, only_step_rewards = zero_unless(goes_on, total), only_step_rewards | ~goes_on
        total = discounted_sum(rewards, discounts, steps - start) + discounts[-1] * total
        return start, total, only_step_rewards & is_step_reward.all(0)

    stop = steps + -steps % _STEPS_AT_A_TIME
    initial = stop, jnp.zeros(reward.shape, discounts.dtype), jnp.ones(reward.shape, bool)
    _, total, only_step_rewards = lax.while_loop(
        lambda carry: carry[0] > 0, prepend, varying_with((steps, gamma, step_reward), initial)
    )
    if failure_return is not None:
        failed = reader.finished & only_step_rewards.all()
        total = jnp.where(failed, jnp.asarray(failure_return, total.dtype), total)
    return zero_unless(position.valid, total)
