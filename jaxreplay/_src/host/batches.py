"""An endless stream of batches, drawn several to a call."""

import collections
from collections.abc import Callable, Iterator
from typing import Any

from jaxreplay._src.views.base import Batch


class Batches[BatchT: Batch](Iterator[BatchT]):
    """Hands out one group of batches while the device draws the next.

    JAX runs a call in the background by itself, so there is no thread to stop. This is no
    generator, since an exception or an interrupt would end one for good.

    Args:
        draw: Starts drawing a group.
        deliver: Gives a group as the learner takes it, or raises `ValueError` if it fell short.
        lock: The buffer's own, since with two locks two threads could each wait for the other.
    """

    def __init__(
        self, draw: Callable[[], Any], deliver: Callable[[Any], list[BatchT]], lock: Any
    ) -> None:
        self._draw, self._deliver, self._lock = draw, deliver, lock
        self._ready: collections.deque[BatchT] = collections.deque()
        self._coming: Any = None

    def __next__(self) -> BatchT:
        with self._lock:
            if not self._ready:
                self._ready.extend(self._next_group())
                self._coming = self._draw()
            return self._ready.popleft()

    def _next_group(self) -> list[BatchT]:
        coming, self._coming = self._coming, None
        if coming is not None:
            try:
                return self._deliver(coming)
            except ValueError:
                pass  # There may be enough by now.
        return self._deliver(self._draw())
