"""Which dtype conversions happen on the way in: the harmless ones, and no others."""

import contextvars
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._src.base.pytrees import is_concrete

# Each kind can express the ones before it.
_KINDS: tuple[Any, ...] = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)
_BOOL, _INTEGER, _FLOAT, _COMPLEX = range(len(_KINDS))
_HOST_TYPES = frozenset({np.ndarray, bool, int, float, *np.sctypeDict.values()})
_EVERYDAY_DTYPES: frozenset[Any] = frozenset(map(np.dtype, (bool, np.int32, np.float32)))

# NumPy keeps these settings in a context variable. Entering `errstate` takes longer than a cast.
_STRICT = contextvars.Context()
_STRICT.run(np.seterr, over="raise", invalid="raise")


class _Scalar(np.ndarray):
    """A Python number. As in JAX, it has no precision of its own to lose."""

    weak_type = True


def as_array(name: str, value: Any) -> Any:
    """A JAX array as it is, and anything else as a new NumPy array of numbers."""
    if isinstance(value, jax.Array):
        return value
    if value is None:
        raise ValueError(f"{name} is missing: it must be a number or an array, got None.")
    if isinstance(value, Mapping):
        raise TypeError(
            f"{name} must be one number or array, got a dict with the keys {list(value)!s:.60}. "
            "With a value per agent, stack them, as in jnp.stack(list(values.values()), axis=-1). "
            "Keep the parts of a reward in extras."
        )
    try:
        # A copy, since JAX reads host memory after the call returns, and envs reuse their arrays.
        array = np.array(value)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array: {error}") from None
    if _kind(array.dtype) > _COMPLEX:
        raise TypeError(
            f"{name} must be a number or an array of numbers, got {type(value).__name__} "
            f"({value!r:.60}). Convert it, or register its class as a pytree."
        )
    if not array.dtype.isnative:  # As from a big-endian file. JAX takes only the machine's order.
        array = array.astype(array.dtype.newbyteorder("="))
    return array.view(_Scalar) if type(value) in (int, float, complex) else array


def cast(name: str, array: Any, dtype: Any, mask: Any = None, *, any_number: bool = False) -> Any:
    """Converts `array` to `dtype`, or raises if that may lose more than float rounding.

    Known values are judged as they are, and traced ones by their dtype.

    Args:
        mask: The leading entries that count; the others may hold anything.
        any_number: For rewards and flags, which integers and floats express alike.
    """
    if array.dtype == dtype:
        return np.asarray(array) if isinstance(array, _Scalar) else array

    source, target = _kind(array.dtype), _kind(dtype)
    is_flag = any_number and target == _BOOL and source <= _FLOAT
    if source <= target <= _COMPLEX or is_flag or not array.size:
        weak, wide = getattr(array, "weak_type", False), dtype.itemsize >= 4
        # NumPy makes float64 unasked, but rounding to 16 bits is a choice to make explicitly.
        may_round = _FLOAT <= source <= target and (weak or wide)
        if _is_known(array):
            values = np.asarray(array)
            if (quick := cast_quickly(values, dtype, any_number=any_number)) is not None:
                return quick
            return _cast_values(name, values, dtype, mask, may_round=may_round)
        fits = may_round or (weak and wide) or np.can_cast(array.dtype, dtype)
        if fits or (any_number and source != target):
            return array.astype(dtype)
    raise TypeError(
        f"{name} is stored as {dtype}, which cannot hold every {array.dtype}. Convert it with "
        f".astype if nothing is lost, or make the buffer with {array.dtype} in that leaf."
    )


def cast_quickly(value: Any, dtype: Any, *, any_number: bool = False) -> np.ndarray | None:
    """`cast` for what envs give at every step, such as float64 arrays and Python numbers.

    It gives None if in any doubt, and its result may share its memory with `value`.
    """
    if type(value) not in _HOST_TYPES:
        return None
    array = np.asarray(value)
    if array.dtype == dtype:
        return array
    if not _is_everyday(array.dtype, dtype, any_number):
        return None
    strictly = _STRICT.copy().run
    try:
        converted = strictly(array.astype, dtype)
        if array.dtype.kind == dtype.kind == "f":
            return converted
        restored = strictly(converted.astype, array.dtype)
    except FloatingPointError:
        return None
    return converted if restored.tobytes() == array.tobytes() else None


@functools.cache
def _is_everyday(source: Any, target: Any, any_number: bool) -> bool:
    if source.kind not in "bif" or target not in _EVERYDAY_DTYPES:
        return False
    return _kind(source) <= _kind(target) or (any_number and _kind(target) == _BOOL)


def _is_known(array: Any) -> bool:
    """Whether this process can look at all the values."""
    return isinstance(array, np.ndarray) or (is_concrete(array) and array.is_fully_addressable)


def is_real(dtype: Any) -> bool:
    return _kind(dtype) <= _FLOAT


@functools.cache
def _kind(dtype: Any) -> int:
    return next((i for i, kind in enumerate(_KINDS) if jnp.issubdtype(dtype, kind)), len(_KINDS))


def _cast_values(name: str, values: np.ndarray, dtype: Any, mask: Any, *, may_round: bool) -> Any:
    with np.errstate(over="ignore", invalid="ignore"):
        converted = values.astype(dtype)
        if may_round:
            kept = np.isfinite(converted) == np.isfinite(values)
        else:
            # A wrap between signed and unsigned survives the round trip, but not with its sign.
            kept = converted.real.astype(values.dtype) == values
            kept &= (converted < 0) == (values < 0)
            kept |= np.isnan(converted) & np.isnan(values)
    counted = np.asarray(mask) if mask is not None and _is_known(mask) else ...
    lost = values[counted][~kept[counted]]
    if lost.size:
        widen = "Convert it, or store a wider dtype; one of 64 bits needs jax_enable_x64."
        remedy = "Use 0 or 1." if dtype == np.bool_ else widen
        raise ValueError(f"{name} is stored as {dtype}, which cannot hold {lost[0]}. {remedy}")
    return converted
