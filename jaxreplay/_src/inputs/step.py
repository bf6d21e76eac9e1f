"""What an environment hands to the buffer."""

import dataclasses
from typing import Any

from jaxreplay._src.base.pytrees import PyTree, Replaceable, record


@record
class Step(Replaceable):
    """One step of an environment, or several with leading axes on every leaf.

    Attributes:
        obs: The observation that the action was taken at; any pytree.
        action: Any pytree.
        reward: A scalar or an array, such as one reward per agent.
        next_obs: The true successor of `obs`, also at an episode's end.
        terminated: Ends the episode and stops bootstrapping. With the shape of `reward`, it is one
            flag per agent, and the episode ends once all are set in one step.
        truncated: Ends the episode only.
        extras: Anything else to keep with the step; any pytree.

    Examples:
        >>> import jaxreplay as jrp
        >>> step = jrp.Step(0.0, 1, reward=1.0, next_obs=0.5, terminated=False, truncated=False)
        >>> step.replace(reward=2.0).reward
        2.0
    """

    obs: PyTree
    action: PyTree
    reward: Any
    next_obs: PyTree
    terminated: Any
    truncated: Any
    extras: PyTree = None


def step_fields(batch: Any) -> Step:
    """The fields that `batch` has in common with a step."""
    return Step(*(getattr(batch, field.name) for field in dataclasses.fields(Step)))


def is_terminal(step: Step) -> Any:
    """Whether `step` terminates its episode, which with a flag per agent takes all of them."""
    agent_axes = tuple(range(step.truncated.ndim, step.terminated.ndim))
    return step.terminated.all(agent_axes) if agent_axes else step.terminated
