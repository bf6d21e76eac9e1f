"""Where `next_observations` and the flags disagree on whether an episode goes on.

A jump is a next observation that is not the following row's observation, although no flag ends the
episode. A repeat is the opposite: a flag ends the episode, yet its last observation is the next
episode's first.
"""

import jax
import numpy as np
from jax import Array

from jaxreplay._src.base.pytrees import PyTree
from jaxreplay._src.datasets.blocks import block_rows, join, read, take, with_progress
from jaxreplay._src.datasets.fields import Fields
from jaxreplay._src.episodes.continuity import continues
from jaxreplay._src.inputs.step import Step

_ROWS_PER_COMPARISON = 256
_FEW_JUMPS = 8
_NEARLY_ALL = 0.9


def jumps_and_repeats(fields: Fields, steps: Step) -> tuple[np.ndarray, np.ndarray]:
    jumps, repeats = np.zeros((2, fields.rows), bool)
    if steps.next_obs is None:
        return jumps, repeats
    if (shapes := row_shapes(steps.next_obs)) != row_shapes(steps.obs):
        raise ValueError(
            f"{fields.name('next_observations')} has rows of shape {shapes}, but "
            f"{fields.name('observations')} has {row_shapes(steps.obs)}. They must be the same."
        )
    ends, size = steps.terminated | steps.truncated, block_rows(steps)
    starts, following = range(0, fields.rows - 1, size), read(steps.obs, 0, 1)
    for start in with_progress(starts, "Finding episodes", len(starts), fields.from_file):
        stop = min(start + size, fields.rows - 1)
        # The row that two blocks share is carried over, since a compressed file cannot go back.
        window = join([take(following, slice(-1, None)), read(steps.obs, start + 1, stop + 1)])
        obs, following = read(window, 0, -1), read(window, 1, size + 1)
        next_obs = read(steps.next_obs, start, stop)
        jumps[start:stop] = _differ(next_obs, following, among=~ends[start:stop])
        if (last := np.flatnonzero(ends[start:stop])).size:
            repeats[start + last] = find_repeats(*take((obs, next_obs, following), last))
    return jumps, repeats


def find_repeats(obs: PyTree, next_obs: PyTree, following: PyTree) -> np.ndarray:
    """An observation that stays the same across an episode's end is no sign of a reset."""
    return _differ(next_obs, obs, among=~_differ(next_obs, following))


def infer_timeouts(fields: Fields, steps: Step, jumps: np.ndarray) -> np.ndarray:
    """Adds the jumps, unless they are so many that the two arrays may just not belong together."""
    count, unflagged = jumps.sum(), (~(steps.terminated | steps.truncated)[:-1]).sum()
    if count > max(unflagged / 2, _FEW_JUMPS):
        raise ValueError(
            f"{count:,} of {fields.rows:,} rows of {fields.name('next_observations')} are not the "
            f"following row of {fields.name('observations')}. Check that both are aligned and "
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


def find_resets(
    name: str, repeats: np.ndarray, terminated: np.ndarray, truncated: np.ndarray
) -> np.ndarray:
    """The terminations whose next observation is taken to come from the reset after them.

    Nothing bootstraps from a termination, so it is safe to doubt its next observation. After a
    time-out, that would cost a transition.
    """
    if nearly_all(timeouts := repeats[:-1][(truncated & ~terminated)[:-1]]):
        raise ValueError(
            f"In {name}, {timeouts.sum():,} of {timeouts.size:,} episodes that time out end on the "
            "observation that starts the next one. If the env was reset there, that is no final "
            "observation: remove 'next_observations', or the last of an episode's T + 1 "
            "'observations'. If the env went on, pass trust_final_observations=True."
        )
    resets = repeats & terminated
    # No row follows the last one, so it is judged by the others.
    resets[-1:] = terminated[-1:] & nearly_all(repeats[:-1][terminated[:-1]])
    return resets


def nearly_all(flags: np.ndarray) -> bool:
    return bool(flags.sum() > _NEARLY_ALL * flags.size)


def row_shapes(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: list(leaf.shape[1:]), tree)


def _differ(a: PyTree, b: PyTree, among: np.ndarray | bool = True) -> np.ndarray:
    """By the store's own rule on rounding, which only the rare unequal rows need."""
    a = jax.tree.map(lambda x, y: x.astype(y.dtype, copy=False), a, b)
    unequal = jax.tree.map(lambda x, y: (x != y).reshape(len(x), -1).any(1), a, b)
    differ = np.asarray(among & np.any(jax.tree.leaves(unequal), axis=0))
    suspects = np.flatnonzero(differ)
    for start in range(0, len(suspects), _ROWS_PER_COMPARISON):
        rows = np.resize(suspects[start : start + _ROWS_PER_COMPARISON], _ROWS_PER_COMPARISON)
        differ[rows] = ~np.asarray(_match(take(a, rows), take(b, rows), differ[rows]))
    return differ


@jax.jit
def _match(a: PyTree, b: PyTree, among: Array) -> Array:
    return continues(lambda: a, b, among)
