"""Finds episodes that end at the next one's first observation, and rules out innocent reasons."""

import numpy as np

from jaxreplay._src.inspect.symptoms import Steps

_TOO_UNLIKELY = 1e-4


def ends_at_reset(steps: Steps) -> np.ndarray:
    """The last steps of such episodes, if nearly all are such; otherwise none."""
    last = np.flatnonzero(steps["is_last"][:-1] & (np.diff(steps["env"]) == 0))
    if not len(last):
        return last
    arrivals, next_start = steps["next_obs_hash"], steps["obs_hash"][last + 1]
    # The chance that any step arrives at any episode's first observation.
    ordered = np.sort(arrivals)
    visits = np.searchsorted(ordered, next_start, "right") - np.searchsorted(ordered, next_start)
    chance = visits.mean() / len(arrivals)

    telling = steps["is_flagged"][last] & ~_came_by(steps, last, next_start)
    found = [last[:0]]
    # Code often handles only one of the two endings rightly.
    for terminated in (False, True):
        ends = telling & (steps["terminated"][last] == terminated)
        rows = last[ends & (arrivals[last] == next_start)]
        is_usual = len(rows) >= 0.9 * ends.sum() and chance ** len(rows) < _TOO_UNLIKELY
        if is_usual and not _goes_on(steps, rows):
            found.append(rows)
    return np.sort(np.concatenate(found))


def _came_by(steps: Steps, last: np.ndarray, obs_hash: np.ndarray) -> np.ndarray:
    """Whether each episode was at that observation in its course, as is common in a grid world.

    Its first step does not count, and nor does standing still at the end, as a game does when lost.
    """
    episode = np.minimum(np.searchsorted(last, np.arange(len(steps["env"]))), len(last) - 1)
    inside = (steps["env"] == steps["env"][last][episode]) & (
        np.arange(len(episode)) <= last[episode]
    )
    there, moves = (
        steps["obs_hash"] == obs_hash[episode],
        steps["obs_hash"] != steps["next_obs_hash"],
    )

    def ever(condition: np.ndarray) -> np.ndarray:
        return np.isin(np.arange(len(last)), episode[inside & condition])

    return ever(there & moves & (steps["elapsed"] > 0)) | ~ever(moves)


def _goes_on(steps: Steps, last: np.ndarray) -> bool:
    """Whether the flags on these steps seem to reset nothing, as when they just end a rollout."""
    usual, long_change = (_median(steps[name]) for name in ("change", "long_change"))
    if max(_median(steps["change"][rows]) for rows in (last, last + 1)) > 1.5 * usual:
        return False
    # No jump proves that only if observations drift slowly, so that a reset would have shown.
    is_smooth = not usual >= long_change / 2
    # A time limit would have given the episodes one length.
    lengths = steps["elapsed"][last]
    is_no_limit = not steps["terminated"][last[0]] and np.mean(lengths == _median(lengths)) < 0.8
    return bool(is_smooth or is_no_limit)


def _median(values: np.ndarray) -> float:
    finite = values[np.isfinite(values)]
    return float(np.median(finite)) if len(finite) else np.nan
