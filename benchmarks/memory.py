"""Fills, saves and loads a million 84x84 frames. Needs 8 GB of memory and as much disk."""

import contextlib
import resource
import sys
import tempfile
import time
from collections.abc import Iterator

import command
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxreplay as jrp

CAPACITY, EPISODE_LENGTH, BLOCK = 1_000_000, 500, 1000


def frame(number: Array) -> Array:
    """An image that spells out its number, over and over."""
    digits = (number[..., None] >> jnp.arange(0, 32, 8)).astype(jnp.uint8)
    return jnp.tile(digits, 84 * 21).reshape(*number.shape, 84, 84)


@jax.jit
def steps_at(t: Array) -> jrp.Step:
    number, is_last = t + t // EPISODE_LENGTH, (t + 1) % EPISODE_LENGTH == 0
    return jrp.Step(frame(number), t, t % 2, frame(number + 1), is_last, is_last)


def check(state: jrp.State) -> None:
    # Two in five of these lie past the first 2**32 bytes.
    for key in jax.random.split(jax.random.key(0), 100):
        batch = jrp.sample(state, key, 32, jrp.Transitions(frame_stack=4))
        expected = steps_at(batch.action)
        np.testing.assert_array_equal(batch.obs[:, -1], expected.obs)
        np.testing.assert_array_equal(batch.next_obs[:, -1], expected.next_obs)


@contextlib.contextmanager
def measured(name: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    print(f"| {name} | {time.perf_counter() - started:.2f} | {peak / 1e9:.2f} |", flush=True)


def main() -> None:
    capacity = BLOCK if command.parse(command.parser(__doc__)).tiny else CAPACITY
    print("| Step | Seconds | Peak of the process so far, GB |\n|---|---|---|")
    state = jrp.init(steps_at(jnp.int32(0)), capacity, mean_episode_length=EPISODE_LENGTH)
    with measured(f"Fill {state.nbytes / 1e9:.2f} GB and sample"):
        for start in range(0, capacity * 11 // 10, BLOCK):
            state = jrp.extend(state, steps_at(jnp.arange(start, start + BLOCK)), donate=True)
            jax.block_until_ready(state)
        check(state)
    with measured("Show it in a notebook"):
        state._repr_html_()
    with measured("`episode_table`"):
        jrp.episode_table(state)
    with tempfile.TemporaryDirectory() as folder:
        with measured("`save`"):
            jrp.save(f"{folder}/buffer.npz", state)
        del state
        with measured("`load` and sample"):
            check(jrp.load(f"{folder}/buffer.npz"))


if __name__ == "__main__":
    main()
