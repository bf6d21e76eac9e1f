"""Times hindsight, n-step returns and frame stacks beside the libraries that offer them."""

import dataclasses
import functools
import itertools
import time
from collections.abc import Callable
from typing import Any

import flashbax
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from cycles import EPISODE_LENGTH, POOL, Workload, ours
from jax import Array
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import NStepReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv
from timing import Buffer, Timer, in_scan, print_table

import jaxreplay as jrp

VECTORS = Workload()
IMAGES = Workload(8, 100_000, (84, 84), "uint8", batch_size=32, cycles=300)
FRAMES = 4
THRESHOLD = 0.05


def box(size: int) -> gymnasium.spaces.Box:
    return gymnasium.spaces.Box(-np.inf, np.inf, (size,), np.float32)


def as_goal_dict(obs: Any) -> dict[str, Any]:
    return {
        "observation": obs[..., :11],
        "achieved_goal": obs[..., 11:14],
        "desired_goal": obs[..., 14:],
    }


class GoalEnv(gymnasium.Env):
    """All that HerReplayBuffer asks of an env."""

    observation_space = gymnasium.spaces.Dict(
        observation=box(11), achieved_goal=box(3), desired_goal=box(3)
    )
    action_space = box(6)

    def compute_reward(self, achieved: np.ndarray, goal: np.ndarray, info: Any) -> np.ndarray:
        return -(np.linalg.norm(achieved - goal, axis=-1) > THRESHOLD).astype(np.float32)


def on_host(cycle: Callable[[], Any], cycles: int = 300) -> Timer:
    def timer() -> float:
        started = time.perf_counter()
        for _ in range(cycles):
            cycle()
        return (time.perf_counter() - started) / cycles * 1e6

    return timer


def fill_baselines(buffer: Any, form: Callable[[Any], Any]) -> Callable[[], None]:
    """Fills a Stable-Baselines3 buffer, and returns a function that adds one more step."""
    step_at, infos = jax.jit(VECTORS.steps()), [{}] * VECTORS.envs
    steps = [jax.device_get(step_at(t)) for t in range(POOL * EPISODE_LENGTH // 4)]
    arguments = itertools.cycle(
        (form(s.obs), form(s.next_obs), s.action, s.reward, s.terminated | s.truncated, infos)
        for s in steps
    )

    def add() -> None:
        buffer.add(*next(arguments))

    for _ in range(VECTORS.capacity // VECTORS.envs + 1):
        add()
    return add


def baselines_hindsight() -> Timer:
    spaces, env = (GoalEnv.observation_space, GoalEnv.action_space), DummyVecEnv([GoalEnv])
    buffer = HerReplayBuffer(VECTORS.capacity, *spaces, env, device="cpu", n_envs=VECTORS.envs)
    fill_baselines(buffer, as_goal_dict)
    return on_host(lambda: buffer.sample(VECTORS.batch_size), cycles=50)


def baselines_three_steps() -> Timer:
    buffer = NStepReplayBuffer(
        VECTORS.capacity, box(17), box(6), device="cpu", n_envs=VECTORS.envs, n_steps=3, gamma=0.99
    )
    add = fill_baselines(buffer, lambda obs: obs)
    return on_host(lambda: (add(), buffer.sample(VECTORS.batch_size)))


def our_draws(hindsight: jrp.Hindsight | None = None, **options: Any) -> Timer:
    """Draws alone, from the same dict observations as `baselines_hindsight`."""

    def with_goals(step: jrp.Step) -> jrp.Step:
        obs, next_obs = as_goal_dict(step.obs), as_goal_dict(step.next_obs)
        return dataclasses.replace(step, obs=obs, next_obs=next_obs)

    def sample(state: jrp.State, key: Array) -> jrp.TransitionBatch:
        batch = jrp.sample(state, key, VECTORS.batch_size, jrp.Transitions(gamma=0.99), **options)
        return jrp.relabel(state, key, batch, hindsight) if hindsight else batch

    state = jrp.init(with_goals(VECTORS.example()), VECTORS.capacity, num_envs=VECTORS.envs)
    step_at = VECTORS.steps()
    full = VECTORS.filled(Buffer(state, jrp.add, sample, lambda t: with_goals(step_at(t))))
    return in_scan(full._replace(add=lambda state, _: state), VECTORS.cycles)


def our_stacks() -> Timer:
    view = jrp.Transitions(gamma=0.99, frame_stack=FRAMES)
    state = jrp.init(
        IMAGES.example(), IMAGES.capacity, num_envs=IMAGES.envs, mean_episode_length=EPISODE_LENGTH
    )
    sample = functools.partial(jrp.sample, batch_size=IMAGES.batch_size, view=view)
    return IMAGES.timer(Buffer(state, jrp.add, sample, IMAGES.steps()))


def flashbax_stacks() -> Timer:
    """Each frame is stored once, so a truncated step's final observation is lost."""
    trajectories = flashbax.make_trajectory_buffer(
        add_batch_size=IMAGES.envs,
        sample_batch_size=IMAGES.batch_size,
        sample_sequence_length=FRAMES + 1,
        period=1,
        min_length_time_axis=FRAMES + 1,
        max_length_time_axis=IMAGES.capacity // IMAGES.envs,
    )

    def without_successor(step: jrp.Step) -> jrp.Step:
        return dataclasses.replace(step, next_obs=None)

    def add(state: Any, step: jrp.Step) -> Any:
        return trajectories.add(state, jax.tree.map(lambda x: x[:, None], without_successor(step)))

    def sample(state: Any, key: Array) -> jrp.Step:
        window = trajectories.sample(state, key).experience
        ended = (window.terminated | window.truncated).at[:, FRAMES - 1 :].set(False)
        earlier_episode = jnp.cumsum(ended[:, ::-1], axis=1)[:, ::-1] > 0
        frames = jnp.where(earlier_episode[..., None, None], 0, window.obs)
        step = jax.tree.map(lambda leaf: leaf[:, FRAMES - 1], window)
        return dataclasses.replace(step, obs=frames[:, :-1], next_obs=frames[:, 1:])

    state = jax.jit(trajectories.init)(without_successor(IMAGES.example()))
    return IMAGES.timer(Buffer(state, add, sample, IMAGES.steps()))


def main() -> None:
    hindsight = jrp.Hindsight(jrp.goals.DistanceReward(THRESHOLD))
    three_steps = dataclasses.replace(VECTORS, n_steps=3)
    print_table(
        ["Work and peer", "Peer", "jaxreplay", "Speed-up"],
        {
            "sample + relabel, `HerReplayBuffer`": (baselines_hindsight(), our_draws(hindsight)),
            "add + 3 steps, `NStepReplayBuffer`": (baselines_three_steps(), ours(three_steps)),
            "add + frame stacks, flashbax": (flashbax_stacks(), our_stacks()),
        },
    )
    print_table(
        ["Added to a plain sample", "With", "Without", "Time ratio"],
        {
            "relabel": (our_draws(hindsight), our_draws()),
            "`replace=False`": (our_draws(replace=False), our_draws()),
        },
    )


if __name__ == "__main__":
    main()
