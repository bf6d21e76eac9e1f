"""Runs a cycle the way users do, with every output kept alive."""

import dataclasses
import itertools
import math
import os
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from workloads import COPIES, POOL, Workload

import jaxreplay as jrp

_MAX_CYCLES = 4096
_SECONDS_A_TURN = 0.025
_FILL_BYTES = 2**24


class Buffer(NamedTuple):
    """An empty buffer and its functions. `add` takes `[time, envs]` steps."""

    state: Any
    add: Callable[[Any, jrp.Step], Any]
    sample: Callable[[Any, Array], Any]
    update: Callable[[Any, Any, Array], Any] | None = None
    """Sets the priorities of a batch from errors."""
    used: Callable[[Any], Any] = lambda batch: batch
    """The part of a batch that a learner takes."""


class Contender(NamedTuple):
    run: Callable[[int], float]
    """Runs so many cycles, and gives the seconds that they took."""
    megabytes: float
    compile_seconds: float | None = None
    at_a_time: int = 1
    """The cycles asked for must be a multiple of this."""


def over_all_devices() -> NamedSharding:
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Auto,))
    return NamedSharding(mesh, PartitionSpec("data"))


def filled(work: Workload, state: Any, add: Callable[[Any, jrp.Step], Any]) -> Any:
    """Adds more than the capacity, in large blocks."""
    slots, step_bytes = work.capacity // work.envs, size_of(work.example())
    block = dataclasses.replace(
        work, time=min(slots, 1 + _FILL_BYTES // step_bytes // work.envs) // 2 + 1
    )
    step_at = block.steps()

    def fill(state: Any) -> Any:
        return lax.fori_loop(0, slots // block.time + 2, lambda t, s: add(s, step_at(t)), state)

    return jax.jit(fill, donate_argnums=0)(state)


def size_of(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def at_a_time() -> int:
    """A GPU waits for the host in each round of a loop, unless the length is fixed as in `scan`."""
    return 1 if jax.default_backend() == "cpu" else 256


def repeat(cycle: Callable[[Array, Any], Any], cycles: Array, carry: Any) -> Any:
    """Runs `cycle(i, carry)` for each `i` below `cycles`, in scans of a fixed length."""
    length = at_a_time()
    if length == 1:
        return lax.fori_loop(0, cycles, cycle, carry)

    def scan(i: Array, carry: Any) -> Any:
        return lax.fori_loop(0, length, lambda j, carry: cycle(i * length + j, carry), carry)

    return lax.fori_loop(0, cycles // length, scan, carry)


def cycle_of(work: Workload, buffer: Buffer) -> Callable[[Any, Array], Any]:
    """A cycle on a state, an accumulator and a count, which adds its batch into the second."""
    step_at, errors = work.steps(), jnp.asarray(some_errors(work))

    def cycle(carry: Any, key: Array) -> Any:
        state, total, t = carry
        if work.time:
            state = buffer.add(state, step_at(t))
        batch = buffer.sample(state, key)
        if buffer.update:
            state = buffer.update(state, batch, errors[t % len(errors)])
        return state, jax.tree.map(jnp.add, total, buffer.used(batch)), t + 1

    return cycle


def loop_of(work: Workload, buffer: Buffer) -> Callable[[Any, Array, Array], Any]:
    cycle = cycle_of(work, buffer)
    return lambda carry, keys, cycles: repeat(lambda i, c: cycle(c, keys[i]), cycles, carry)


def accumulator(buffer: Buffer, state: Any) -> Any:
    used = jax.eval_shape(lambda s: buffer.used(buffer.sample(s, jax.random.key(0))), state)
    return jax.tree.map(jnp.zeros_like, used)


def compiled_loop(work: Workload, buffer: Buffer) -> Contender:
    """One donated loop, as `scan` compiles to."""
    loop, state = loop_of(work, buffer), filled(work, buffer.state, buffer.add)
    total = accumulator(buffer, state)
    if work.interface == "sharded":
        total = jax.tree.map(lambda x: jax.device_put(x, over_all_devices()), total)
    carry, shape, seeds = (state, total, jnp.int32(0)), (_MAX_CYCLES,), itertools.count()
    if work.interface == "vmap":
        carry, shape = jax.tree.map(lambda x: jnp.stack([x] * COPIES), carry), (COPIES, *shape)
    function = jax.vmap(loop, (0, 0, None)) if work.interface == "vmap" else loop

    jax.clear_caches()
    keys = jax.random.split(jax.random.key(0), shape)
    started = time.perf_counter()
    program = jax.jit(function, donate_argnums=0).lower(carry, keys, np.int32(0)).compile()
    seconds, memory = time.perf_counter() - started, program.memory_analysis()

    def run(cycles: int) -> float:
        nonlocal carry
        keys = jax.random.split(jax.random.key(next(seeds)), shape).block_until_ready()
        started = time.perf_counter()
        carry = jax.block_until_ready(program(carry, keys, np.int32(cycles)))
        return time.perf_counter() - started

    devices = len(jax.tree.leaves(state)[0].devices())
    megabytes = devices * (memory.output_size_in_bytes + memory.temp_size_in_bytes) / 1e6
    return Contender(run, megabytes, seconds, at_a_time())


def from_python(cycle: Callable[[int], Any], megabytes: float) -> Contender:
    """`cycle` gets a running count, and returns once its batch is ready."""
    counter = itertools.count()

    def run(cycles: int) -> float:
        started = time.perf_counter()
        for t in itertools.islice(counter, cycles):
            cycle(t)
        return time.perf_counter() - started

    return Contender(run, megabytes)


def host_steps(work: Workload) -> list[jrp.Step]:
    """`[envs]` steps in NumPy arrays, which repeat without a seam.

    As in Gymnasium's vector envs of MuJoCo tasks, observed floats and rewards are float64.
    """
    obs, action, reward, next_obs = work.pool()
    obs, reward, next_obs = jax.tree.map(
        lambda x: x.astype(float) if x.dtype == np.float32 else x, (obs, reward, next_obs)
    )
    pool = obs, action, reward, next_obs
    fields = [jax.tree.map(lambda x, t=t: x[t], pool) for t in range(POOL)]
    flags = work.flags(np.arange(math.lcm(POOL, 2 * work.episode_length)))
    return [jrp.Step(*fields[t % POOL], *ends) for t, ends in enumerate(zip(*flags, strict=True))]


def in_stacks(steps: list[jrp.Step], frames: int) -> list[jrp.Step]:
    """`host_steps` as an env that stacks its frames gives them."""
    ages = range(frames - 1, -1, -1)
    stacks = [np.stack([steps[t - age].obs for age in ages], 1) for t in range(POOL)]
    return [
        dataclasses.replace(step, obs=stacks[t % POOL], next_obs=stacks[(t + 1) % POOL])
        for t, step in enumerate(steps)
    ]


def as_block(steps: Iterable[jrp.Step]) -> jrp.Step:
    """Joins `[envs]` steps into `[time, envs]`."""
    return jax.tree.map(lambda *leaves: np.array(leaves), *steps)


def host_keys() -> list[Array]:
    return list(jax.random.split(jax.random.key(0), _MAX_CYCLES))


def some_errors(work: Workload) -> np.ndarray:
    return np.random.default_rng(0).exponential(size=(8, work.batch_size)).astype(np.float32)


def race(contenders: dict[str, Contender], rounds: int) -> dict[str, np.ndarray]:
    """Microseconds a cycle in each round. All take turns, so they share the machine's moods."""
    cycles = {}
    for name, contender in contenders.items():
        cycles[name] = unit = contender.at_a_time
        seconds = math.inf
        for _ in range(4):
            # The quickest turn counts, since any may include work that is done only once.
            seconds = min(seconds, contender.run(cycles[name]) / cycles[name])
            cycles[name] = int(np.clip(_SECONDS_A_TURN / seconds, unit, _MAX_CYCLES)) // unit * unit
    times = [[c.run(cycles[n]) / cycles[n] for n, c in contenders.items()] for _ in range(rounds)]
    return dict(zip(contenders, np.transpose(times) * 1e6, strict=True))


def figures(contenders: dict[str, Contender], rounds: int) -> dict[str, Any]:
    """Races them, and gives what the reports and the JSON files hold of each."""
    return {
        who: {
            "microseconds": np.round(times, 2).tolist(),
            "compile_seconds": contenders[who].compile_seconds,
            "megabytes": contenders[who].megabytes,
        }
        for who, times in race(contenders, rounds).items()
    }


def machine() -> str:
    return f"JAX {jax.__version__} on {jax.devices()[0].device_kind} ({os.cpu_count()} cores)"
