"""The floor: a cycle that only moves bytes, with no episodes or priorities to keep.

One array is as large as the steps held, with each observation once. A cycle fills as many of its
bytes as its steps have, in one piece, and gives the learner one array as large as a batch, from one
random place for each row. From Python, that is one call. It reads as jaxreplay does, so it shows
what all else costs, and is no limit of the hardware.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from ours import buffer_for
from python_loops import timed
from timing import Buffer, Contender, accumulator, compiled_loop, filled, size_of
from workloads import Workload

from jaxreplay._src.base import randomness
from jaxreplay._src.base.compiler import vectorized
from jaxreplay._src.base.gather import prepared_index, take
from jaxreplay._src.storage.ring import MAX_PREFETCHED_ROWS

State = tuple[Array, Array]


def floor(work: Workload) -> Contender:
    buffer = _bare_buffer(work)
    if work.interface != "python":
        return compiled_loop(work, buffer)
    steps = np.zeros(work.time * work.envs * _step_bytes(work), np.uint8)
    state = filled(work, buffer.state, buffer.add)
    carry = state, accumulator(buffer, state), jnp.uint32(0)

    @functools.partial(jax.jit, donate_argnums=0)
    def call(carry: Any, steps: Array) -> Any:
        state, total, count = carry
        state = _write(state, steps.size, steps[:1].sum())
        return state, total + buffer.sample(state, jax.random.key(count)), count + 1

    def cycle() -> None:
        nonlocal carry
        carry = call(carry, steps)

    return timed(cycle, lambda: jax.block_until_ready(carry))


def _bare_buffer(work: Workload) -> Buffer:
    def some_batch() -> Any:
        ours = buffer_for(work)
        batch = ours.sample(ours.state, jax.random.key(0))
        return batch if work.goals else work.used(batch[0] if work.returns else batch)

    words = math.ceil(size_of(jax.eval_shape(some_batch)) / work.batch_size / 4)
    rows = max(work.capacity * _step_bytes(work) // (4 * words), 1)

    def add(state: State, steps: Any) -> State:
        return _write(state, steps.reward.size * _step_bytes(work), state[1])

    def sample(state: State, key: Array) -> Array:
        places = randomness.below(randomness.split(key, (work.batch_size,)), jnp.int32(rows))
        prefetch = jax.default_backend() == "cpu" and work.batch_size <= MAX_PREFETCHED_ROWS
        index = prepared_index(state[0], places, prefetch=prefetch)
        return vectorized(take(state[0], *index))

    return Buffer((jnp.zeros((rows, words), jnp.uint32), jnp.int32(0)), add, sample)


def _step_bytes(work: Workload) -> int:
    return size_of(work.example().replace(next_obs=None))


def _write(state: State, nbytes: int, value: Array) -> State:
    store, row = state
    count = min(math.ceil(nbytes / size_of(store[0])), len(store))
    values = jnp.full((count, min(nbytes // 4, store.shape[1])), value, store.dtype)
    return lax.dynamic_update_slice(store, values, (row, 0)), (row + count) % len(store)
