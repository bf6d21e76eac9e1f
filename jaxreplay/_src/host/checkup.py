"""Runs the diagnosis once, early in a buffer's life."""

import math
import warnings

import numpy as np

from jaxreplay._src.contents.export import streams_of
from jaxreplay._src.episodes.state import State
from jaxreplay._src.host.keeper import Keeper
from jaxreplay._src.host.signals import HeldSignals
from jaxreplay._src.inspect.diagnosis import DiagnosisWarning, diagnose_newest

# Most findings need several episode ends, but a run with long episodes should not wait for ever.
_MIN_STEPS_PER_ENV, _MAX_STEPS_PER_ENV, _EPISODE_ENDS = 500, 8000, 10


class Checkup:
    """Counts calls, since asking the device how much it holds would make each of them wait."""

    def __init__(self, keeper: Keeper) -> None:
        self._keeper, self._calls = keeper, 0
        self._due: float = _MIN_STEPS_PER_ENV

    def tick(self, calls: int = 1) -> None:
        self._calls += calls
        if self._calls < self._due:
            return
        # JAX can turn a Ctrl-C during tracing into another error, so Ctrl-C is held back too.
        with HeldSignals(), self._keeper.reading() as state:
            if self._calls < self._due:  # Another thread came first.
                return
            if not _holds_enough(state):
                # Checks at round numbers could all fall just on the ends of fixed-length episodes.
                self._due = 1.5 * self._calls + 7
                return
            self._due = math.inf
            findings = diagnose_newest(state)
        for finding in findings:
            warnings.warn(str(finding), DiagnosisWarning, stacklevel=3)


def _holds_enough(state: State) -> bool:
    streams = streams_of(state)
    has_ends = state.holds_items or np.maximum(streams.episodes - 1, 0).sum() >= _EPISODE_ENDS
    needed = min(_MIN_STEPS_PER_ENV, state.capacity_per_env) if has_ends else _MAX_STEPS_PER_ENV
    return bool(streams.written.max() >= needed)
