"""Steps from brax, mujoco_playground and gymnax's brax wrapper."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._src.adapters.gymnax import GYMNAX_REMEDY
from jaxreplay._src.base.arguments import positive_int
from jaxreplay._src.base.pytrees import PyTree, select
from jaxreplay._src.episodes.state import State
from jaxreplay._src.functions.calls import check_state
from jaxreplay._src.functions.write import add, end_episode, extend
from jaxreplay._src.inputs.step import Step


def add_brax[StateT: State](
    state: StateT,
    obs: PyTree,
    action: PyTree,
    env_state: Any,
    *,
    episode_length: int | None = None,
    extras: PyTree = None,
    donate: bool = False,
) -> StateT:
    """Adds the step that took `action` at `obs` and led to brax's `env_state`.

    brax overwrites an episode's final observation. So a truncated step is left out, and its episode
    ends one step sooner; a terminated step is kept, with its own `obs` as `next_obs`. Under
    gymnax's brax wrapper, which keeps the final observation, every step is stored as it was.

    Args:
        state: The buffer.
        obs, action: The observation before the step, and the action taken at it.
        env_state: What `env.step` returned, in brax, mujoco_playground or gymnax's brax wrapper.
        episode_length: The one given to mujoco_playground's `wrap_for_brax_training`, whose full
            reset erases the truncation flag. Other envs do not need it.
        extras: Anything else to keep with the step.
        donate: Outside `jit`, updates in place and consumes `state`.

    Returns:
        The updated buffer.

    Examples:
        >>> import jaxreplay as jrp
        >>> from types import SimpleNamespace
        >>> state = jrp.init(jrp.Step(0.0, 0, 0.0, 0.0, False, False), capacity=10)
        >>> goes_on = SimpleNamespace(obs=5.0, reward=1.0, done=0, info={"truncation": 0})
        >>> times_out = SimpleNamespace(obs=0.0, reward=1.0, done=1, info={"truncation": 1})
        >>> state = add_brax(add_brax(state, 4.0, 1, goes_on), 5.0, 1, times_out)
        >>> jrp.get(state, jrp.locate(state, [0])).truncated.tolist(), int(jrp.size(state))
        ([True], 1)
    """
    step, lost = _from_brax(obs, action, env_state, episode_length, extras)
    return end_episode(add(state, step, mask=~lost, donate=donate), lost, donate=donate)


def extend_brax[StateT: State](
    state: StateT,
    obs: PyTree,
    actions: PyTree,
    env_states: Any,
    *,
    episode_length: int | None = None,
    extras: PyTree = None,
    donate: bool = False,
) -> StateT:
    """Equals one `add_brax` for each entry of a leading time axis.

    Args:
        obs, actions, env_states, extras: As for `add_brax`, with time as their first axis.
        state, episode_length, donate: As for `add_brax`.

    Returns:
        The updated buffer.

    Examples:
        >>> import jaxreplay as jrp
        >>> from types import SimpleNamespace
        >>> state = jrp.init(jrp.Step(0.0, 0, 0.0, 0.0, False, False), capacity=10)
        >>> obs, done = jnp.array([0.0, 1.0, 2.0]), jnp.array([0, 0, 1])
        >>> info = {"truncation": done}
        >>> after = SimpleNamespace(obs=(obs + 1) % 3, reward=obs, done=done, info=info)
        >>> state = extend_brax(state, obs, [1, 1, 1], after)
        >>> jrp.get(state, jrp.locate(state, [0, 1])).truncated.tolist()
        [False, True]
    """
    check_state(state)
    steps, lost = _from_brax(obs, actions, env_states, episode_length, extras)
    # Checked here, as the first of the two writes may donate the state.
    steps, kept = state.schema.conform(steps, ~lost, timed=True)
    precedes_lost = jnp.zeros_like(lost).at[:-1].set(lost[1:])
    truncated = steps.truncated | (precedes_lost & ~steps.terminated)
    steps = dataclasses.replace(steps, truncated=truncated)
    state = end_episode(state, lost[:1].any(0), donate=donate)
    return extend(state, steps, mask=kept, donate=donate)


def _from_brax(
    obs: PyTree, action: PyTree, env_state: Any, episode_length: int | None, extras: PyTree
) -> tuple[Step, Array]:
    """The step, and whether it needs a final observation that is lost."""
    done, info = jnp.asarray(env_state.done, bool), env_state.info
    truncated = done & _timed_out(info, episode_length)
    final_obs = jax.tree.map(jnp.asarray, info.get("final_observation", obs))
    next_obs = select(done, final_obs, env_state.obs)
    lost = truncated & ("final_observation" not in info)
    return Step(obs, action, env_state.reward, next_obs, done & ~truncated, truncated, extras), lost


def _timed_out(info: Mapping[str, Any], episode_length: int | None) -> Array:
    """Where an episode has ended, whether a time limit ended it.

    Each wrapper is recognized by the keys that it puts in `info`, since under `jit` Python can
    branch on keys but not on values.
    """

    def flag(key: str) -> Array:
        return jnp.asarray(info.get(key, False), bool)

    if "_env_params" in info and "truncated" not in info:
        raise ValueError(
            "Before 1.0, gymnax's brax wrapper does not tell a time-out from a termination: "
            f"{GYMNAX_REMEDY}"
        )
    # The first is brax's time limit and the second gymnax's. An env may have both, or neither.
    timed_out = flag("truncation") | (flag("truncated") & ~flag("terminated"))
    if "AutoResetWrapper_done_count" not in info:
        return timed_out
    if episode_length is None:
        raise ValueError(
            "mujoco_playground's full_reset=True makes a time-out look like a termination, and "
            "its state does not show whether that is on. Pass episode_length=, with the value "
            "given to wrap_for_brax_training."
        )
    # A full reset erases the flags in info, but keeps the count of steps.
    at_limit = info["steps"] >= positive_int("episode_length", episode_length)
    return timed_out | (at_limit & ~flag("episode_done"))
