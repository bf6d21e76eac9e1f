"""A lock that Ctrl-C cannot leave taken."""

import _thread
import contextlib


class Lock(_thread.RLock):  # type: ignore[misc]
    """A reentrant lock, for use in `with`.

    On Python 3.14 an interrupt can arrive after `with` has taken a plain lock and before its block
    has begun. Nothing then releases it, and every other thread waits for ever.
    """

    def __enter__(self) -> None:  # type: ignore[override]
        try:
            self.acquire()
        except BaseException:
            # If the interrupt came during the wait, the lock is not ours to release.
            with contextlib.suppress(RuntimeError):
                self.release()
            raise
