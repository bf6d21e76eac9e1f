"""Steps from gymnax."""

from collections.abc import Sequence
from typing import Any

from jaxreplay._src.base.pytrees import PyTree
from jaxreplay._src.inputs.step import Step

GYMNAX_REMEDY = 'install "gymnax>=1", which needs "jax<0.12".'


def from_gymnax(obs: PyTree, action: PyTree, result: Sequence[Any]) -> Step:
    """The step that took `action` at `obs`, from all that gymnax's `env.step` returned.

    Args:
        obs, action: The observation before the step, and the action taken at it.
        result: `(obs, state, reward, terminated, truncated, info)`.

    Returns:
        A step whose `next_obs` is the final observation where the env has reset.

    Examples:
        >>> result = (0.0, None, 1.0, False, True, {"final_observation": 5.0})
        >>> from_gymnax(4.0, 1, result).next_obs
        5.0
    """
    if len(result) != 6:
        raise ValueError(
            "result must be (obs, state, reward, terminated, truncated, info), as env.step returns "
            f"it, got {len(result)} values. gymnax before 1.0 returns five and loses the final "
            f"observation: {GYMNAX_REMEDY}"
        )
    _, _, reward, terminated, truncated, info = result
    return Step(obs, action, reward, info["final_observation"], terminated, truncated)
