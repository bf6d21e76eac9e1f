"""Where `next_observations` shows an episode's end that no flag marks."""

import jax
import numpy as np
from jax import Array

from jaxreplay.datasets.blocks import block_rows, read, take, with_progress
from jaxreplay.datasets.fields import Fields
from jaxreplay.episodes.continuity import continues
from jaxreplay.pytrees import PyTree
from jaxreplay.step import Step

_ROWS_PER_COMPARISON = 256
_FEW_JUMPS = 8


def infer_timeouts(fields: Fields, steps: Step) -> np.ndarray:
    """The jumps, unless they are so many that the two arrays may just not belong together."""
    jumps = _find_jumps(fields, steps)
    count, unflagged = jumps.sum(), (~steps.terminated[:-1]).sum()
    if count > max(unflagged / 2, _FEW_JUMPS):
        raise ValueError(
            f"{count:,} of {fields.rows:,} rows of {fields.name('next_observations')} are not the "
            f"following row of {fields.name('observations')}. Check that both are aligned and "
            "scaled alike. If so, add 'timeouts': ones for shuffled rows, or else a flag on the "
            "last row of each episode that did not terminate."
        )
    return jumps


def refuse_jumps(fields: Fields, steps: Step, remedy: str) -> None:
    if (jumps := np.flatnonzero(_find_jumps(fields, steps))).size:
        raise ValueError(
            f"Row {jumps[0]} of {fields.name('next_observations')} is not row {jumps[0] + 1} of "
            f"{fields.name('observations')}, yet no flag ends an episode there ({jumps.size:,} "
            f"such row(s) in all). Check that both are aligned and scaled alike. {remedy}"
        )


def row_shapes(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: list(leaf.shape[1:]), tree)


def _find_jumps(fields: Fields, steps: Step) -> np.ndarray:
    """The unflagged rows whose next observation is not the following row's observation."""
    jumps = np.zeros(fields.rows, bool)
    if steps.next_obs is None:
        return jumps
    if (shapes := row_shapes(steps.next_obs)) != row_shapes(steps.obs):
        raise ValueError(
            f"{fields.name('next_observations')} has rows of shape {shapes}, but "
            f"{fields.name('observations')} has {row_shapes(steps.obs)}. They must be the same."
        )
    unflagged, size = ~(steps.terminated | steps.truncated), block_rows(steps)
    starts = range(0, fields.rows - 1, size)
    for start in with_progress(starts, "Finding episodes", len(starts)):
        stop = min(start + size, fields.rows - 1)
        arrived, left = read(steps.next_obs, start, stop), read(steps.obs, start + 1, stop + 1)
        jumps[start:stop] = _differ(arrived, left, among=unflagged[start:stop])
    return jumps


def _differ(a: PyTree, b: PyTree, among: np.ndarray) -> np.ndarray:
    """By the store's own rule on rounding, which only the rare unequal rows need."""
    a = jax.tree.map(lambda x, y: x.astype(y.dtype, copy=False), a, b)
    unequal = jax.tree.map(lambda x, y: (x != y).reshape(len(x), -1).any(1), a, b)
    differ = among & np.any(jax.tree.leaves(unequal), axis=0)
    suspects = np.flatnonzero(differ)
    for start in range(0, len(suspects), _ROWS_PER_COMPARISON):
        rows = np.resize(suspects[start : start + _ROWS_PER_COMPARISON], _ROWS_PER_COMPARISON)
        differ[rows] = ~np.asarray(_match(take(a, rows), take(b, rows), differ[rows]))
    return differ


@jax.jit
def _match(a: PyTree, b: PyTree, among: Array) -> Array:
    return continues(lambda: a, b, among)
