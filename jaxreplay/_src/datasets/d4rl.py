"""Flat arrays with a row for each step, as D4RL has them."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Unpack

import numpy as np

from jaxreplay._src.base.arguments import positive_int
from jaxreplay._src.datasets.fields import Fields, extra_keys
from jaxreplay._src.datasets.filling import StateOptions, fill_rows
from jaxreplay._src.datasets.jumps import (
    find_resets,
    infer_timeouts,
    jumps_and_repeats,
    refuse_jumps,
)
from jaxreplay._src.datasets.layouts import (
    dummy_row_error,
    has_dummy_rows,
    is_rlds,
    terminations,
    to_rows,
)
from jaxreplay._src.datasets.markers import DONES, marked_rows, refuse_other_ends
from jaxreplay._src.datasets.rows import Rows
from jaxreplay._src.datasets.sources import Source, open_hdf5, open_sources
from jaxreplay._src.episodes.state import State
from jaxreplay._src.inputs.step import Step


def from_d4rl(
    data: Source | Sequence[Source],
    *,
    max_episode_steps: int | None = None,
    extras: Iterable[str] = (),
    default_reward: float | None = None,
    trust_final_observations: bool = False,
    **options: Unpack[StateOptions],
) -> State:
    """Imports flat arrays.

    Args:
        data: A mapping or an HDF5 file with `observations`, `actions`, `rewards` and `terminals`,
            and with `timeouts`, `next_observations` or both. Or a list of these, such as one for
            each env; no episode goes on from one into the next.
        max_episode_steps: The env's time limit, in place of `timeouts`.
        extras: Further keys to keep, such as `"infos/qpos"`. They become a dict in `Step.extras`.
        default_reward: The reward of every step, if the data has no rewards.
        trust_final_observations: Keeps an episode's final observation even if the next episode
            starts with it, which otherwise is taken as a sign that it came from a reset.
        options: `spare_capacity`, and those of `init`. See `jaxreplay.datasets`.

    Returns:
        A state that holds the data's transitions, with every episode closed.

    Warns:
        SkippedRowsWarning: If rows time out, and there are no `next_observations`.

    >>> import jaxreplay as jrp
    >>> data = {"obs": [0, 1], "action": [1, 0], "reward": [0, 1], "terminals": [0, 1]}
    >>> int(jrp.size(from_d4rl(data, max_episode_steps=1000)))
    2
    """
    keys = extra_keys(extras)
    with open_sources(data, open_hdf5) as sources:
        parts = {
            i: _rows(fields, max_episode_steps, keys, default_reward, trust_final_observations)
            for i, fields in sources.items()
        }
        return fill_rows(parts, options, any(fields.from_file for fields in sources.values()))


def _rows(
    fields: Fields, limit: int | None, extras: tuple[str, ...], reward: float | None, trust: bool
) -> Rows:
    terminated = terminations(fields, extras)
    marked = marked_rows(fields, terminated)
    timeouts = _timeouts(fields, terminated, limit)
    steps = Step(
        obs=fields.tree("observations"),
        action=fields.tree("actions"),
        reward=fields.rewards(reward),
        next_obs=fields.next_observations(),
        terminated=terminated,
        truncated=_marked_timeouts(fields, terminated, marked) if timeouts is None else timeouts,
        extras={key: fields.tree(key) for key in extras} or None,
    )
    jumps, repeats = jumps_and_repeats(fields, steps)
    if timeouts is None:
        steps = dataclasses.replace(steps, truncated=infer_timeouts(fields, steps, jumps))
    else:
        given = "'timeouts'" if limit is None else "max_episode_steps"
        refuse_other_ends(fields, marked, terminated | timeouts, f"leave out {given}")
        refuse_jumps(
            fields,
            jumps,
            f"For shuffled rows, use 'timeouts' of ones. If they are in order, leave out {given} "
            "to end an episode at every such row.",
        )
    rows = to_rows(fields, steps)
    if has_dummy_rows(fields, rows):
        raise dummy_row_error(fields.title)
    if trust:
        return rows
    # A jump is no repeat, and must not water down the share of those.
    flagged = steps.truncated & ~jumps
    return rows.without_successors(find_resets(fields.title, repeats, terminated, flagged))


def _timeouts(fields: Fields, terminated: np.ndarray, limit: int | None) -> np.ndarray | None:
    if "timeouts" in fields:
        if limit is not None:
            raise ValueError(
                f"{fields.name('timeouts')} already marks time-outs. Leave out max_episode_steps."
            )
        return fields.flags("timeouts")
    if limit is None:
        return None
    row = np.arange(fields.rows)
    after_termination = np.maximum.accumulate(np.where(terminated, row + 1, 0))
    rows_so_far = row + 1 - np.concatenate([[0], after_termination])[:-1]
    # In RLDS, the final observation has a row of its own.
    return rows_so_far % (positive_int("max_episode_steps", limit) + is_rlds(fields)) == 0


def _marked_timeouts(
    fields: Fields, terminated: np.ndarray, marked: dict[str, np.ndarray]
) -> np.ndarray:
    timeouts = np.any([terminated, *marked.values()], axis=0) & ~terminated
    if not (timeouts.any() or marked.keys() - DONES or "next_observations" in fields):
        raise ValueError(
            f"{fields.title} has neither 'timeouts' nor 'next_observations', so an episode that "
            "timed out would be joined to the next. Add 'timeouts', or pass the env's time limit "
            f"as max_episode_steps ({fields.rows + 1} or more if it has none)."
        )
    return timeouts
