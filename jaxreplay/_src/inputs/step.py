"""What an environment hands to the buffer."""

import dataclasses
from typing import Any

from jaxreplay._src.base.pytrees import PyTree, record


@record
class Step:
    """One step of an environment, or several with leading axes on every leaf.

    Attributes:
        obs: The observation that the action was taken at; any pytree.
        action: Any pytree.
        reward: A scalar or an array.
        next_obs: The true successor of `obs`, also at an episode's end.
        terminated: Ends the episode and stops bootstrapping.
        truncated: Ends the episode only.
        extras: Anything else to keep with the step; any pytree.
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
