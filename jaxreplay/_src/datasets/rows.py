"""From a dataset's rows to transitions. Every format ends up here."""

import dataclasses
import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxreplay._src.base.pytrees import PyTree
from jaxreplay._src.datasets.blocks import block_rows, join, read, take
from jaxreplay._src.inputs.step import Step


class SkippedRowsWarning(UserWarning):
    """Some rows are no transitions, since the data lacks their next observation.

    Attributes:
        rows: Their numbers, or for a list of episodes or envs their `(position, row)` pairs.
    """

    rows: Sequence[Any] = ()


@dataclasses.dataclass(frozen=True)
class Rows:
    """Consecutive rows, of which the last ends an episode.

    Attributes:
        steps: Leaves that can be sliced by row. With `next_obs=None`, the following row has it.
        no_successor: The rows whose next observation is not in the data.
        final: The rows that the format means as only a final observation.
    """

    steps: Step
    no_successor: np.ndarray
    final: np.ndarray | bool

    @classmethod
    def of(
        cls, steps: Step, no_successor: np.ndarray | None = None, final: np.ndarray | bool = False
    ) -> "Rows":
        """By default, an episode's last row has a successor only if `next_obs` is given."""
        is_last = np.arange(len(steps.terminated)) == len(steps.terminated) - 1
        truncated = steps.truncated | (is_last & ~steps.terminated)
        if no_successor is None:
            no_successor = (steps.terminated | truncated) & (steps.next_obs is None)
        truncated[:-1] |= (no_successor & ~steps.terminated)[1:] & ~steps.terminated[:-1]
        return cls(dataclasses.replace(steps, truncated=truncated), no_successor, final)

    def without_successors(self, terminations: np.ndarray) -> "Rows":
        return dataclasses.replace(self, no_successor=self.no_successor | terminations)

    @functools.cached_property
    def skipped(self) -> np.ndarray:
        """A termination needs no successor, since nothing bootstraps from it."""
        return self.no_successor & ~self.steps.terminated

    @property
    def lost(self) -> np.ndarray:
        """The skipped rows that had an action and a reward."""
        return self.skipped & np.logical_not(self.final)

    @property
    def episode_lengths(self) -> np.ndarray:
        ends = (self.steps.terminated | self.steps.truncated)[~self.skipped]
        return np.diff(np.flatnonzero(ends), prepend=-1)

    def transitions(self) -> Iterator[Step]:
        """Reads each array once, from front to back."""
        size, obs = block_rows(self.steps), self.steps.obs
        if self.steps.next_obs is not None:
            for start in range(0, len(self.skipped), size):
                steps = read(self.steps, start, start + size)
                yield _stay(steps, self.no_successor[start : start + size])
            return
        others, following = dataclasses.replace(self.steps, obs=None), read(obs, 0, 1)
        for start in range(0, len(self.skipped), size):
            stop = start + size
            window: PyTree = join([following, read(obs, start + 1, stop + 1)])
            following = read(window, size, size + 1)
            row = np.flatnonzero(~self.skipped[start:stop])
            yield dataclasses.replace(
                take(read(others, start, stop), row),
                obs=take(window, row),
                next_obs=take(window, row + ~self.no_successor[start + row]),
            )


def _stay(steps: Step, rows: np.ndarray) -> Step:
    """In these rows, the observation stands in for the next one."""
    if not rows.any():
        return steps
    next_obs = jax.tree.map(lambda a, b: np.where(rows, a.T, b.T).T, steps.obs, steps.next_obs)
    return dataclasses.replace(steps, next_obs=next_obs)


def report_skipped(rows: Sequence[Any]) -> None:
    if rows:
        shown = ", ".join(map(str, rows[:5])) + (", ..." if len(rows) > 5 else "")
        warning = SkippedRowsWarning(
            f"{len(rows):,} row(s) end an episode without terminating it, and the data lacks their "
            f"next observation: {shown}. Each only supplies the final observation of the step "
            "before it. To import their actions and rewards too, add the 'next_observations' "
            "that the env returned."
        )
        warning.rows = rows
        warnings.warn(warning, stacklevel=4)  # Past fill_rows and the importer.
