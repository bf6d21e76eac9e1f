"""One key for each row of a batch, and exact draws that spend a key's 64 bits directly."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

# Separate streams, so that one key given to both `sample` and `relabel` biases nothing.
DRAWS, GOALS, COINS, PROPOSALS, SHARDS = range(5)

_THREEFRY_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_THREEFRY_PARITY = 0x1BD11BDA


def split(key: Array, shape: tuple[int, ...], stream: int = DRAWS, first: Array | int = 0) -> Array:
    """Threefry keys; for the first stream of a Threefry key, those of `jax.random.split`.

    They are the stream's keys from number `first` on. A stream is one use of a user's key, such as
    the draws or the goals, and different streams are independent.
    """
    words = jax.random.key_data(key)
    if words.shape != (2,):
        words = jax.random.bits(key, (2,), jnp.uint32)
    count = lax.iota(jnp.uint32, math.prod(shape)).reshape(shape) + jnp.uint32(first)
    return jax.random.wrap_key_data(_threefry(words, stream, count), impl="threefry2x32")


@jax.jit
def _threefry(words: Array, stream: int, count: Array) -> Array:
    """On a CPU, JAX's own is a loop of 65 small kernels, so this one is unrolled."""
    schedule = (words[0], words[1], words[0] ^ words[1] ^ _THREEFRY_PARITY)
    high, low = jnp.broadcast_arrays(jnp.uint32(stream) + schedule[0], count + schedule[1])
    for group in range(5):
        for bits in _THREEFRY_ROTATIONS[group % 2]:
            high += low
            low = (low << bits | low >> (32 - bits)) ^ high
        high += schedule[(group + 1) % 3]
        low += schedule[(group + 2) % 3] + (group + 1)
    return jnp.stack([high, low], -1)


def below(keys: Array, bound: Array) -> Array:
    """An integer in `[0, bound)` for each key of `split`, uniform to within `bound / 2**64`."""
    words, bound = jax.random.key_data(keys), bound.astype(jnp.uint32)
    high, low = words[..., 0], words[..., 1]
    # The top word of the 96-bit product of the key and the bound.
    middle = high * bound
    carry = middle + _multiply_high(low, bound) < middle
    return (_multiply_high(high, bound) + carry.astype(jnp.uint32)).astype(jnp.int32)


def quantile(keys: Array) -> Array:
    """A float32 in `[0, 1)` for each key of `split`."""
    return (jax.random.key_data(keys)[..., 0] >> 8).astype(jnp.float32) / 2**24


def _multiply_high(a: Array, b: Array) -> Array:
    """`a * b >> 32`, without the 64-bit integers that JAX has only under x64."""
    a_high, a_low, b_high, b_low = a >> 16, a & 0xFFFF, b >> 16, b & 0xFFFF
    first = a_high * b_low + (a_low * b_low >> 16)
    second = a_low * b_high + (first & 0xFFFF)
    return a_high * b_high + (first >> 16) + (second >> 16)
