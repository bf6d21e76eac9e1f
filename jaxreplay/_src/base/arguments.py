"""Checks on settings. Traced values can only be checked for their shape and type."""

import math
import operator
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._src.base.pytrees import is_concrete

type Scalar = float | np.number[Any] | np.ndarray[Any, Any] | jax.Array
"""One number, which may be traced."""
type Numbers = Scalar | np.bool_ | list[Any] | tuple[Any, ...] | range
"""A number, an array, or nested lists that stand for one."""


def positive_int(name: str, value: Any) -> int:
    if type(value) is int and value > 0:
        return value
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} fixes array shapes, so it cannot be traced. Pass a Python int.")
    if isinstance(value, bool) or not hasattr(value, "__index__") or np.ndim(value):
        raise TypeError(f"{name} must be an int, got {value!r}.")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, got {value}.")
    return operator.index(value)


def scalar(name: str, value: Any) -> Any:
    """A number: a float if its value is known, so that equal settings compile once."""
    if isinstance(value, int | float):
        return float(value)
    if not isinstance(value, np.generic | np.ndarray | jax.Array):
        raise TypeError(f"{name} must be a number, got {value!r}.")
    if np.ndim(value):
        raise ValueError(
            f"{name} must be a scalar, got shape {np.shape(value)}. Use jax.vmap to sweep it."
        )
    return float(np.asarray(value)) if is_concrete(value) else value


def traceable_count(name: str, value: Any) -> Any:
    """An integer that may be traced, and is at least 1 if it is not."""
    if type(value) is int and 0 < value < 2**31:
        return value
    number = scalar(name, integers(name, value))
    return positive_int(name, int(number)) if is_concrete(number) else number


def fraction(name: str, value: Any) -> Any:
    number = scalar(name, value)  # A float, unless it is traced.
    if isinstance(number, float) and not 0 <= number <= 1:
        raise ValueError(f"{name} must be between 0 and 1, got {number}.")
    return number


def non_negative(name: str, value: Any) -> Any:
    number = scalar(name, value)
    if is_concrete(number) and not 0 <= number < math.inf:
        raise ValueError(f"{name} must be finite and at least 0, got {number}.")
    return number


def one_of(name: str, value: Any, literal: Any) -> None:
    if value not in get_args(literal):
        raise ValueError(f"{name} must be one of {get_args(literal)}, got {value!r}.")


def check_pytree(name: str, value: Any) -> None:
    if not jax.tree_util.is_tree_node(type(value)):
        raise TypeError(
            f"{name} must be a pytree. Decorate {type(value).__name__} with @jaxreplay.settings."
        )


def check_type(name: str, value: Any, expected: type, remedy: str) -> None:
    if not isinstance(value, expected):
        came = f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__
        raise TypeError(f"{name} must be of type {expected.__name__}, got {came}. {remedy}")


def integers(name: str, values: Any) -> Any:
    """`values` as int32, saturated so that one out of range cannot wrap back into it."""
    on_host = not isinstance(values, jax.Array) and is_concrete(values)
    array = np.array(values) if on_host else jnp.asarray(values)
    if array.size and not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, got {array.dtype}.")
    if array.size and not np.can_cast(array.dtype, np.int32):
        array = array.clip(max(np.iinfo(array.dtype).min, -(2**31)), 2**31 - 1)
    return array.astype(np.int32)


def check_key(key: Any) -> None:
    is_array = isinstance(key, jax.Array | np.ndarray)
    is_typed = is_array and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    is_legacy = is_array and not is_typed and key.dtype == np.uint32
    if not ((is_typed and key.ndim == 0) or (is_legacy and key.ndim == 1)):
        came = f"{key.dtype}{list(key.shape)}" if is_array else repr(key)
        raise TypeError(
            f"key must be one PRNG key, such as jax.random.key(0), got {came}. "
            "Use jax.vmap to map over several."
        )
