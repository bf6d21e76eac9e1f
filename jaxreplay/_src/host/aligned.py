"""Host arrays that JAX reads in place on a CPU. It copies those at other addresses."""

import ctypes
from collections.abc import Iterable
from typing import Any

import numpy as np

_ALIGNMENT = 64
_NOTHING = memoryview(b"")


class Reel:
    """Memory from which long arrays with little in them are cut, one after another.

    JAX goes on reading an array after its call has returned, so no byte is written twice. But each
    array begins within the unused end of the last, so few of them need new memory.
    """

    def __init__(self) -> None:
        self._rest = _NOTHING

    def cut(self, parts: Iterable[bytes], nbytes: int, dtype: Any) -> np.ndarray:
        """An array of `nbytes` that begins with `parts`. The rest may change at any time."""
        # A signal's handler that cuts meanwhile must not get the same memory.
        memory, self._rest, at = self._rest, _NOTHING, 0
        if len(memory) < nbytes:
            memory = aligned_bytes(2 * nbytes).data
        for part in parts:
            memory[at : at + len(part)] = part
            at += len(part)
        padding = -at % _ALIGNMENT
        self._rest = memory[at + padding :]
        return np.frombuffer(memory[:nbytes], dtype)


def aligned_bytes(count: int) -> np.ndarray:
    raw = np.empty(count + _ALIGNMENT, np.uint8)
    # Several times quicker than `raw.ctypes.data`.
    start = -ctypes.addressof(ctypes.c_char.from_buffer(raw)) % _ALIGNMENT
    return raw[start : start + count]


def aligned_copy(array: np.ndarray) -> np.ndarray:
    copy = np.ndarray(array.shape, array.dtype, aligned_bytes(array.nbytes))
    copy[...] = array
    return copy
