"""How an env starts its next episode."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv


def autoreset_mode(env: Any) -> AutoresetMode:
    if not isinstance(env, VectorEnv):
        while isinstance(env, gymnasium.Wrapper):
            if isinstance(env, gymnasium.wrappers.Autoreset):
                return AutoresetMode.NEXT_STEP
            env = env.env
        return AutoresetMode.DISABLED
    mode = env.metadata.get("autoreset_mode")
    if env.metadata is env.unwrapped.metadata:
        # ale-py and Gymnasium before 1.4 share one metadata dict among envs of different modes.
        mode = getattr(env.unwrapped, "autoreset_mode", mode)
    if mode is None:
        raise ValueError(
            f"{env} does not say how it resets. Set its metadata['autoreset_mode'] to a "
            "gymnasium.vector.AutoresetMode."
        )
    return AutoresetMode(mode)


def restarted_envs(
    env: Any, reset_mask: np.ndarray, before: list[np.ndarray], after: list[np.ndarray]
) -> np.ndarray:
    """Which envs a partial reset restarted, given the leaves of the observations around it."""
    if isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
        return reset_mask
    # Others may ignore the mask and restart them all, as CartPole's does.
    changed = [
        any(old[i].tobytes() != new[i].tobytes() for old, new in zip(before, after, strict=True))
        for i in range(env.num_envs)
    ]
    return reset_mask | changed


def reset_cancels_filler(env: Any) -> bool:
    """Whether, under next-step reset, a manual reset takes the place of the pending one."""
    base = env.unwrapped
    return not isinstance(base, AsyncVectorEnv) or base.shared_memory
