"""Finds final observations that really are the next episode's first.

Many datasets make `next_observations` by shifting `observations` one row. Each episode then seems
to end on the observation after the reset, which `jumps.py` calls a repeat. Nothing bootstraps from
a termination, so there it is safe to discard that observation. A time-out would lose a transition,
and the env may just have gone on, so there the caller must decide.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxreplay._src.datasets.blocks import join, read
from jaxreplay._src.datasets.jumps import find_repeats, rows_differ
from jaxreplay._src.datasets.rows import PartNumber, Rows, first_rows
from jaxreplay._src.inputs.step import Step

_NEARLY_ALL = 0.9
_MAX_CHANCE_REPEATS = 3


class Part(NamedTuple):
    """A part's rows, and three flags per row.

    Attributes:
        repeats: The repeats within the part.
        terminations: The terminations that a reset may have followed.
        timeouts: The time-outs that the data itself flags.
    """

    rows: Rows
    repeats: np.ndarray
    terminations: np.ndarray
    timeouts: np.ndarray


def without_reset_observations(
    name: str, parts: Mapping[PartNumber, Part], *, trust: bool, has_next_key: bool = True
) -> dict[PartNumber, Rows]:
    """Each part's rows, in which terminations that repeat now lack their next observation.

    Args:
        name: What errors call the dataset.
        parts: In the caller's order, since each one's last row is compared with the next's first.
        trust: Returns the rows as they are.
        has_next_key: False if final observations come from episodes with T + 1 observations.
    """
    result = {i: part.rows for i, part in parts.items()}
    parts = {i: p for i, p in parts.items() if p.rows.steps.next_obs is not None and p.repeats.size}
    if trust or not parts:
        return result
    steps = [part.rows.steps for part in parts.values()]
    across = _repeats_across(steps)
    # T + 1 observations are seldom made by shifting, so only a consistent pattern counts there.
    if not (has_next_key or (_nearly_all(across) and len(across) > _MAX_CHANCE_REPEATS)):
        return result

    repeats, terminations, timeouts = join(part[1:] for part in parts.values())
    bounds = np.cumsum([0, *(len(part.repeats) for part in parts.values())])
    repeats[bounds[1:-1] - 1] = across
    # Time-outs in every row declare the rows independent. They stand for no reset.
    timeouts &= ~first_rows(join(s.terminated | s.truncated for s in steps))
    resets, spans = repeats & terminations, list(itertools.pairwise(bounds))
    # One file may be shifted and the others not, so judge each part, and then all together.
    for start, stop in [*spans, (0, bounds[-1])]:
        rows = slice(start, stop - 1)
        repeated = repeats[rows][timeouts[rows]]
        if _nearly_all(repeated) and not _may_be_chance(
            steps, bounds, start + np.flatnonzero(repeats[rows])
        ):
            raise ValueError(
                f"In {name}, {repeated.sum():,} of {repeated.size:,} episodes that time out end on "
                "the observation that starts the next one. If the env was reset there, that is no "
                "final observation: remove 'next_observations', or the last of an episode's T + 1 "
                "'observations'. If the env went on, pass trust_final_observations=True."
            )
        # The reset after the last row may be in no part, so that row is judged by the others.
        resets[stop - 1] |= terminations[stop - 1] & _nearly_all(repeats[rows][terminations[rows]])
    for i, (start, stop) in zip(parts, spans, strict=True):
        result[i] = result[i].without_next_obs(resets[start:stop])
    return result


def _repeats_across(parts: Sequence[Step]) -> np.ndarray:
    """For each part but the last, whether it ends on the next part's first observation."""
    if len(parts) < 2:
        return np.zeros(0, bool)
    last = (read((s.obs, s.next_obs), len(s.reward) - 1, len(s.reward)) for s in parts[:-1])
    obs, next_obs = join(last)
    return find_repeats(obs, next_obs, join(read(s.obs, 0, 1) for s in parts[1:]))


def _may_be_chance(parts: Sequence[Step], bounds: np.ndarray, repeats: np.ndarray) -> bool:
    """A few episodes may well end on a start state, if states are discrete or the start is fixed.

    `repeats` and `bounds`, where the parts start, are row numbers that count through all parts.
    """
    if len(repeats) > _MAX_CHANCE_REPEATS:
        return False
    start = read(parts[0].obs, 0, 1)
    if all(leaf.dtype.kind in "biu" for leaf in jax.tree.leaves(start)):
        return True
    owners = np.searchsorted(bounds, repeats, side="right") - 1
    return not any(
        rows_differ(read(parts[i].next_obs, row, row + 1), start).any()
        for i, row in zip(owners, repeats - bounds[owners], strict=True)
    )


def _nearly_all(flags: np.ndarray) -> bool:
    return bool(flags.sum() > _NEARLY_ALL * flags.size)
