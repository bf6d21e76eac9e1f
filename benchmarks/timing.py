"""Times a cycle the way users run it, with every output kept alive."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_ROUNDS = 41

Timer = Callable[[], float]
"""Runs many cycles, and returns the microseconds that one took."""


class Buffer(NamedTuple):
    """A full buffer, and the two halves of its cycle."""

    state: Any
    add: Callable[[Any, Any], Any]
    sample: Callable[[Any, Array], Any]
    step_at: Callable[[Array], Any]


def in_scan(buffer: Buffer, cycles: int, copies: int | None = None) -> Timer:
    """One donated scan that adds each batch into an accumulator, vmapped over `copies`."""

    def cycle(carry: Any, key: Array) -> tuple[Any, None]:
        state, total, t = carry
        state = buffer.add(state, buffer.step_at(t))
        return (state, jax.tree.map(jnp.add, total, buffer.sample(state, key)), t + 1), None

    def scan(carry: Any, keys: Array) -> Any:
        return jax.lax.scan(cycle, carry, keys)[0]

    batch = jax.eval_shape(buffer.sample, buffer.state, jax.random.key(0))
    carry = buffer.state, jax.tree.map(jnp.zeros_like, batch), jnp.int32(0)
    if copies:
        carry = jax.tree.map(lambda leaf: jnp.stack([leaf] * copies), carry)
    run = jax.jit(jax.vmap(scan) if copies else scan, donate_argnums=0)
    seeds = iter(range(2**31))

    def timer() -> float:
        nonlocal carry
        shape = (copies, cycles) if copies else (cycles,)
        keys = jax.random.split(jax.random.key(next(seeds)), shape).block_until_ready()
        started = time.perf_counter()
        carry = jax.block_until_ready(run(carry, keys))
        return (time.perf_counter() - started) / cycles * 1e6

    return timer


def from_python(buffer: Buffer, cycles: int) -> Timer:
    """Two calls a cycle, on steps that are already on the device."""
    state = buffer.state
    steps = [buffer.step_at(jnp.int32(t)) for t in range(cycles)]
    seeds = iter(range(2**31))

    def timer() -> float:
        nonlocal state
        keys = jax.block_until_ready(list(jax.random.split(jax.random.key(next(seeds)), cycles)))
        started = time.perf_counter()
        for step, key in zip(steps, keys, strict=True):
            state = buffer.add(state, step)
            jax.tree.leaves(buffer.sample(state, key))[0].block_until_ready()
        return (time.perf_counter() - started) / cycles * 1e6

    return timer


def print_table(columns: list[str], pairs: dict[str, tuple[Timer, Timer]]) -> None:
    """Prints the median of each timer, and of `first / second` with its range.

    Every round runs all the timers, so that they share whatever else happens to the machine.
    """
    if not pairs:
        return
    _warm_up, *rounds = ([(a(), b()) for a, b in pairs.values()] for _ in range(1 + _ROUNDS))
    print(f"\nJAX {jax.__version__} on {jax.devices()[0].device_kind}; microseconds a cycle\n")
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for name, times in zip(pairs, np.swapaxes(rounds, 0, 1), strict=True):
        (first, second), ratios = np.median(times, axis=0), times[:, 0] / times[:, 1]
        ratio = f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"
        print(f"| {name} | {first:.1f} | {second:.1f} | {ratio} |", flush=True)
