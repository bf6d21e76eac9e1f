"""Steps from gymnax, dm_env, jumanji and brax. Each adapter is jittable and imports none of them.

The `from_` functions keep any leading axes, so their steps suit `init`, `add` and `extend` alike.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay.episodes.state import State, check_state
from jaxreplay.episodes.writing import add, end_episode, extend
from jaxreplay.pytrees import PyTree, select
from jaxreplay.step import Step


def from_gymnax(obs: PyTree, action: PyTree, result: Sequence[Any]) -> Step:
    """The step that took `action` at `obs`, from all that gymnax's `env.step` returned."""
    if len(result) != 6:
        raise ValueError(
            "result must be (obs, state, reward, terminated, truncated, info), as env.step returns "
            f"it, got {len(result)} values. gymnax before 1.0 returns five and loses the final "
            'observation: install "gymnax>=1", which needs "jax<0.12".'
        )
    _, _, reward, terminated, truncated, info = result
    return Step(obs, action, reward, info["final_observation"], terminated, truncated)


def from_dm_env(before: Any, action: PyTree, after: Any) -> tuple[Step, Any]:
    """The step between two `TimeStep`s, and the mask to write it with.

    The mask is false for the call that starts a new episode, which is no transition. A discount
    of zero terminates, and the env's discount is kept as `extras["discount"]`.
    """
    if after.reward is None:
        # A first time step has neither value, and the last one has both in the right shapes.
        reward, discount = (0.0, 1.0) if before.reward is None else (before.reward, before.discount)
        after = after._replace(reward=reward, discount=discount)
    return _between(before, action, after, after.observation), after.step_type != _FIRST


def from_jumanji(before: Any, action: PyTree, after: Any, *, autoreset: bool = True) -> Step:
    """The step between two `TimeStep`s, with flags and extras as from `from_dm_env`.

    Args:
        autoreset: Whether the env has one of jumanji's auto-reset wrappers. A `TimeStep` does not
            show that, and they put the reset observation in the final one's place.
    """
    if autoreset and "next_obs" not in (after.extras or {}):
        raise ValueError(
            "after.extras has no 'next_obs', so an episode's final observation may be lost. Use "
            "AutoResetWrapper(env, next_obs_in_extras=True), or pass autoreset=False if you reset "
            "the env yourself."
        )
    next_obs = after.extras["next_obs"] if autoreset else after.observation
    return _between(before, action, after, next_obs)


_FIRST, _LAST = 0, 2


def _between(before: Any, action: PyTree, after: Any, next_obs: PyTree) -> Step:
    last, stops = after.step_type == _LAST, after.discount == 0
    # With a discount for each agent, the episode goes on while one of them does.
    terminated = np.all(stops, axis=tuple(range(np.ndim(last), np.ndim(stops))))
    extras = {"discount": after.discount}
    return Step(
        before.observation, action, after.reward, next_obs, terminated, last & ~terminated, extras
    )


def add_brax(
    state: State,
    obs: PyTree,
    action: PyTree,
    env_state: Any,
    *,
    extras: PyTree = None,
    donate: bool = False,
) -> State:
    """Adds the step that took `action` at `obs` and led to brax's `env_state`.

    brax overwrites an episode's final observation. So a truncated step is left out, and its episode
    ends one step sooner; a terminated step is kept, with its own `obs` as `next_obs`.
    """
    step, lost = _from_brax(obs, action, env_state, extras)
    return end_episode(add(state, step, mask=~lost, donate=donate), lost, donate=donate)


def extend_brax(
    state: State,
    obs: PyTree,
    actions: PyTree,
    env_states: Any,
    *,
    extras: PyTree = None,
    donate: bool = False,
) -> State:
    """Equals one `add_brax` for each entry of a leading time axis."""
    check_state(state)
    steps, lost = _from_brax(obs, actions, env_states, extras)
    # Checked here, as the first of the two writes may donate the state.
    steps, kept = state.schema.conform(steps, ~lost, timed=True)
    precedes_lost = jnp.zeros_like(lost).at[:-1].set(lost[1:])
    steps = dataclasses.replace(steps, truncated=precedes_lost & ~steps.terminated)
    state = end_episode(state, lost[:1].any(0), donate=donate)
    return extend(state, steps, mask=kept, donate=donate)


def _from_brax(obs: PyTree, action: PyTree, env_state: Any, extras: PyTree) -> tuple[Step, Array]:
    """The step, and whether it was truncated."""
    done = jnp.asarray(env_state.done, bool)
    # Only an env with a time limit has this entry.
    lost = done & jnp.asarray(env_state.info.get("truncation", False), bool)
    next_obs = select(done, obs, env_state.obs)
    return Step(obs, action, env_state.reward, next_obs, done & ~lost, lost, extras), lost
