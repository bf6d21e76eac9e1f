"""The floor: a cycle that only moves bytes, with no episodes or priorities to keep.

One array is as large as the steps held, with each observation once. A cycle fills as many of its
bytes as its steps have, in one piece. It then gives the learner an array for each field that the
others give it, with all of a row's bytes from one random place. From Python, that is one call. It
uses jaxreplay's gathers, so it shows what all else costs, and is no limit of the hardware.
"""

import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from ours import buffer_for
from python_loops import timed
from timing import Buffer, Contender, accumulator, compiled_loop, filled, race, size_of
from workloads import Workload

from jaxreplay._src.base import randomness
from jaxreplay._src.base.compiler import vectorized
from jaxreplay._src.base.gather import prepared_index, take, take_part
from jaxreplay._src.storage.ring import MAX_PREFETCHED_ROWS

State = tuple[Array, Array]


def floor(work: Workload) -> Contender:
    """The quicker of reading field by field, and copying whole rows first."""
    ways = {str(whole): _contender(work, _bare_buffer(work, whole)) for whole in (False, True)}
    times = race(ways, rounds=5)
    return ways[min(ways, key=lambda way: np.median(times[way]))]


def _contender(work: Workload, buffer: Buffer) -> Contender:
    if work.interface != "python":
        return compiled_loop(work, buffer)
    steps = np.zeros(work.time * work.envs * _step_bytes(work), np.uint8)
    state = filled(work, buffer.state, buffer.add)
    carry = state, accumulator(buffer, state), jnp.uint32(0)

    @functools.partial(jax.jit, donate_argnums=0)
    def call(carry: Any, steps: Array) -> Any:
        state, total, count = carry
        state = _write(state, steps.size, steps[:1].sum())
        batch = buffer.sample(state, jax.random.key(count))
        return state, jax.tree.map(jnp.add, total, batch), count + 1

    def cycle() -> None:
        nonlocal carry
        carry = call(carry, steps)

    return timed(cycle, lambda: jax.block_until_ready(carry))


def _bare_buffer(work: Workload, whole: bool) -> Buffer:
    def some_batch() -> Any:
        ours = buffer_for(work)
        batch = ours.sample(ours.state, jax.random.key(0))
        return batch if work.goals else work.used(batch[0] if work.returns else batch)

    fields = jax.tree.leaves(jax.eval_shape(some_batch))
    sizes = [math.ceil(size_of(field) / work.batch_size / 4) for field in fields]
    *starts, words = itertools.accumulate(sizes, initial=0)
    rows = max(work.capacity * _step_bytes(work) // (4 * words), 1)

    def add(state: State, steps: Any) -> State:
        return _write(state, steps.reward.size * _step_bytes(work), state[1])

    def sample(state: State, key: Array) -> list[Array]:
        places = randomness.below(randomness.split(key, (work.batch_size,)), jnp.int32(rows))
        prefetch = jax.default_backend() == "cpu" and work.batch_size <= MAX_PREFETCHED_ROWS
        index = prepared_index(state[0], places, prefetch=prefetch)
        spans = zip(starts, sizes, strict=True)
        if whole:
            copied = lax.optimization_barrier(vectorized(take(state[0], *index)))
            return [vectorized(copied[:, at : at + size]) for at, size in spans]
        return [vectorized(take_part(state[0], index, *span, whole=False)) for span in spans]

    return Buffer((jnp.zeros((rows, words), jnp.uint32), jnp.int32(0)), add, sample)


def _step_bytes(work: Workload) -> int:
    return size_of(work.example().replace(next_obs=None))


def _write(state: State, nbytes: int, value: Array) -> State:
    store, row = state
    count = min(math.ceil(nbytes / size_of(store[0])), len(store))
    values = jnp.full((count, min(nbytes // 4, store.shape[1])), value, store.dtype)
    return lax.dynamic_update_slice(store, values, (row, 0)), (row + count) % len(store)
