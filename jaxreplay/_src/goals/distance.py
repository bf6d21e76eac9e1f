"""For `Hindsight`: a goal is reached within a distance of it. Equal settings compare equal."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._src.base.arguments import scalar
from jaxreplay._src.base.pytrees import PyTree, is_concrete, store
from jaxreplay._src.inputs.step import Step


@dataclasses.dataclass(frozen=True)
class WithinDistance:
    """A `terminated_fn`: whether `norm(achieved_goal - goal, order) <= threshold`.

    Attributes:
        threshold: The greatest distance at which a goal counts as reached. It cannot be traced.
        order: Of the norm, over all leaves of the goal: 2 is Euclidean.

    Examples:
        >>> import jaxreplay as jrp
        >>> bool(jrp.goals.WithinDistance(0.1)(0.5, 0.55))
        True
    """

    threshold: float
    order: float = 2

    def __post_init__(self) -> None:
        store(self, threshold=_threshold(self.threshold))

    def __call__(self, achieved_goal: PyTree, goal: PyTree, step: Step | None = None) -> Array:
        difference = _as_vector(achieved_goal) - _as_vector(goal)
        reached = jnp.linalg.norm(difference, self.order) <= self.threshold
        return reached if step is None else jnp.broadcast_to(reached, jnp.shape(step.terminated))


@dataclasses.dataclass(frozen=True)
class DistanceReward:
    """A `reward_fn`: `success` where `WithinDistance(threshold, order)`, or else `failure`.

    Attributes:
        threshold: The greatest distance at which a goal counts as reached. It cannot be traced.
        order: Of the norm, over all leaves of the goal: 2 is Euclidean.
        success: The reward for a step that reaches the goal.
        failure: The reward for any other.

    Examples:
        >>> import jaxreplay as jrp
        >>> reward_fn = jrp.goals.DistanceReward(0.1)
        >>> float(reward_fn(0.5, 0.55)), float(reward_fn(0.5, 9.0))
        (0.0, -1.0)
    """

    threshold: float
    order: float = 2
    success: float = 0.0
    failure: float = -1.0

    def __post_init__(self) -> None:
        store(self, threshold=_threshold(self.threshold))

    def __call__(self, achieved_goal: PyTree, goal: PyTree, step: Step | None = None) -> Array:
        reached = WithinDistance(self.threshold, self.order)(achieved_goal, goal)
        reward = jnp.where(reached, self.success, self.failure)
        return reward if step is None else jnp.broadcast_to(reward, jnp.shape(step.reward))


def _threshold(value: float) -> float:
    threshold = scalar("threshold", value)
    if not is_concrete(threshold) or not threshold >= 0:
        raise ValueError(f"threshold must be at least 0, and cannot be traced, got {value}.")
    return threshold


def _as_vector(goal: PyTree) -> Array:
    # As floats, since a difference of unsigned integers wraps.
    return jnp.concatenate([jnp.ravel(leaf).astype(float) for leaf in jax.tree.leaves(goal)])
