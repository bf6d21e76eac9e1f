"""cpprb and Stable-Baselines3, which run from Python whatever jaxreplay's interface is."""

import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from timing import Contender, from_python, host_steps, some_errors
from workloads import GAMMA, THRESHOLD, Workload

import jaxreplay as jrp


class HostBuffer(NamedTuple):
    add: Callable[[jrp.Step], Any]
    """Adds a step of each env."""
    sample: Callable[[], tuple[Any, Any]]
    """Gives a batch with the fields of a step, and its indices."""
    update: Callable[[Any, Any], Any] | None = None
    """Sets the priorities of indices from errors."""


class Fields(NamedTuple):
    """What a learner takes from a peer."""

    obs: Any
    action: Any
    reward: Any
    next_obs: Any
    terminated: Any
    weight: Any = None


def cpprb_contenders(work: Workload) -> Iterator[tuple[str, Contender]]:
    if _fits(work) and work.view == Workload().view and not work.hindsight:
        yield "cpprb", _contender(work, lambda: cpprb_buffer(work, work.example()))


def baselines_contenders(work: Workload) -> Iterator[tuple[str, Contender]]:
    if _fits(work) and not (work.prioritized or work.view.frame_stack):
        yield "Stable-Baselines3", _contender(work, lambda: baselines_buffer(work, work.example()))


def cpprb_buffer(work: Workload, example: jrp.Step, **options: Any) -> HostBuffer:
    import cpprb

    layout = {
        name: {"shape": leaf.shape or 1, "dtype": leaf.dtype}
        for name, leaf in _by_name(example).items()
        if not ("next_of" in options and name == "next_obs")
    }
    make = cpprb.PrioritizedReplayBuffer if work.prioritized else cpprb.ReplayBuffer
    buffer = make(work.capacity, layout, **options)

    def sample() -> tuple[Any, Any]:
        batch = buffer.sample(work.batch_size)
        return Fields(*map(batch.get, (*Fields._fields[:-1], "weights"))), batch.get("indexes")

    def update(indexes: np.ndarray, errors: Any) -> None:
        buffer.update_priorities(indexes, np.abs(np.asarray(errors)))

    def add(step: jrp.Step) -> None:
        buffer.add(**_by_name(step))

    return HostBuffer(add, sample, update if work.prioritized else None)


def baselines_buffer(work: Workload, example: jrp.Step) -> HostBuffer:
    import gymnasium
    from stable_baselines3 import HerReplayBuffer
    from stable_baselines3.common import buffers, vec_env

    obs, action = jax.tree.map(
        lambda x: gymnasium.spaces.Box(0, 255, x.shape, x.dtype), (example.obs, example.action)
    )
    spaces = gymnasium.spaces.Dict(obs) if isinstance(obs, dict) else obs, action

    class GoalEnv(gymnasium.Env):
        observation_space, action_space = spaces

        def compute_reward(self, achieved: np.ndarray, goal: np.ndarray, _: Any) -> np.ndarray:
            return -(np.linalg.norm(achieved - goal, axis=-1) > THRESHOLD).astype(np.float32)

    make, options = buffers.DictReplayBuffer if isinstance(obs, dict) else buffers.ReplayBuffer, {}
    if work.hindsight:
        make, options = HerReplayBuffer, {"env": vec_env.DummyVecEnv([GoalEnv])}
    elif work.view.n_steps > 1:
        make, options = buffers.NStepReplayBuffer, {"n_steps": work.view.n_steps, "gamma": GAMMA}
    buffer = make(work.capacity, *spaces, device="cpu", n_envs=work.envs, **options)
    infos = [{}] * work.envs

    def add(step: jrp.Step) -> None:
        done = step.terminated | step.truncated
        buffer.add(step.obs, step.next_obs, step.action, step.reward, done, infos)

    def sample() -> tuple[Any, Any]:
        obs, action, next_obs, done, reward, *_ = buffer.sample(work.batch_size)
        return jax.tree.map(lambda x: x.numpy(), Fields(obs, action, reward, next_obs, done)), None

    return HostBuffer(add, sample)


def _fits(work: Workload) -> bool:
    on_one_device = work.interface not in ("vmap", "sharded")
    return on_one_device and isinstance(work.view, jrp.Transitions)


def _by_name(step: jrp.Step) -> dict[str, Any]:
    fields = {name: value for name, value in vars(step).items() if value is not None}
    if isinstance(step.obs, dict):
        fields |= {f"{f}_{k}": v for f in ("obs", "next_obs") for k, v in fields.pop(f).items()}
    return fields


def _contender(work: Workload, build: Callable[[], HostBuffer]) -> Contender:
    tracemalloc.start()
    add, sample, update = build()
    megabytes = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    steps, errors = host_steps(work), some_errors(work)
    for t in range(work.capacity // work.envs + 1):
        add(steps[t % len(steps)])

    def cycle(t: int) -> None:
        for i in range(t * work.time, (t + 1) * work.time):
            add(steps[i % len(steps)])
        _, indices = sample()
        if update:
            update(indices, errors[t % len(errors)])

    return from_python(cycle, megabytes)
