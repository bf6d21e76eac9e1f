"""The start of a tape: where a call is in the stream of keys, and its floats, such as `gamma`.

As arguments of their own, these would each cost a transfer to the device.
"""

import array
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay._src.base import randomness
from jaxreplay._src.host.tape import Field, read_field

_KEY_AND_COUNT = Field((3,), np.dtype(np.uint32))


def without_floats(leaves: Sequence[Any]) -> tuple[list[float], list[Any]]:
    """The Python floats among `leaves`, and the leaves with None in their places."""
    floats = [leaf for leaf in leaves if type(leaf) is float]
    return floats, [None if type(leaf) is float else leaf for leaf in leaves]


def header_of(key: Sequence[int], keys_used: int, floats: list[float]) -> bytes:
    header = array.array("I", (*key, keys_used % 2**32)).tobytes()
    return header + array.array("d" if jax.enable_x64.value else "f", floats).tobytes()


def read_header(tape: Array, leaves: Sequence[Any]) -> tuple[int, Callable[..., Array], list[Any]]:
    """The header's length, a function that gives the next keys, and `leaves` with no None."""
    words = read_field(tape, jnp.int32(0), _KEY_AND_COUNT)
    key = jax.random.wrap_key_data(words[:2], impl="threefry2x32")
    number, at, filled = Field((), jnp.result_type(float)), _KEY_AND_COUNT.nbytes, list(leaves)
    for i, leaf in enumerate(leaves):
        if leaf is None:
            # A float was here. An array like 0.0 is weakly typed, as that was.
            filled[i] = lax.full_like(0.0, read_field(tape, jnp.int32(at), number))
            at += number.nbytes
    return at, functools.partial(randomness.split, key, first=words[2]), filled
