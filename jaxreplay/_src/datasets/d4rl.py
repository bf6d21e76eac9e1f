"""Flat arrays with a row for each step, as D4RL has them."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Unpack

import numpy as np

from jaxreplay._src.base.arguments import positive_int
from jaxreplay._src.base.pytrees import PyTree
from jaxreplay._src.datasets.alignment import dummy_row_signs, refuse_dummy_rows, to_rows
from jaxreplay._src.datasets.filling import StateOptions, fill_rows
from jaxreplay._src.datasets.jumps import infer_timeouts, jumps_and_repeats, refuse_jumps
from jaxreplay._src.datasets.keys import Fields, check_row_shapes, extra_keys
from jaxreplay._src.datasets.markers import marked_rows, marked_timeouts, refuse_other_ends
from jaxreplay._src.datasets.resets import Part, without_reset_observations
from jaxreplay._src.datasets.sources import Source, open_hdf5, open_sources
from jaxreplay._src.datasets.terminations import TerminationReader, is_rlds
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
    """Imports flat arrays, in which episodes lie end to end with a row per step, as in D4RL.

    Args:
        data: A mapping or an HDF5 file with `observations`, `actions`, `rewards` and `terminals`,
            and with `timeouts`, `next_observations` or both. Or a list of these, such as one per
            env; no episode goes on from one into the next.
        max_episode_steps: The env's time limit, in place of `timeouts`.
        extras: Further keys to keep, such as `"infos/qpos"`. They become a dict in `Step.extras`.
        default_reward: The reward of every step, if the data has no rewards.
        trust_final_observations: Keeps an episode's final observation even if the next episode
            starts with it, which otherwise is taken as a sign that it came from a reset.
        **options: `spare_capacity`, the number of online transitions that fit before an imported
            one is evicted (0 by default); and `num_envs`, `priority`, `mean_episode_length`,
            `sharding` and `device`, as for `jaxreplay.init`. Each env gets whole episodes.

    Returns:
        A state that holds the data's transitions, with every episode closed.

    Warns:
        SkippedRowsWarning: If rows time out, and there are no `next_observations`.

    Examples:
        >>> import jaxreplay as jrp
        >>> data = {"obs": [0, 1], "action": [1, 0], "reward": [0, 1], "terminals": [0, 1]}
        >>> int(jrp.size(from_d4rl(data, max_episode_steps=1000)))
        2
    """
    keys, shapes = extra_keys(extras), dict[str, PyTree]()
    terminations = TerminationReader(keys)
    with open_sources(data, open_hdf5) as sources:
        parts, signs = {}, []
        for i, fields in sources.items():
            terminated = terminations.read(fields)
            parts[i] = part = _part(fields, terminated, max_episode_steps, keys, default_reward)
            check_row_shapes(fields, part.rows.steps, shapes)
            if fields.num_rows:
                signs.append(dummy_row_signs(fields, part.rows))
        refuse_dummy_rows("data", signs)
        rows = without_reset_observations("data", parts, trust=trust_final_observations)
        return fill_rows(rows, options, any(fields.from_file for fields in sources.values()))


def _part(
    fields: Fields,
    terminated: np.ndarray,
    limit: int | None,
    extras: tuple[str, ...],
    default_reward: float | None,
) -> Part:
    marked = marked_rows(fields, terminated)
    timeouts = _given_timeouts(fields, terminated, limit)
    steps = Step(
        obs=fields.tree("observations"),
        action=fields.tree("actions"),
        reward=fields.rewards(default_reward),
        next_obs=fields.next_observations(),
        terminated=terminated,
        truncated=marked_timeouts(fields, terminated, marked) if timeouts is None else timeouts,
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
    # A time-out inferred from a jump cannot be a repeat, so it is no evidence on resets.
    return Part(to_rows(fields, steps), repeats, terminated, steps.truncated & ~jumps & ~terminated)


def _given_timeouts(fields: Fields, terminated: np.ndarray, limit: int | None) -> np.ndarray | None:
    """From the key `timeouts` or the time limit. None if the caller gave neither."""
    if "timeouts" in fields:
        if limit is not None:
            raise ValueError(
                f"{fields.name('timeouts')} already marks time-outs. Leave out max_episode_steps."
            )
        return fields.flags("timeouts")
    if limit is None:
        return None
    row = np.arange(fields.num_rows)
    after_termination = np.maximum.accumulate(np.where(terminated, row + 1, 0))
    rows_so_far = row + 1 - np.concatenate([[0], after_termination])[:-1]
    # In RLDS the final observation has a row of its own, so a full episode is one row longer.
    return rows_so_far % (positive_int("max_episode_steps", limit) + is_rlds(fields)) == 0
