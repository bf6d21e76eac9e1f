"""Steps from the `TimeStep`s of dm_env and jumanji."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxreplay._src.base.arguments import Numbers
from jaxreplay._src.base.pytrees import PyTree, select
from jaxreplay._src.inputs.step import Step

_FIRST, _LAST = 0, 2


# These terminate at their time limit, although their observations do not show the time.
_JUMANJI_WITH_HIDDEN_TIME = (
    "jumanji.environments.packing.tetris.",
    "jumanji.environments.routing.pac_man.",
)


def from_dm_env(before: Any, action: PyTree, after: Any) -> tuple[Step, Any]:
    """The step between two `TimeStep`s, and the mask to write it with.

    Args:
        before, action: The `TimeStep` that the action was chosen at, and that action.
        after: The `TimeStep` that followed. A discount of zero terminates, and any other last
            step is truncated.

    Returns:
        The step, with the env's discount as `extras["discount"]`, and a mask that is false for
        the call that starts a new episode, which is no transition.

    Examples:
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
    before: Any,
    action: PyTree,
    after: Any,
    *,
    autoreset: bool = True,
    timed_out: Numbers | None = None,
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
        The step, with the env's discount as `extras["discount"]`. Discounts per agent that have
        the reward's shape give a `terminated` flag per agent.

    Examples:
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
    # With a discount per agent, the episode goes on while one of them does.
    terminal = np.all(stops, axis=tuple(range(np.ndim(last), np.ndim(stops))))
    terminated = stops if np.shape(stops) == np.shape(after.reward) else terminal
    extras = {"discount": discount}
    return Step(
        before.observation, action, after.reward, next_obs, terminated, last & ~terminal, extras
    )
