"""cpprb and Stable-Baselines3, which run from Python whatever jaxreplay's interface is."""

import functools
import itertools
import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from timing import Contender, as_block, from_python, host_steps, in_stacks, some_errors
from workloads import THRESHOLD, Fields, Workload

import jaxreplay as jrp

_CPPRB_NAMES = {"terminated": "done", "discount": "discounts", "weight": "weights"}


class HostBuffer(NamedTuple):
    add: Callable[[jrp.Step], Any]
    """Adds a step of each env."""
    sample: Callable[[], tuple[Any, Any]] | None = None
    """Gives a batch with the fields of a step, and its indices."""
    update: Callable[[Any, Any], Any] | None = None
    """Sets the priorities of indices from errors."""
    extend: Callable[[jrp.Step], Any] | None = None
    """Adds `[time, envs]` steps in one call."""


def env_steps(work: Workload) -> list[jrp.Step]:
    """These peers cannot stack frames, so they store the stacks that an env gives."""
    steps = host_steps(work)
    return in_stacks(steps, work.frame_stack) if work.frame_stack else steps


def first_env(step: jrp.Step) -> jrp.Step:
    """The example of what a peer stores, which is float32 as in jaxreplay."""
    return jax.tree.map(lambda x: x[0].astype(jax.dtypes.canonicalize_dtype(x.dtype)), step)


def fill(work: Workload, buffer: HostBuffer, steps: list[jrp.Step]) -> Iterator[jrp.Step]:
    """Adds more than the capacity, and gives the steps that follow."""
    stream, slots = itertools.cycle(steps), work.capacity // work.envs + 1
    if buffer.extend and slots > len(steps):
        block = as_block(steps)
        for _ in range(slots // len(steps)):
            buffer.extend(block)
        slots %= len(steps)
    for step in itertools.islice(stream, slots):
        buffer.add(step)
    return stream


def adding(work: Workload, buffer: HostBuffer, stream: Iterator[jrp.Step]) -> Callable[[], None]:
    """Adds a cycle's steps: singly from a Python env, as one rollout from a compiled one."""
    if work.interface != "python" and work.time > 1 and buffer.extend:
        rollouts = itertools.cycle(
            [as_block(itertools.islice(stream, work.time)) for _ in range(16)]
        )
        return lambda: buffer.extend(next(rollouts))

    def add() -> None:
        for _ in range(work.time):
            buffer.add(next(stream))

    return add


def cpprb_can_do(work: Workload) -> bool:
    # Its n-step returns take all the steps of one call for those of one env.
    return _fits(work) and not work.hindsight and (work.n_steps == 1 or work.envs == 1)


def baselines_can_do(work: Workload) -> bool:
    return _fits(work) and not work.prioritized


def cpprb_contenders(work: Workload) -> Iterator[tuple[str, Contender]]:
    if cpprb_can_do(work):
        yield "cpprb", _contender(work, cpprb_buffer)


def baselines_contenders(work: Workload) -> Iterator[tuple[str, Contender]]:
    if baselines_can_do(work):
        yield "Stable-Baselines3", _contender(work, baselines_buffer)


def cpprb_buffer(work: Workload, example: jrp.Step, **options: Any) -> HostBuffer:
    import cpprb

    def by_name(step: jrp.Step) -> dict[str, Any]:
        return {_CPPRB_NAMES.get(name, name): getattr(step, name) for name in work.fields}

    def flat(step: jrp.Step) -> dict[str, Any]:
        fields = by_name(step)
        if isinstance(step.obs, dict):
            fields |= {f"{f}_{k}": v for f in ("obs", "next_obs") for k, v in fields.pop(f).items()}
        return fields

    layout = {
        name: {"shape": leaf.shape or 1, "dtype": leaf.dtype}
        for name, leaf in flat(example).items()
        if not ("next_of" in options and name == "next_obs")
    }
    if work.n_steps > 1:
        window = {"size": work.n_steps, "gamma": work.view.gamma}
        options["Nstep"] = window | {"rew": "reward", "next": "next_obs"}
        layout["done"]["dtype"] = np.float32  # it does arithmetic on them
    make = cpprb.ReplayBuffer
    if work.prioritized:
        make = functools.partial(cpprb.PrioritizedReplayBuffer, alpha=work.alpha)
    buffer = make(work.capacity, layout, **options)
    names = [_CPPRB_NAMES.get(name, name) for name in Fields._fields]

    def sample() -> tuple[Any, Any]:
        batch = buffer.sample(work.batch_size)
        return Fields(*map(batch.get, names)), batch.get("indexes")

    def update(indexes: np.ndarray, errors: Any) -> None:
        buffer.update_priorities(indexes, np.abs(np.asarray(errors)))

    def add(step: jrp.Step) -> None:
        buffer.add(**flat(step))
        if work.n_steps > 1 and (step.terminated[0] or step.truncated[0]):
            buffer.on_episode_end()

    def extend(steps: jrp.Step) -> None:
        buffer.add(**flat(steps))

    return HostBuffer(
        add, sample, update if work.prioritized else None, None if options else extend
    )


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
        make, options = (
            buffers.NStepReplayBuffer,
            {"n_steps": work.view.n_steps, "gamma": work.view.gamma},
        )
    else:
        options = {"handle_timeout_termination": False}
    buffer = make(work.capacity, *spaces, device="cpu", n_envs=work.envs, **options)
    infos = [{}] * work.envs

    def add(step: jrp.Step) -> None:
        done = step.terminated | step.truncated
        buffer.add(step.obs, step.next_obs, step.action, step.reward, done, infos)

    def sample() -> tuple[Any, Any]:
        obs, action, next_obs, done, reward, discount = buffer.sample(work.batch_size)
        batch = Fields(obs, action, reward, next_obs, done, discount=discount)
        return jax.tree.map(lambda x: x.numpy(), batch), None

    return HostBuffer(add, sample)


def _fits(work: Workload) -> bool:
    on_one_device = work.interface not in ("vmap", "sharded")
    return on_one_device and isinstance(work.view, jrp.Transitions) and not work.goals


def _contender(work: Workload, build: Callable[[Workload, jrp.Step], HostBuffer]) -> Contender:
    steps, errors = env_steps(work), some_errors(work)
    tracemalloc.start()
    buffer = build(work, first_env(steps[0]))
    megabytes = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    add = adding(work, buffer, fill(work, buffer, steps))

    def cycle(t: int) -> None:
        add()
        _, indices = buffer.sample()
        if buffer.update:
            buffer.update(indices, errors[t % len(errors)])

    return from_python(cycle, megabytes)
