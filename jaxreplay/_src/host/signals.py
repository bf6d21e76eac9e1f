"""Holds back Ctrl-C and its kin for the moment in which a state exists in no variable.

The module `signal` wraps `_signal` only to turn numbers into enums, at ten times its cost. This
runs at every draw, so it uses `_signal`.
"""

import _signal as signal  # type: ignore[import-not-found]
import threading
from collections.abc import Callable
from typing import Any

# Ctrl-C, the signals with which schedulers stop a job or ask for a checkpoint, and timeouts.
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGALRM")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


class HeldSignals:
    """A context whose signals reach their Python handlers only as it ends.

    Args:
        but_ctrl_c: Lets `KeyboardInterrupt` through, and holds back only other handlers.
    """

    def __init__(self, but_ctrl_c: bool = False) -> None:
        self._exempt = signal.default_int_handler if but_ctrl_c else None
        self._handlers: dict[int, Callable[..., Any]] = {}
        self._arrived: dict[int, Any] = {}
        self._is_holding = True

    def __enter__(self) -> None:
        # Python runs handlers in the main thread alone.
        if threading.current_thread() is not threading.main_thread():
            return
        try:
            for number in _SIGNALS:
                if callable(handler := signal.getsignal(number)) and handler is not self._exempt:
                    self._handlers[number] = handler
                    signal.signal(number, self._receive)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: Any) -> None:
        try:
            for number, handler in reversed(self._handlers.items()):
                signal.signal(number, handler)
        finally:
            self._is_holding = False
        for number, frame in self._arrived.items():
            self._handlers[number](number, frame)

    def _receive(self, number: int, frame: Any) -> None:
        if self._is_holding:
            self._arrived[number] = frame
        else:
            self._handlers[number](number, frame)
