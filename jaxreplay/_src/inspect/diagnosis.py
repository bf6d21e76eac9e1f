"""Finds the common mistakes that are legal input, so that no write can refuse them."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Literal

import jax
import numpy as np

from jaxreplay._src.base.lending import takes_buffer
from jaxreplay._src.episodes.index import Index
from jaxreplay._src.episodes.state import State, check_state, counts_by_env
from jaxreplay._src.inspect.scanning import scan, step_bytes
from jaxreplay._src.inspect.symptoms import ItemSymptoms, StepSymptoms

Kind = Literal["reset_observations", "cut_episodes", "not_finite", "short_episodes"]
Steps = dict[str, Any]
"""A column for each symptom, and a row for each transition."""

_SAMPLE_STEPS, _SAMPLE_BYTES, _SAMPLE_STEPS_PER_ENV = 2**15, 2**28, 2**13
_MIN_EPISODES = 8
_TOO_UNLIKELY = 1e-4


class DiagnosisWarning(UserWarning):
    """A `Buffer` has found a likely mistake in what it was given. `diagnose` finds it again."""


@dataclasses.dataclass(frozen=True)
class Finding:
    """A likely mistake in a buffer's data.

    Attributes:
        kind: Which mistake.
        count: How many held transitions or episodes show it.
        example: One such transition, for `get` or `read_episode`.
        cause: What was seen, and what usually leads to it.
        remedy: What to change.
    """

    kind: Kind
    count: int
    example: Index
    cause: str
    remedy: str

    def __str__(self) -> str:
        where = f"step {self.example.serial} of env {self.example.env}"
        return f"{self.kind}, {self.count:,} time(s), as at {where}: {self.cause} {self.remedy}"


@takes_buffer
def diagnose(state: State) -> list[Finding]:
    """Reads all held data on the host, and looks for the common mistakes in feeding a buffer.

    Args:
        state: A state or a `Buffer`.

    Returns:
        The findings; none if all is well.

    >>> import jaxreplay as jrp
    >>> step = jrp.Step(0.0, 0, reward=float("nan"), next_obs=1.0, terminated=0, truncated=0)
    >>> (finding,) = jrp.diagnose(jrp.add(jrp.init(step, capacity=10), step))
    >>> finding.kind, finding.count
    ('not_finite', 1)
    """
    check_state(state)
    return _findings(state)


def diagnose_newest(state: State) -> list[Finding]:
    """`diagnose` on the newest steps of the first envs, in a time that capacity does not affect."""
    steps = max(min(_SAMPLE_STEPS, _SAMPLE_BYTES // step_bytes(state)), 1)
    newest = min(steps, _SAMPLE_STEPS_PER_ENV, state.rows.slots)
    return _findings(state, envs=steps // newest, newest=newest)


def _findings(state: State, **part: int) -> list[Finding]:
    if state.holds_items:
        return list(_not_finite(scan(state, ItemSymptoms(), **part)))
    steps = scan(state, StepSymptoms(), **part)
    return [
        *_reset_observations(steps),
        *_cut_episodes(state, steps),
        *_not_finite(steps),
        *_short_episodes(state, steps),
    ]


def _finding(kind: Kind, steps: Steps, rows: np.ndarray, cause: str, remedy: str) -> Finding:
    example = jax.tree.map(lambda column: column[rows[0]], steps["index"])
    return Finding(kind, len(rows), example, cause, remedy)


def _reset_observations(steps: Steps) -> Iterator[Finding]:
    """Episodes that end where the next one starts, more often than chance or continuity explain."""
    last = np.flatnonzero(steps["is_last"][:-1] & (np.diff(steps["env"]) == 0))
    if not len(last):
        return
    arrivals, starts = steps["next_obs_hash"], steps["obs_hash"][last + 1]
    # An episode that came by that observation before may well end there, as in a grid world.
    ending = np.minimum(np.searchsorted(last, np.arange(len(arrivals))), len(last) - 1)
    in_episode = (steps["env"] == steps["env"][last][ending]) & (
        np.arange(len(ending)) < last[ending]
    )
    came_by = np.isin(np.arange(len(last)), ending[in_episode & (arrivals == starts[ending])])
    # The chance that any step arrives at any episode's first observation.
    ordered = np.sort(arrivals)
    visits = np.searchsorted(ordered, starts, "right") - np.searchsorted(ordered, starts, "left")
    chance = visits.mean() / len(arrivals)

    found = []
    # Code often handles only one of the two endings rightly.
    for terminated in (False, True):
        telling = ~came_by & (steps["terminated"][last] == terminated)
        rows = last[telling & (arrivals[last] == starts)]
        is_usual = len(rows) >= 0.9 * telling.sum() and chance ** len(rows) < _TOO_UNLIKELY
        if is_usual and not _goes_on(steps, rows):
            found.append(rows)
    if found:
        yield _finding(
            "reset_observations",
            steps,
            np.sort(np.concatenate(found)),
            "An episode's last observation is the next one's first, nearly every time. Usually the "
            "observation after an automatic reset was stored as next_obs, or the filler step that "
            "returns it was stored.",
            'Store the final observation, such as info["final_obs"], and mask out filler steps; '
            "jaxreplay's Recorder and adapters do both.",
        )


def _goes_on(steps: Steps, last: np.ndarray) -> bool:
    """Whether observations change smoothly across these ends, as when a flag resets nothing."""
    change, long_change = (
        steps[name][np.isfinite(steps[name])] for name in ("change", "long_change")
    )
    if not len(change):
        return False
    usual = np.median(change)
    is_smooth = not len(long_change) or usual < np.median(long_change) / 2
    jump = max(np.median(steps["change"][rows]) for rows in (last, last + 1))
    return bool(is_smooth and jump <= 1.5 * usual)


def _cut_episodes(state: State, steps: Steps) -> Iterator[Finding]:
    cursor = jax.device_get(counts_by_env(state)[0])
    rows = np.flatnonzero(steps["is_last"] & ~steps["terminated"] & (steps["elapsed"] == 0))
    is_usual = cursor.unflagged_resets.sum(dtype=float) > cursor.serial.sum(dtype=float) / 2
    if is_usual and len(rows) >= _MIN_EPISODES:
        yield _finding(
            "cut_episodes",
            steps,
            rows,
            "Most steps' obs is not the previous next_obs, so their episodes are cut after one "
            "step, and n-step returns, stacks and sequences have nothing to join. Usually "
            "observations are renormalized between steps, or several envs write to one.",
            "Store raw observations and normalize batches, and give each env its own place with "
            "num_envs. For transitions in no order, set truncated=True.",
        )


def _not_finite(steps: Steps) -> Iterator[Finding]:
    if leaves := {name: bad for name, bad in steps["not_finite"].items() if bad.any()}:
        yield _finding(
            "not_finite",
            steps,
            np.flatnonzero(np.any(list(leaves.values()), axis=0)),
            f"NaN or infinity in {', '.join(leaves)}. Usually the policy or the simulation has "
            "diverged, or a value overflowed its dtype.",
            "Fix its source, or mask such steps out: one of them can spoil a whole gradient.",
        )


def _short_episodes(state: State, steps: Steps) -> Iterator[Finding]:
    declared, last = state.mean_episode_length, np.flatnonzero(steps["is_last"])
    if declared is None or len(last) < _MIN_EPISODES:
        return
    mean = len(steps["is_last"]) / len(last)
    # Each episode takes one observation more than it has steps.
    lost = 1 - state.observations.slots / (1 + 1 / mean) / state.rows.slots
    if mean < declared / 2 and lost > 0.01:
        yield _finding(
            "short_episodes",
            steps,
            last[steps["elapsed"][last] + 1 < declared / 2 + 1],
            f"Episodes have {mean:.3g} steps on average, but mean_episode_length is {declared:g}, "
            f"so a full buffer holds {lost:.0%} fewer transitions than its capacity.",
            f"Pass mean_episode_length={max(int(mean), 1)}, or leave it out.",
        )
