"""Which observation a row's action and reward belong to.

Usually the action is taken at its row's observation, and the reward and flags are its outcome. RLDS
does the same, but puts the flags on an extra row that holds only the final observation. ExORL,
DrQ-v2 and Dreamer store each action and reward with the observation that they led to, after a dummy
first row. Their keys do not show that, so it is recognized by the values, and refused.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxreplay._src.base.pytrees import PyTree
from jaxreplay._src.datasets.blocks import read
from jaxreplay._src.datasets.keys import Fields
from jaxreplay._src.datasets.rows import Rows, first_rows
from jaxreplay._src.datasets.terminations import (
    DISCOUNTS,
    DUMMY_ROW_MESSAGE,
    RLDS_FLAGS,
    has_rlds_flags,
    is_rlds,
    terminations_by_key,
)
from jaxreplay._src.inputs.step import Step


class DummyRowSigns(NamedTuple):
    """What one part shows of a dummy first row. All are false if its keys rule one out."""

    dm_env_starts_with_zeros: bool = False
    rlds_starts_with_zeros: bool = False
    last_row_has_action: bool = False


def dummy_row_signs(fields: Fields, rows: Rows) -> DummyRowSigns:
    has_dm_env_keys = any(fields.raw(k).ndim for k in fields.present((*DISCOUNTS, "step_type")))
    if not (has_rlds_flags(fields) or (has_dm_env_keys and fields.lacks_final_observations)):
        return DummyRowSigns()
    last, first = rows.lacks_next_obs, first_rows(rows.lacks_next_obs)
    if "is_first" in fields:  # A file may start in the middle of an episode.
        first[:1] = fields.raw("is_first")[:1].any()
    has_action = _is_nonzero(read(rows.steps.action, 0, fields.num_rows))
    no_first_action = first.any() and not has_action[first].any()
    no_first_reward = not _is_nonzero(rows.steps.reward)[first].any()
    return DummyRowSigns(
        bool(has_dm_env_keys and not is_rlds(fields) and no_first_action),
        has_rlds_flags(fields) and no_first_reward and not has_action[first].any(),
        bool(first.any() and has_action[last].any()),
    )


def refuse_dummy_rows(name: str, parts: Sequence[DummyRowSigns]) -> None:
    """One episode may start with zeros by chance, so this raises only if all of them do."""
    if parts and all(part.dm_env_starts_with_zeros for part in parts):
        raise ValueError(DUMMY_ROW_MESSAGE.format(name))
    if all(part.rlds_starts_with_zeros for part in parts) and any(
        part.last_row_has_action for part in parts
    ):
        raise ValueError(
            f"In {name}, every episode starts with an action and a reward of 0, and there are "
            "actions in last rows, which in RLDS hold only the final observation. If each action "
            "and reward led to its row's observation, as in Dreamer, shift both with "
            "numpy.roll(x, -1, 0). If each action was taken at its row's observation, set the "
            "action in each episode's last row to 0."
        )


def to_rows(fields: Fields, steps: Step) -> Rows:
    """`Rows.of`, after moving RLDS's flags from each final observation to the step before it."""
    if not is_rlds(fields):
        return Rows.of(steps)
    last = steps.terminated | steps.truncated
    last[-1:] = True
    rewarded = _is_nonzero(steps.reward)
    if "rewards" in fields and rewarded[last].any() and not rewarded[first_rows(last)].any():
        raise ValueError(
            f"{fields.name('rewards')} has a reward in an episode's last row, which in RLDS holds "
            "only the final observation. If each reward came with its row's observation, shift "
            "them with numpy.roll(rewards, -1, 0), and likewise the actions if each led to its "
            "row. If that reward means nothing, set it to 0."
        )
    terminated = np.append(steps.terminated[1:], False)
    for flags in terminations_by_key(fields, ()).values():
        terminated |= flags
    observation_only = np.any([fields.flags(key) for key in fields.present(RLDS_FLAGS)], axis=0)
    steps = dataclasses.replace(steps, terminated=terminated & ~last, truncated=last)
    return Rows.of(steps, last, observation_only)


def _is_nonzero(tree: PyTree) -> np.ndarray:
    """A flag per row. Loggers pad with NaN as well as with 0, so NaN counts as 0."""
    leaves = [np.nan_to_num(x).any(tuple(range(1, x.ndim))) for x in jax.tree.leaves(tree)]
    return np.asarray(np.any(leaves, axis=0))
