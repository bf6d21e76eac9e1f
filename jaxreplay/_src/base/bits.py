"""Arrays of any dtype as their raw bits, which can be stored, compared and summed exactly."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def as_bits(values: Array) -> Array:
    """Real numbers, booleans and keys as unsigned integers; complex numbers as they are."""
    if is_key(values.dtype):
        return jax.random.key_data(values)
    return reinterpret(values, bits_dtype(values.dtype))


def from_bits(bits: Array, dtype: Any) -> Array:
    return (
        jax.random.wrap_key_data(bits, dtype=dtype) if is_key(dtype) else reinterpret(bits, dtype)
    )


def is_key(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jax.dtypes.prng_key)


def bits_dtype(dtype: Any) -> Any:
    """Unsigned integers of the same width. XLA would widen a whole bfloat16 column to write it."""
    if dtype == jnp.bool_:
        return jnp.dtype(jnp.uint8)
    if jnp.issubdtype(dtype, jnp.floating) or jnp.issubdtype(dtype, jnp.integer):
        return jnp.dtype(f"uint{jax.dtypes.itemsize_bits(dtype)}")
    return dtype


def reinterpret(values: Array, dtype: Any) -> Array:
    if values.dtype == dtype:
        return values
    if jnp.bool_ in (values.dtype, dtype):
        return values.astype(dtype)
    return lax.bitcast_convert_type(values, dtype)
