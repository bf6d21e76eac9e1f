"""Finds a wrapper that changes the observations of a vector env, but not its final ones."""

import copy
from typing import Any
from unittest import mock

import jax
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv


class WrapperWatch:
    """Steps an env. Until an episode has ended, it compares the result with the unwrapped env's.

    Under same-step reset, an episode's last observation travels in `info`, where a wrapper is apt
    to overlook it. Nothing in the wrapper's own result would show that.
    """

    def __init__(self, env: Any, mode: AutoresetMode) -> None:
        is_wrapped = isinstance(env, VectorEnv) and env is not env.unwrapped
        self._env, self._is_watching = env, is_wrapped and mode is AutoresetMode.SAME_STEP
        self._changes_obs = False

    def step(self, action: Any) -> Any:
        if not self._is_watching:
            return self._env.step(action)
        result, (raw_obs, *_, raw_info) = self._step_and_copy(action)
        obs, _, terminated, truncated, info = result
        self._changes_obs |= _differ(obs, raw_obs)
        if np.any(terminated | truncated) and "final_obs" in raw_info and "final_obs" in info:
            finals = [list(each["final_obs"]) for each in (info, raw_info)]
            if self._changes_obs and not _differ(*finals):
                raise ValueError(
                    "A wrapper changes the observations but not info['final_obs'], from which each "
                    "episode's last one is taken. Change both, or wrap each env within the vector."
                )
            self._is_watching = False
        return result

    def _step_and_copy(self, action: Any) -> tuple[Any, Any]:
        base, copies = self._env.unwrapped, []
        step = base.step

        def copying_step(action: Any) -> Any:
            result = step(action)
            copies.append(copy.deepcopy(result))
            return result

        with mock.patch.object(base, "step", copying_step):
            return self._env.step(action), copies[-1]


def _differ(a: Any, b: Any) -> bool:
    contents = ([np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree)] for tree in (a, b))
    return next(contents) != next(contents)
