"""Turns rows into transitions, for every format, once it is known where episodes end."""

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

PartNumber = int | None
"""A part's position in the caller's list, or None if the caller passed no list."""


class SkippedRowsWarning(UserWarning):
    """Some rows were not imported as transitions, since the data lacks their next observation.

    Such a row ends an episode without terminating it, so a learner would bootstrap from the missing
    observation. The row's own observation becomes the final one of its episode instead.

    Attributes:
        rows: The row numbers, or for a list of episodes or envs `(position, row)` pairs.

    Examples:
        >>> import warnings
        >>> from jaxreplay.datasets import from_d4rl
        >>> data = {"obs": [0, 1, 2], "action": [1, 0, 1], "reward": [0, 1, 0]}
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     state = from_d4rl(data | {"terminals": [0, 0, 0], "timeouts": [0, 0, 1]})
        >>> caught[0].message.rows
        [2]
    """

    rows: Sequence[Any] = ()


@dataclasses.dataclass(frozen=True)
class Rows:
    """Consecutive rows, of which the last ends an episode.

    Attributes:
        steps: An entry per row. If `next_obs` is None, the following row's `obs` stands for it.
        lacks_next_obs: The rows whose next observation is not in the data.
        observation_only: The rows that the format uses only to hold a final observation, as RLDS
            and OGBench do. Their action and reward are padding.
    """

    steps: Step
    lacks_next_obs: np.ndarray
    observation_only: np.ndarray | bool

    @classmethod
    def of(
        cls,
        steps: Step,
        lacks_next_obs: np.ndarray | None = None,
        observation_only: np.ndarray | bool = False,
    ) -> Rows:
        """Closes the last episode, and moves each truncation off a row that will be skipped.

        By default, every episode's last row lacks its next observation if `next_obs` is None.
        """
        is_last = np.arange(len(steps.terminated)) == len(steps.terminated) - 1
        truncated = steps.truncated | (is_last & ~steps.terminated)
        if lacks_next_obs is None:
            lacks_next_obs = (steps.terminated | truncated) & (steps.next_obs is None)
        truncated[:-1] |= (lacks_next_obs & ~steps.terminated)[1:] & ~steps.terminated[:-1]
        return cls(
            dataclasses.replace(steps, truncated=truncated), lacks_next_obs, observation_only
        )

    def without_next_obs(self, terminations: np.ndarray) -> Rows:
        return dataclasses.replace(self, lacks_next_obs=self.lacks_next_obs | terminations)

    @functools.cached_property
    def skipped(self) -> np.ndarray:
        """The rows that give no transition. Nothing bootstraps from a termination, so it stays."""
        return self.lacks_next_obs & ~self.steps.terminated

    @property
    def skipped_steps(self) -> np.ndarray:
        """The skipped rows whose action and reward were real, which the caller is warned of."""
        return self.skipped & np.logical_not(self.observation_only)

    @property
    def episode_lengths(self) -> np.ndarray:
        ends = (self.steps.terminated | self.steps.truncated)[~self.skipped]
        return np.diff(np.flatnonzero(ends), prepend=-1)

    def transitions(self) -> Iterator[Step]:
        """The transitions in blocks. A compressed file cannot seek, so it reads front to back."""
        size, obs = block_rows(self.steps), self.steps.obs
        if self.steps.next_obs is not None:
            for start in range(0, len(self.skipped), size):
                steps = read(self.steps, start, start + size)
                yield _repeat_obs(steps, self.lacks_next_obs[start : start + size])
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
                next_obs=take(window, row + ~self.lacks_next_obs[start + row]),
            )


def first_rows(ends: np.ndarray) -> np.ndarray:
    """The rows that start an episode, given those that end one."""
    return np.append(True, ends)[:-1]


def _repeat_obs(steps: Step, rows: np.ndarray) -> Step:
    """`steps` with `next_obs` replaced by `obs` where `rows` is true."""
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
