"""Runs a cycle the way users do, with every output kept alive."""

import dataclasses
import itertools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from workloads import COPIES, Workload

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


class Contender(NamedTuple):
    run: Callable[[int], float]
    """Runs so many cycles, and gives the seconds that they took."""
    megabytes: float
    compile_seconds: float | None = None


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


def compiled_loop(work: Workload, buffer: Buffer) -> Contender:
    """One donated loop, as `scan` compiles to, that adds each batch into an accumulator."""
    step_at, errors = work.steps(), jnp.asarray(some_errors(work))

    def loop(carry: Any, keys: Array, cycles: Array) -> Any:
        def cycle(i: Array, carry: Any) -> Any:
            state, total, t = carry
            state = buffer.add(state, step_at(t))
            batch = buffer.sample(state, keys[i])
            if buffer.update:
                state = buffer.update(state, batch, errors[t % len(errors)])
            return state, jax.tree.map(jnp.add, total, batch), t + 1

        return lax.fori_loop(0, cycles, cycle, carry)

    state = filled(work, buffer.state, buffer.add)
    total = jax.tree.map(jnp.zeros_like, jax.jit(buffer.sample)(state, jax.random.key(0)))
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
    return Contender(run, megabytes, seconds)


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
    """`[envs]` steps in NumPy arrays, as a host env gives them. They repeat without a seam."""
    steps = jax.device_get(dataclasses.replace(work, time=400).steps()(jnp.int32(0)))
    return [jax.tree.map(lambda x, t=t: x[t], steps) for t in range(400)]


def host_keys() -> list[Array]:
    return list(jax.random.split(jax.random.key(0), _MAX_CYCLES))


def some_errors(work: Workload) -> np.ndarray:
    return np.random.default_rng(0).exponential(size=(8, work.batch_size)).astype(np.float32)


def race(contenders: dict[str, Contender], rounds: int) -> dict[str, np.ndarray]:
    """Microseconds a cycle in each round. All take turns, so they share the machine's moods."""
    cycles = {}
    for name, contender in contenders.items():
        cycles[name] = 1
        for _ in range(4):
            seconds = contender.run(cycles[name]) / cycles[name]
            cycles[name] = int(np.clip(_SECONDS_A_TURN / seconds, 1, _MAX_CYCLES))
    times = [[c.run(cycles[n]) / cycles[n] for n, c in contenders.items()] for _ in range(rounds)]
    return dict(zip(contenders, np.transpose(times) * 1e6, strict=True))
