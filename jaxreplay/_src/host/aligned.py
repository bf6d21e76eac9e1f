"""Host arrays that JAX reads in place on a CPU. It copies those at other addresses."""

import numpy as np

_ALIGNMENT = 64


def aligned_bytes(count: int) -> np.ndarray:
    raw = np.empty(count + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + count]


def aligned_copy(array: np.ndarray) -> np.ndarray:
    copy = np.ndarray(array.shape, array.dtype, aligned_bytes(array.nbytes))
    copy[...] = array
    return copy
