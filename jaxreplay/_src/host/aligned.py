"""Host arrays that JAX reads in place on a CPU. It copies those at other addresses."""

import ctypes

import numpy as np

_ALIGNMENT = 64


def aligned_bytes(count: int) -> np.ndarray:
    raw = np.empty(count + _ALIGNMENT, np.uint8)
    # Several times quicker than `raw.ctypes.data`.
    start = -ctypes.addressof(ctypes.c_char.from_buffer(raw)) % _ALIGNMENT
    return raw[start : start + count]


def aligned_copy(array: np.ndarray) -> np.ndarray:
    copy = np.ndarray(array.shape, array.dtype, aligned_bytes(array.nbytes))
    copy[...] = array
    return copy
