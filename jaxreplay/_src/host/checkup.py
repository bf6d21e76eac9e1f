"""Runs the diagnosis once, early in a buffer's life."""

import math
import warnings

import jax

from jaxreplay._src.episodes.state import State, counts_by_env
from jaxreplay._src.host.keeper import Keeper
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
        with self._keeper.reading() as state:
            if self._calls < self._due:  # Another thread came first.
                return
            if not _holds_enough(state):
                self._due = 2 * self._calls
                return
            self._due = math.inf
            findings = diagnose_newest(state)
        for finding in findings:
            warnings.warn(str(finding), DiagnosisWarning, stacklevel=3)


def _holds_enough(state: State) -> bool:
    cursor, episodes = jax.device_get(counts_by_env(state))
    steps = cursor.serial.max()
    has_ends = state.holds_items or episodes.sum() - len(episodes) >= _EPISODE_ENDS
    needed = _MIN_STEPS_PER_ENV if has_ends else _MAX_STEPS_PER_ENV
    return bool(steps >= min(needed, state.rows.slots))
