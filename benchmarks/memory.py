"""Fills a buffer with a million 84x84 frames, and checks its memory and contents. Needs 8 GB."""

import resource
import sys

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


def main() -> None:
    state = jrp.init(steps_at(jnp.int32(0)), CAPACITY, mean_episode_length=EPISODE_LENGTH)
    for start in range(0, CAPACITY * 11 // 10, BLOCK):
        state = jrp.extend(state, steps_at(jnp.arange(start, start + BLOCK)), donate=True)
        jax.block_until_ready(state)
    # Two in five of these lie past the first 2**32 bytes.
    for key in jax.random.split(jax.random.key(0), 100):
        batch = jrp.sample(state, key, 32, jrp.Transitions(frame_stack=4))
        expected = steps_at(batch.action)
        np.testing.assert_array_equal(batch.obs[:, -1], expected.obs)
        np.testing.assert_array_equal(batch.next_obs[:, -1], expected.next_obs)
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    print(
        f"{jrp.size(state):,} transitions in {state.nbytes / 1e9:.2f} GB; peak {peak / 1e9:.2f} GB"
    )


if __name__ == "__main__":
    main()
