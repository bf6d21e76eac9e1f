"""Python loops that add a host env's steps, and give each batch to a jitted learner."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
from host_peers import HostBuffer, adding
from timing import Contender
from workloads import Workload

import jaxreplay as jrp

Learner = Callable[[Any, Any], tuple[Any, Any]]
"""From parameters and a batch to new parameters and the batch's errors."""


def timed(cycle: Callable[[], Any], finish: Callable[[], Any]) -> Contender:
    """Cycles may run ahead of the device, so the time includes `finish`, which waits for it."""

    def run(cycles: int) -> float:
        started = time.perf_counter()
        for _ in range(cycles):
            cycle()
        finish()
        return time.perf_counter() - started

    # A `Buffer` compiles again when it meets a new kind of write.
    run(20)
    return Contender(run, megabytes=0)


def cycles_of(
    work: Workload,
    buffer: HostBuffer,
    stream: Iterator[jrp.Step],
    train: Callable[[Any], Any],
    params: Any,
) -> Contender:
    add = adding(work, buffer, stream)

    def cycle() -> None:
        nonlocal params
        add()
        params = train(params)

    return timed(cycle, lambda: jax.block_until_ready(params))


def training(
    work: Workload, buffer: HostBuffer, stream: Iterator[jrp.Step], learn: Learner, params: Any
) -> Contender:
    def train(params: Any) -> Any:
        batch, index = buffer.sample()
        params, errors = learn(params, batch)
        if buffer.update:
            buffer.update(index, errors)
        return params

    return cycles_of(work, buffer, stream, train, params)
