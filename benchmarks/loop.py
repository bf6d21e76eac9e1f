"""Times a `Buffer` and a `Recorder` in a Python loop, beside cpprb and Stable-Baselines3."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import command
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import report
from host_peers import HostBuffer, baselines_buffer, cpprb_buffer, fill, first_env
from jax import Array
from ours import draw_options
from python_loops import cycles_of, timed, training
from timing import Contender, figures, host_steps, in_stacks, machine
from workloads import GAMMA, STEP_FIELDS, Workload

import jaxreplay as jrp
from jaxreplay.gymnasium import Recorder

FRAMES, FEATURES = 4, 17
VECTORS = Workload("python", capacity=2**18, fields=STEP_FIELDS[:5])
ATARI = dataclasses.replace(VECTORS, capacity=2**15, batch_size=32, obs="84x84")
TINY = (
    "`batches`, vectors, 1 env",
    "prioritized in `apply`, vectors, 64 envs",
    "prioritized, Atari, 1 env",
    "`Recorder.step` alone, Atari, 64 envs",
    "3 steps, vectors, 1 env",
)


@jax.jit
def learn(params: Array, batch: Any) -> tuple[Array, Array]:
    """One step of linear Q-learning on a few entries of each observation."""

    def values(params: Array, obs: Any) -> Array:
        flat = jnp.hstack([leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(obs)])
        return flat[:, :: flat.shape[1] // FEATURES][:, :FEATURES] / 255 @ params

    def loss(params: Array) -> tuple[Array, Array]:
        errors = (values(params, batch.obs) * batch.action / 255).sum(-1) - target
        return jnp.mean((1 if batch.weight is None else batch.weight) * errors**2), errors

    future = GAMMA * (1.0 - batch.terminated.ravel()) * values(params, batch.next_obs).max(-1)
    target = batch.reward.ravel() + future
    gradient, errors = jax.grad(loss, has_aux=True)(params)
    return params - 1e-6 * gradient, errors


def env_steps(work: Workload) -> list[jrp.Step]:
    """Steps that repeat without a seam, with pixels in stacks as an Atari env gives them."""
    steps = host_steps(work)
    return in_stacks(steps, FRAMES) if work.obs == ATARI.obs else steps


def first_params() -> Array:
    return jnp.zeros((FEATURES, 6))


def ours(work: Workload, device: Any, method: str, steps: list[jrp.Step]) -> Contender:
    """A cycle that draws with `method`: "sample", "batches" or "apply"."""
    options: dict[str, Any] = {"priority": jrp.Priority() if work.prioritized else None}
    if device is not None:
        options |= {"device": device, "batch_sharding": jax.devices()[0]}
    view, has_frames = work.view, work.obs == ATARI.obs
    if has_frames:
        view = dataclasses.replace(view, frame_stack=FRAMES)
        options["mean_episode_length"] = work.episode_length
    buffer = jrp.Buffer(work.example(), work.capacity, num_envs=work.envs, **options)
    settings = draw_options(work)
    draw = functools.partial(buffer.sample, work.batch_size, view, **settings)
    if method == "batches":
        draw = buffer.batches(work.batch_size, view, **settings).__next__

    def add_newest_frames(step: jrp.Step) -> None:
        buffer.add(dataclasses.replace(step, obs=step.obs[:, -1], next_obs=step.next_obs[:, -1]))

    def sample() -> tuple[Any, Any]:
        batch = draw()
        return batch, batch.index

    def train(state: jrp.State, key: Array, params: Array) -> tuple[jrp.State, Array]:
        batch = jrp.sample(state, key, work.batch_size, view, **settings)
        params, errors = learn(params, batch)
        return jrp.update_priorities(state, batch.index, errors), params

    add = add_newest_frames if has_frames else buffer.add
    host = HostBuffer(add, sample, buffer.update_priorities if work.prioritized else None)
    stream = fill(work, host, steps)
    if method == "apply":
        return cycles_of(work, host, stream, functools.partial(buffer.apply, train), first_params())
    return training(work, host, stream, learn, first_params())


def peers(
    work: Workload, steps: list[jrp.Step], names: list[str]
) -> Iterator[tuple[str, HostBuffer, list[Any]]]:
    needs_baselines = work.hindsight or work.view.n_steps > 1
    if "stable_baselines3" in names and needs_baselines:
        yield "Stable-Baselines3", baselines_buffer(work, first_env(steps[0])), steps
    if "cpprb" not in names or needs_baselines:
        return
    yield "cpprb", cpprb_buffer(work, first_env(steps[0])), steps
    if work.obs == ATARI.obs and work.envs == 1:
        # For one env it can store each frame once, if frames are the last axis.
        last = functools.partial(
            jax.tree.map, lambda x: np.moveaxis(x, 1, -1) if x.ndim == 4 else x
        )
        steps = [jax.tree.map(np.ascontiguousarray, last(step)) for step in steps]
        buffer = cpprb_buffer(work, first_env(steps[0]), next_of="obs", stack_compress="obs")
        yield "cpprb, compressed", buffer, steps


def learning_cell(
    work: Workload, device: Any, names: list[str], method: str = "sample"
) -> dict[str, Contender]:
    steps = env_steps(work)
    contenders = {"jaxreplay": ours(work, device, method, steps)}
    for name, buffer, their_steps in peers(work, steps, names):
        stream = fill(work, buffer, their_steps)
        contenders[name] = training(work, buffer, stream, learn, first_params())
    return contenders


class Replay(gymnasium.vector.VectorEnv):
    """An env that costs next to nothing. Its episodes never end."""

    def __init__(self, work: Workload) -> None:
        self.metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.NEXT_STEP}
        steps, self.num_envs, no = env_steps(work)[:8], work.envs, np.zeros(work.envs, bool)
        results = [(step.next_obs, step.reward, no, no, {}) for step in steps]
        self._first = np.zeros_like(steps[0].obs)
        start = []
        if work.obs == ATARI.obs:
            # The first stacks begin with padding.
            for t, (obs, *others) in enumerate(results):
                is_frame = np.arange(FRAMES) >= FRAMES - 1 - t
                start.append((obs * is_frame[:, None, None], *others))
        self._results = itertools.chain(start, itertools.cycle(results))
        self.single_observation_space, self.single_action_space = (
            gymnasium.spaces.Box(0, 255, leaf.shape[1:], leaf.dtype)
            for leaf in (steps[0].obs, steps[0].action)
        )

    def reset(self, **_: Any) -> tuple[np.ndarray, dict[str, Any]]:
        return self._first, {}

    def step(self, action: np.ndarray) -> tuple[Any, ...]:
        return next(self._results)


def recording_cell(work: Workload, device: Any, names: list[str]) -> dict[str, Contender]:
    steps, options = env_steps(work), {}
    if work.obs == ATARI.obs:
        options = {"frame_axis": 0, "mean_episode_length": work.episode_length}
    env = Recorder(Replay(work), work.capacity, device=device, **options)
    env.reset()
    step = functools.partial(env.step, steps[0].action)
    for _ in range(work.capacity // work.envs + 1):
        step()
    contenders = {"jaxreplay": timed(step, lambda: jax.block_until_ready(env.state))}
    for name, buffer, their_steps in peers(work, steps, names):
        stream = fill(work, buffer, their_steps)
        contenders[name] = timed(lambda b=buffer, s=stream: b.add(next(s)), lambda: None)
    return contenders


def cells(
    device: Any, names: list[str], tiny: bool
) -> Iterator[tuple[str, Callable[[], dict[str, Contender]]]]:
    for (data, sizes), envs in itertools.product([("vectors", VECTORS), ("Atari", ATARI)], (1, 64)):
        work = functools.partial(dataclasses.replace, sizes, envs=envs)
        cycles = {
            "`sample`": (learning_cell, work()),
            "`batches`": (learning_cell, work(), "batches"),
            "prioritized": (learning_cell, work(prioritized=True)),
            "3 steps": (learning_cell, work(view=jrp.Transitions(3, GAMMA))),
            "`Recorder.step` alone": (recording_cell, work()),
        }
        if sizes is VECTORS:
            # With pixels, XLA would leave out all those that the learner skips.
            cycles["prioritized in `apply`"] = learning_cell, work(prioritized=True), "apply"
            cycles["hindsight"] = learning_cell, work(obs="goals", hindsight=True)
        for cycle, (cell, workload, *method) in cycles.items():
            name = f"{cycle}, {data}, {envs} env{'s' * (envs > 1)}"
            if not tiny or name in TINY:
                workload = workload.tiny() if tiny else workload
                yield name, functools.partial(cell, workload, device, names, *method)


def main() -> None:
    parser = command.parser(__doc__, rounds=21, peers=["cpprb", "stable_baselines3"])
    parser.add_argument("only", nargs="*", default=[""], help="parts of the names of cells to run")
    parser.add_argument(
        "--host-memory", action="store_true", help="beside an accelerator, keep the buffer off it"
    )
    args = command.parse(parser)
    print(machine(), report.header("Cycle", "µs", "Fastest peer", "µs", "Speed-up"), sep="\n\n")
    device = jax.devices("cpu")[0] if args.host_memory else None
    for name, contenders in cells(device, args.peers, args.tiny):
        if any(part in name for part in args.only):
            cell = figures(contenders(), args.rounds)
            print(report.line(name, *report.comparison(cell)), flush=True)


if __name__ == "__main__":
    main()
