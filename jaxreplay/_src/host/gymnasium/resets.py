"""How an env starts its next episode."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv


def autoreset_mode(env: Any) -> AutoresetMode:
    if _comes_from(env, "gymnax"):
        return AutoresetMode.SAME_STEP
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
    # Other vector envs may ignore the mask, as CartPole's does, so see which observations changed.
    changed = [
        any(old[i].tobytes() != new[i].tobytes() for old, new in zip(before, after, strict=True))
        for i in range(env.num_envs)
    ]
    return reset_mask | changed


def reset_cancels_filler(env: Any) -> bool:
    """Whether, under next-step reset, a manual reset takes the place of the pending one."""
    base = env.unwrapped
    if hasattr(base, "prev_done"):
        # Gymnasium's natively vectorized envs keep pending resets in `prev_done`. Those in JAX do
        # not clear it on a manual reset, so their filler step still comes.
        return not np.any(base.prev_done)
    return not isinstance(base, AsyncVectorEnv) or base.shared_memory


def final_observations(info: Any, mode: AutoresetMode) -> Any:
    """Where an episode has ended, its last observation; None if that is the one `step` returned."""
    # gymnax's envs reset themselves in the same step, whatever is wrapped around them.
    for place in (info.get("final_info"), info) if isinstance(info, Mapping) else ():
        if isinstance(place, Mapping) and "final_observation" in place:
            return place["final_observation"]
    if mode is not AutoresetMode.SAME_STEP:
        return None
    if "final_obs" not in info:
        raise ValueError(
            "An episode ended under same-step autoreset, but info has no 'final_obs'. Put "
            "Recorder inside the wrappers that change info."
        )
    return info["final_obs"]


def entry(observations: Any, env: list[int]) -> Any:
    """One env's, from an array of observations or a tree of arrays. A single env is `[]`."""
    if not env:
        return observations
    if isinstance(observations, Mapping | tuple):
        return jax.tree.map(lambda leaf: leaf[env[0]], observations)
    return observations[env[0]]


class AtariGames:
    """Finds out if ale-py's vector env flags a lost life as an end, and then plays on.

    The step after it is then no filler, and `info["final_obs"]` holds no observation.
    """

    def __init__(self) -> None:
        self._first_frames: Any = None

    @classmethod
    def of(cls, env: Any) -> AtariGames | None:
        return cls() if isinstance(env, VectorEnv) and _comes_from(env, "ale_py") else None

    def note(self, info: Any) -> None:
        if "frame_number" in info:
            self._first_frames = info["frame_number"] - info["episode_frame_number"]

    def check(self, info: Any, restarted: np.ndarray) -> None:
        before = self._first_frames
        self.note(info)
        if before is not None and np.any(restarted & (before == self._first_frames)):
            raise ValueError(
                "The env flagged an episode's end and went on with the same game, as ale-py does "
                "with life_loss_info=True. Leave that out. To end episodes at a lost life, pass "
                "episodic_life=True."
            )


def _comes_from(env: Any, package: str) -> bool:
    return any(cls.__module__.startswith(f"{package}.") for cls in type(env.unwrapped).__mro__)
