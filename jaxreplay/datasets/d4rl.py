"""Flat arrays with a row for each step, as D4RL has them."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np

from jaxreplay.arguments import check_type, positive_int
from jaxreplay.datasets.fields import Fields, extra_keys
from jaxreplay.datasets.filling import fill
from jaxreplay.datasets.jumps import infer_timeouts, refuse_jumps
from jaxreplay.datasets.rows import Rows, report_skipped
from jaxreplay.episodes.state import State
from jaxreplay.optional import require
from jaxreplay.step import Step


def from_d4rl(
    data: Mapping[str, Any] | str | os.PathLike[str],
    *,
    max_episode_steps: int | None = None,
    extras: Iterable[str] = (),
    spare_capacity: int = 0,
    **options: Any,
) -> State:
    """Imports flat arrays. The other arguments are described in `jaxreplay.datasets`.

    Args:
        data: A mapping or an HDF5 file with `observations`, `actions`, `rewards` and `terminals`,
            and with `timeouts`, `next_observations` or both.
        max_episode_steps: The env's time limit, in place of `timeouts`.

    Warns:
        SkippedRowsWarning: If rows time out, and there are no `next_observations`.
    """
    with _open(data) as source:
        rows = _rows(Fields(source, "data"), max_episode_steps, extra_keys(extras))
        report_skipped(np.flatnonzero(rows.skipped).tolist())
        return fill(rows.episode_lengths, rows.transitions(), spare_capacity, **options)


def _open(data: Any) -> Any:
    if not isinstance(data, str | os.PathLike):
        check_type("data", data, Mapping, "Pass a dict of arrays, or an HDF5 file's path.")
        return nullcontext(data)
    try:
        return require("h5py", "datasets").File(os.path.expanduser(data), "r")
    except OSError as error:
        raise type(error)(
            f"{data} must be a whole HDF5 file; for an npz, pass numpy.load(path). h5py: {error}"
        ) from error


def _rows(fields: Fields, max_episode_steps: int | None, extras: tuple[str, ...]) -> Rows:
    terminated = fields.flags("terminals")
    if "masks" in fields and (fields.column("masks").astype(bool) == terminated).any():
        raise ValueError(
            f"{fields.name('masks')} and {fields.name('terminals')} disagree on which rows "
            "bootstrap. Use from_ogbench for OGBench's arrays, or else remove 'masks'."
        )
    timeouts = _timeouts(fields, terminated, max_episode_steps)
    steps = Step(
        obs=fields.tree("observations"),
        action=fields.tree("actions"),
        reward=fields.column("rewards"),
        next_obs=fields.next_observations(),
        terminated=terminated,
        truncated=np.zeros_like(terminated) if timeouts is None else timeouts,
        extras={key: fields.tree(key) for key in extras} or None,
    )
    if timeouts is None:
        return Rows.of(dataclasses.replace(steps, truncated=infer_timeouts(fields, steps)))
    given = "'timeouts'" if max_episode_steps is None else "max_episode_steps"
    refuse_jumps(
        fields,
        steps,
        f"For shuffled rows, use 'timeouts' of ones. If they are in order, leave out {given} to "
        "end an episode at every such row.",
    )
    return Rows.of(steps)


def _timeouts(fields: Fields, terminated: np.ndarray, limit: int | None) -> np.ndarray | None:
    if "timeouts" in fields:
        if limit is not None:
            raise ValueError(
                f"{fields.name('timeouts')} already marks time-outs. Leave out max_episode_steps."
            )
        return fields.flags("timeouts")
    if limit is not None:
        row = np.arange(fields.rows)
        after_termination = np.maximum.accumulate(np.where(terminated, row + 1, 0))
        steps_taken = row + 1 - np.concatenate([[0], after_termination])[:-1]
        return steps_taken % positive_int("max_episode_steps", limit) == 0
    if "next_observations" not in fields:
        raise ValueError(
            "data has neither 'timeouts' nor 'next_observations', so an episode that timed out "
            "would be joined to the next. Add either, or pass the env's time limit as "
            f"max_episode_steps ({fields.rows + 1} or more if it has none)."
        )
    return None
