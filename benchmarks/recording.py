"""A step through the Gymnasium recorder, from an env that costs next to nothing."""

import itertools
from typing import Any

import gymnasium
import numpy as np
from ours import buffer_for
from timing import Contender, filled, from_python, host_keys, host_steps
from workloads import Workload

import jaxreplay as jrp
from jaxreplay.gymnasium import Recorder


class Replay(gymnasium.vector.VectorEnv):
    def __init__(self, work: Workload) -> None:
        self.metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.NEXT_STEP}
        self.num_envs, self._steps = work.envs, itertools.cycle(host_steps(work))
        self.single_observation_space, self.single_action_space = (
            gymnasium.spaces.Box(0, 255, leaf.shape)
            for leaf in (work.example().obs, work.example().action)
        )

    def reset(self, **_: Any) -> tuple[np.ndarray, dict[str, Any]]:
        return next(self._steps).next_obs, {}

    def step(self, action: np.ndarray) -> tuple[Any, ...]:
        step = next(self._steps)
        return step.next_obs, step.reward, step.terminated, step.truncated, {}


def recorder(work: Workload) -> Contender:
    env, buffer = Recorder(Replay(work), work.envs), buffer_for(work)
    env.state = filled(work, buffer.state, buffer.add)
    action, keys = host_steps(work)[0].action, host_keys()
    env.reset()

    def cycle(t: int) -> None:
        env.step(action)
        jrp.sample(
            env.state, keys[t % len(keys)], work.batch_size, work.view
        ).obs.block_until_ready()

    return from_python(cycle, env.state.nbytes / 1e6)
