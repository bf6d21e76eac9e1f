"""Compares each row's next observation with the following row's observation.

The two should be equal within an episode, and differ at its end. A jump is a row where they differ
although no flag ends the episode. A repeat is a row where they are equal although a flag ends it.
"""

import jax
import numpy as np
from jax import Array

from jaxreplay._src.base.pytrees import PyTree
from jaxreplay._src.datasets.blocks import block_rows, join, read, take, with_progress
from jaxreplay._src.datasets.keys import Fields, row_shapes
from jaxreplay._src.episodes.continuity import continues
from jaxreplay._src.inputs.step import Step

_ROWS_PER_COMPARISON = 256
_FEW_JUMPS = 8


def jumps_and_repeats(fields: Fields, steps: Step) -> tuple[np.ndarray, np.ndarray]:
    """Two flags per row. The last row has no following one, so it is neither."""
    jumps, repeats = np.zeros((2, fields.num_rows), bool)
    if steps.next_obs is None:
        return jumps, repeats
    if (shapes := row_shapes(steps.next_obs)) != row_shapes(steps.obs):
        raise ValueError(
            f"{fields.name('next_observations')} has rows of shape {shapes}, but "
            f"{fields.name('observations')} has {row_shapes(steps.obs)}. They must be the same."
        )
    ends, size = steps.terminated | steps.truncated, block_rows(steps)
    starts, following = range(0, fields.num_rows - 1, size), read(steps.obs, 0, 1)
    for start in with_progress(starts, "Finding episodes", len(starts), fields.from_file):
        stop = min(start + size, fields.num_rows - 1)
        # A compressed file cannot seek back, so the row that two blocks share is kept.
        window = join([take(following, slice(-1, None)), read(steps.obs, start + 1, stop + 1)])
        obs, following = read(window, 0, -1), read(window, 1, size + 1)
        next_obs = read(steps.next_obs, start, stop)
        jumps[start:stop] = rows_differ(next_obs, following, among=~ends[start:stop])
        if (last := np.flatnonzero(ends[start:stop])).size:
            repeats[start + last] = find_repeats(*take((obs, next_obs, following), last))
    return jumps, repeats


def find_repeats(obs: PyTree, next_obs: PyTree, following: PyTree) -> np.ndarray:
    """Where `next_obs` is `following`, unless the observation did not change at all."""
    return rows_differ(next_obs, obs, among=~rows_differ(next_obs, following))


def infer_timeouts(fields: Fields, steps: Step, jumps: np.ndarray) -> np.ndarray:
    """Reads each jump as a time-out. Misaligned arrays jump in most rows, so that is an error."""
    count, unflagged = jumps.sum(), (~(steps.terminated | steps.truncated)[:-1]).sum()
    if count > max(unflagged / 2, _FEW_JUMPS):
        raise ValueError(
            f"{count:,} of {fields.num_rows:,} rows of {fields.name('next_observations')} are not "
            f"the following row of {fields.name('observations')}. Check that both are aligned and "
            "scaled alike. If so, add 'timeouts': ones for shuffled rows, or else a flag on the "
            "last row of each episode that did not terminate."
        )
    return steps.truncated | jumps


def refuse_jumps(fields: Fields, jumps: np.ndarray, remedy: str) -> None:
    if (rows := np.flatnonzero(jumps)).size:
        raise ValueError(
            f"Row {rows[0]} of {fields.name('next_observations')} is not row {rows[0] + 1} of "
            f"{fields.name('observations')}, yet no flag ends an episode there ({rows.size:,} "
            f"such row(s) in all). Check that both are aligned and scaled alike. {remedy}"
        )


def rows_differ(a: PyTree, b: PyTree, among: np.ndarray | bool = True) -> np.ndarray:
    """Which of the rows `among` differ by more than the rounding that `add` tolerates.

    That test is compiled and costs more than `!=`, so only the unequal rows are put to it.
    """
    a = jax.tree.map(lambda x, y: x.astype(y.dtype, copy=False), a, b)
    unequal = jax.tree.map(lambda x, y: (x != y).reshape(len(x), -1).any(1), a, b)
    differ = np.asarray(among & np.any(jax.tree.leaves(unequal), axis=0))
    suspects = np.flatnonzero(differ)
    for start in range(0, len(suspects), _ROWS_PER_COMPARISON):
        rows = np.resize(suspects[start : start + _ROWS_PER_COMPARISON], _ROWS_PER_COMPARISON)
        differ[rows] = ~np.asarray(
            _equal_up_to_rounding(take(a, rows), take(b, rows), differ[rows])
        )
    return differ


@jax.jit
def _equal_up_to_rounding(a: PyTree, b: PyTree, among: Array) -> Array:
    return continues(lambda: a, b, among)
