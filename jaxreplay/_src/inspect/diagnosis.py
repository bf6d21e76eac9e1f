"""Finds the common mistakes that are legal input, so that no write can refuse them."""

import dataclasses
from collections.abc import Iterator
from typing import Literal

import numpy as np

from jaxreplay._src.base.lending import takes_buffer
from jaxreplay._src.contents.export import streams_of
from jaxreplay._src.episodes.index import Index
from jaxreplay._src.episodes.state import State
from jaxreplay._src.functions.calls import check_state
from jaxreplay._src.inspect.reset_observations import ends_at_reset
from jaxreplay._src.inspect.scanning import scan, step_bytes
from jaxreplay._src.inspect.symptoms import ItemSymptoms, Steps, StepSymptoms

Kind = Literal["reset_observations", "cut_episodes", "not_finite", "short_episodes"]

_SAMPLE_STEPS, _SAMPLE_BYTES, _SAMPLE_STEPS_PER_ENV = 2**15, 2**28, 2**13
_MIN_EPISODES = 8


class DiagnosisWarning(UserWarning):
    """A `Buffer` has found a likely mistake in what it was given. `diagnose` finds it again.

    Examples:
        >>> import warnings, jaxreplay as jrp
        >>> with warnings.catch_warnings(action="error", category=jrp.DiagnosisWarning):
        ...     pass  # A training loop in here stops at the first finding.
    """


@dataclasses.dataclass(frozen=True)
class Finding:
    """A likely mistake in a buffer's data.

    Attributes:
        kind: Which mistake.
        count: How many held transitions or episodes show it.
        example: One such transition, for `get` or `read_episode`.
        cause: What was seen, and what usually leads to it.
        remedy: What to change.

    Examples:
        >>> import jaxreplay as jrp
        >>> step = jrp.Step(0.0, 1, 1.0, 0.5, False, False)
        >>> state = jrp.add(jrp.init(step, capacity=10), step)
        >>> (finding,) = jrp.diagnose(jrp.add(state, step.replace(reward=float("inf"))))
        >>> finding.kind, int(finding.example.serial)
        ('not_finite', 2)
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

    Examples:
        >>> import jaxreplay as jrp
        >>> step = jrp.Step(0.0, 1, float("nan"), 0.5, False, False)
        >>> (finding,) = jrp.diagnose(jrp.add(jrp.init(step, capacity=10), step))
        >>> finding.kind, finding.count
        ('not_finite', 1)
    """
    check_state(state)
    return _findings(state)


def diagnose_newest(state: State) -> list[Finding]:
    """`diagnose` on the newest steps of some envs, in a time that capacity does not affect."""
    budget = max(min(_SAMPLE_STEPS, _SAMPLE_BYTES // step_bytes(state)), 1)
    counts = np.minimum(streams_of(state).steps, min(budget, _SAMPLE_STEPS_PER_ENV))
    # Long runs of a few envs hold more whole episodes than short runs of all.
    spacing = max(-(-counts.sum() // budget), 1)
    filled = np.flatnonzero(counts)
    return _findings(state, counts * np.isin(np.arange(len(counts)), filled[::spacing]))


def _findings(state: State, counts: np.ndarray | None = None) -> list[Finding]:
    if state.holds_items:
        return list(_not_finite(scan(state, ItemSymptoms(), counts)))
    steps = scan(state, StepSymptoms(), counts)
    return [
        *_reset_observations(steps),
        *_cut_episodes(state, steps),
        *_not_finite(steps),
        *_short_episodes(state, steps),
    ]


def _finding(kind: Kind, steps: Steps, found: np.ndarray, cause: str, remedy: str) -> Finding:
    example = steps["index"][found[0]]
    return Finding(kind, len(found), example, cause, remedy)


def _reset_observations(steps: Steps) -> Iterator[Finding]:
    if len(found := ends_at_reset(steps)):
        yield _finding(
            "reset_observations",
            steps,
            found,
            "An episode's last observation is the next one's first, nearly every time. Unless the "
            "env really goes on after its flags, the observation after an automatic reset was "
            "stored as next_obs, or the filler step that returns it was stored.",
            'Store the final observation, such as info["final_obs"], and mask out filler steps; '
            "jaxreplay's Recorder and adapters do both. Where the env goes on, use end_episode.",
        )


def _cut_episodes(state: State, steps: Steps) -> Iterator[Finding]:
    streams = streams_of(state)
    found = np.flatnonzero(steps["is_last"] & ~steps["is_flagged"] & (steps["elapsed"] == 0))
    is_usual = streams.unflagged_resets.sum() > streams.written.sum() / 2
    if is_usual and len(found) >= _MIN_EPISODES:
        yield _finding(
            "cut_episodes",
            steps,
            found,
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
    lost = 1 - state.observations_per_env / (1 + 1 / mean) / state.capacity_per_env
    if mean < declared / 2 and lost > 0.01:
        yield _finding(
            "short_episodes",
            steps,
            last[steps["elapsed"][last] + 1 < declared / 2 + 1],
            f"Episodes have {mean:.3g} steps on average, but mean_episode_length is {declared:g}, "
            f"so a full buffer holds {lost:.0%} fewer transitions than its capacity.",
            f"Pass mean_episode_length={max(int(mean), 1)}, or leave it out.",
        )
