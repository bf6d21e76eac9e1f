"""cpprb and Stable-Baselines3, which run from Python whatever jaxreplay's interface is."""

import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from timing import Contender, from_python, host_steps, some_errors
from workloads import GAMMA, OBSERVATIONS, THRESHOLD, Workload

import jaxreplay as jrp

Functions = tuple[Callable[[jrp.Step], Any], Callable[[int], Any]]
"""One that adds a step of each env, and one that draws a batch in a numbered cycle."""


def cpprb_contenders(work: Workload) -> Iterator[tuple[str, Contender]]:
    import cpprb

    def build() -> Functions:
        layout = {
            name: {"shape": leaf.shape or 1, "dtype": leaf.dtype}
            for name, leaf in _by_name(work.example()).items()
        }
        make = cpprb.PrioritizedReplayBuffer if work.prioritized else cpprb.ReplayBuffer
        buffer, errors = make(work.capacity, layout), some_errors(work)

        def sample(t: int) -> None:
            batch = buffer.sample(work.batch_size)
            if work.prioritized:
                buffer.update_priorities(batch["indexes"], errors[t % len(errors)])

        return lambda step: buffer.add(**_by_name(step)), sample

    if _fits(work) and work.view == Workload().view and not work.hindsight:
        yield "cpprb", _contender(work, build)


def baselines_contenders(work: Workload) -> Iterator[tuple[str, Contender]]:
    import gymnasium
    from stable_baselines3 import HerReplayBuffer
    from stable_baselines3.common import buffers, vec_env

    def box(leaf: Any) -> Any:
        return gymnasium.spaces.Box(0, 255, leaf.shape, leaf.dtype)

    obs = jax.tree.map(box, OBSERVATIONS[work.obs])
    spaces = (
        gymnasium.spaces.Dict(obs) if isinstance(obs, dict) else obs,
        box(work.example().action),
    )

    class GoalEnv(gymnasium.Env):
        observation_space, action_space = spaces

        def compute_reward(self, achieved: np.ndarray, goal: np.ndarray, _: Any) -> np.ndarray:
            return -(np.linalg.norm(achieved - goal, axis=-1) > THRESHOLD).astype(np.float32)

    def build() -> Functions:
        make, options = (
            buffers.DictReplayBuffer if isinstance(obs, dict) else buffers.ReplayBuffer,
            {},
        )
        if work.hindsight:
            make, options = HerReplayBuffer, {"env": vec_env.DummyVecEnv([GoalEnv])}
        elif work.view.n_steps > 1:
            make, options = (
                buffers.NStepReplayBuffer,
                {"n_steps": work.view.n_steps, "gamma": GAMMA},
            )
        buffer = make(work.capacity, *spaces, device="cpu", n_envs=work.envs, **options)
        infos = [{}] * work.envs

        def add(step: jrp.Step) -> None:
            done = step.terminated | step.truncated
            buffer.add(step.obs, step.next_obs, step.action, step.reward, done, infos)

        return add, lambda _: buffer.sample(work.batch_size)

    if _fits(work) and not (work.prioritized or work.view.frame_stack):
        yield "Stable-Baselines3", _contender(work, build)


def _fits(work: Workload) -> bool:
    on_one_device = work.interface not in ("vmap", "sharded")
    return on_one_device and isinstance(work.view, jrp.Transitions)


def _by_name(step: jrp.Step) -> dict[str, Any]:
    fields = {name: value for name, value in vars(step).items() if value is not None}
    if isinstance(step.obs, dict):
        fields |= {f"{f}_{k}": v for f in ("obs", "next_obs") for k, v in fields.pop(f).items()}
    return fields


def _contender(work: Workload, build: Callable[[], Functions]) -> Contender:
    tracemalloc.start()
    add, sample = build()
    megabytes = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    steps = host_steps(work)
    for t in range(work.capacity // work.envs + 1):
        add(steps[t % len(steps)])

    def cycle(t: int) -> None:
        for i in range(t * work.time, (t + 1) * work.time):
            add(steps[i % len(steps)])
        sample(t)

    return from_python(cycle, megabytes)
