"""Steps from gymnax, dm_env, jumanji and brax. Each adapter is jittable and imports none of them.

The `from_` functions keep any leading axes, so their steps suit `init`, `add` and `extend` alike.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay.arguments import positive_int
from jaxreplay.episodes.state import State, check_state
from jaxreplay.episodes.writing import add, end_episode, extend
from jaxreplay.pytrees import PyTree, select
from jaxreplay.step import Step

_FIRST, _LAST = 0, 2
_GYMNAX_REMEDY = 'install "gymnax>=1", which needs "jax<0.12".'
# These terminate at their time limit, although their observations do not show the time.
_JUMANJI_WITH_HIDDEN_TIME = (
    "jumanji.environments.packing.tetris.",
    "jumanji.environments.routing.pac_man.",
)


def from_gymnax(obs: PyTree, action: PyTree, result: Sequence[Any]) -> Step:
    """The step that took `action` at `obs`, from all that gymnax's `env.step` returned.

    Args:
        obs, action: The observation before the step, and the action taken at it.
        result: `(obs, state, reward, terminated, truncated, info)`.

    Returns:
        A step whose `next_obs` is the final observation where the env has reset.

    >>> result = (0.0, None, 1.0, False, True, {"final_observation": 5.0})
    >>> from_gymnax(4.0, 1, result).next_obs
    5.0
    """
    if len(result) != 6:
        raise ValueError(
            "result must be (obs, state, reward, terminated, truncated, info), as env.step returns "
            f"it, got {len(result)} values. gymnax before 1.0 returns five and loses the final "
            f"observation: {_GYMNAX_REMEDY}"
        )
    _, _, reward, terminated, truncated, info = result
    return Step(obs, action, reward, info["final_observation"], terminated, truncated)


def from_dm_env(before: Any, action: PyTree, after: Any) -> tuple[Step, Any]:
    """The step between two `TimeStep`s, and the mask to write it with.

    Args:
        before, action: The `TimeStep` that the action was chosen at, and that action.
        after: The `TimeStep` that followed. A discount of zero terminates, and any other last
            step is truncated.

    Returns:
        The step, with the env's discount as `extras["discount"]`, and a mask that is false for
        the call that starts a new episode, which is no transition.

    >>> from collections import namedtuple
    >>> TimeStep = namedtuple("TimeStep", "step_type reward discount observation")
    >>> step, mask = from_dm_env(TimeStep(0, None, None, 4.0), 1, TimeStep(2, 0.5, 1.0, 5.0))
    >>> bool(step.terminated), bool(step.truncated), mask
    (False, True, True)
    """
    if after.reward is None:
        # A first time step has neither value, and the last one has both in the right shapes.
        reward, discount = (0.0, 1.0) if before.reward is None else (before.reward, before.discount)
        after = after._replace(reward=reward, discount=discount)
    step = _between(before, action, after, after.observation, after.discount)
    return step, after.step_type != _FIRST


def from_jumanji(
    before: Any, action: PyTree, after: Any, *, autoreset: bool = True, timed_out: Any = None
) -> Step:
    """The step between two of jumanji's `TimeStep`s.

    Args:
        before, action, after: As for `from_dm_env`.
        autoreset: Whether the env has one of jumanji's auto-reset wrappers. A `TimeStep` does not
            show that, and they put the reset observation in the final one's place.
        timed_out: Whether this step reaches the time limit, which makes a last step a truncation.
            Most envs report their limit as a termination, which is right only if the agent sees
            the time. PacMan and Tetris do not show it, so they need this argument.

    Returns:
        The step, with the env's discount as `extras["discount"]`.

    >>> from collections import namedtuple
    >>> TimeStep = namedtuple("TimeStep", "step_type reward discount observation extras")
    >>> before = TimeStep(1, 0.0, 1.0, 4.0, {})
    >>> after = TimeStep(2, 0.5, 0.0, 0.0, {"next_obs": 5.0})
    >>> step = from_jumanji(before, 1, after, timed_out=True)
    >>> step.next_obs, bool(step.terminated), bool(step.truncated)
    (5.0, False, True)
    """
    if autoreset and "next_obs" not in (after.extras or {}):
        raise ValueError(
            "after.extras has no 'next_obs', so an episode's final observation may be lost. Use "
            "AutoResetWrapper(env, next_obs_in_extras=True), or pass autoreset=False if you reset "
            "the env yourself."
        )
    next_obs = after.extras["next_obs"] if autoreset else after.observation
    if timed_out is not None:
        # A time-out keeps its discount, as in dm_env, so that the value is bootstrapped.
        ones = jnp.ones_like(after.discount)
        discount = select(jnp.asarray(timed_out, bool), ones, after.discount)
        return _between(before, action, after, next_obs, discount)
    if type(after.observation).__module__.startswith(_JUMANJI_WITH_HIDDEN_TIME):
        raise ValueError(
            "This env reports its time limit as a termination, and its observations do not show "
            "the time. Pass timed_out=env_state.step_count + 1 >= env.time_limit, with the "
            "env_state from before the step."
        )
    return _between(before, action, after, next_obs, after.discount)


def _between(before: Any, action: PyTree, after: Any, next_obs: PyTree, discount: Any) -> Step:
    last, stops = after.step_type == _LAST, discount == 0
    # With a discount for each agent, the episode goes on while one of them does.
    terminated = np.all(stops, axis=tuple(range(np.ndim(last), np.ndim(stops))))
    extras = {"discount": discount}
    return Step(
        before.observation, action, after.reward, next_obs, terminated, last & ~terminated, extras
    )


def add_brax(
    state: State,
    obs: PyTree,
    action: PyTree,
    env_state: Any,
    *,
    episode_length: int | None = None,
    extras: PyTree = None,
    donate: bool = False,
) -> State:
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


def extend_brax(
    state: State,
    obs: PyTree,
    actions: PyTree,
    env_states: Any,
    *,
    episode_length: int | None = None,
    extras: PyTree = None,
    donate: bool = False,
) -> State:
    """Equals one `add_brax` for each entry of a leading time axis.

    Args:
        obs, actions, env_states, extras: As for `add_brax`, with time as their first axis.
        state, episode_length, donate: As for `add_brax`.

    Returns:
        The updated buffer.

    >>> import jaxreplay as jrp
    >>> from types import SimpleNamespace
    >>> state = jrp.init(jrp.Step(0.0, 0, 0.0, 0.0, False, False), capacity=10)
    >>> obs, done = jnp.array([0.0, 1.0, 2.0]), jnp.array([0, 0, 1])
    >>> after = SimpleNamespace(obs=(obs + 1) % 3, reward=obs, done=done, info={"truncation": done})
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

    Wrappers are told by their keys, which unlike values can be checked under `jit`.
    """

    def flag(key: str) -> Array:
        return jnp.asarray(info.get(key, False), bool)

    if "_env_params" in info and "truncated" not in info:
        raise ValueError(
            "Before 1.0, gymnax's brax wrapper does not tell a time-out from a termination: "
            f"{_GYMNAX_REMEDY}"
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
