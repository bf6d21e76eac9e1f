"""Which rows terminate, and which observation a row's action and reward belong to.

Usually a row is a step: the action is taken at the row's observation, and the flags describe the
outcome. RLDS flags one more row, which holds only the final observation. Logs of dm_env's time
steps start with a dummy row, and each action leads to its row's observation.
"""

import dataclasses

import jax
import numpy as np

from jaxreplay._src.datasets.blocks import read
from jaxreplay._src.datasets.fields import Fields
from jaxreplay._src.datasets.rows import Rows
from jaxreplay._src.inputs.step import Step

_STEP_FLAGS = ("terminals", "termination", "terminateds")
_RLDS_FLAGS = ("is_terminal", "is_last")
_DISCOUNTS = ("discount", "discounts")


def is_rlds(fields: Fields) -> bool:
    return _has_rlds_flags(fields) and not fields.among(_STEP_FLAGS)


def terminations(fields: Fields, extras: tuple[str, ...], *, or_last: bool = False) -> np.ndarray:
    """The rows that are flagged as terminal. `or_last` is that of `Fields.flags`."""
    if "valids" in fields:
        raise ValueError(
            f"{fields.name('valids')} marks rows that are no transitions. Use from_ogbench for "
            "OGBench's arrays, or else drop the invalid rows and this key."
        )
    _refuse_varying_discounts(fields, extras)
    if is_rlds(fields):
        has_flags = "is_terminal" in fields
        return fields.flags("is_terminal") if has_flags else np.zeros(fields.rows, bool)
    stated = stated_terminations(fields, _STEP_FLAGS, or_last=or_last)
    flags = [stated[key] for key in stated if key not in (*_DISCOUNTS, "masks")]
    discounts = [stated[key] for key in stated if key in _DISCOUNTS]
    if _has_rlds_flags(fields) and np.any(flags):
        raise ValueError(
            f"{fields.title} has both {fields.among(_STEP_FLAGS)} and {fields.among(_RLDS_FLAGS)}. "
            "If an episode's last row holds only its final observation, as in RLDS, flag "
            "terminations there with 'is_terminal' alone. If that row is a step, remove the latter."
        )
    confirmed = any(np.array_equal(a, b) for a in flags for b in discounts)
    if discounts and _lacks_finals(fields) and not confirmed:
        raise dummy_row_error(fields.title)
    # Next to next_observations a discount may be brax's, which is 0 at time-outs too.
    if not flags and (not discounts or "next_observations" in fields):
        raise fields.missing(
            "terminals",
            "Add it: true where the env terminated, and false where it only timed out or was "
            "stopped. A key such as 'dones' or 'discount' may not tell these apart.",
        )
    terminated = (flags + discounts)[0]
    _refuse_disagreement(fields, next(iter(stated)), stated, terminated)
    return terminated


def stated_terminations(
    fields: Fields, flags: tuple[str, ...], *, or_last: bool = False
) -> dict[str, np.ndarray]:
    """What each of `flags`, and each other key on bootstrapping, says of the steps."""
    stated = {key: fields.flags(key, or_last=or_last) for key in fields.among(flags)}
    for key in fields.among(("is_terminal", *_DISCOUNTS, "masks")):
        values = fields.unchecked(key)
        if values.shape == (fields.rows + 1,):
            stated[key] = values[1:].astype(bool) == (key == "is_terminal")
        elif key == "is_terminal":
            stated[key] = fields.flags(key, or_last=or_last)
        elif values.ndim == 1:  # A single discount is gamma, and wider masks are for actions.
            stated[key] = fields.column(key) == 0
    return stated


def _refuse_disagreement(
    fields: Fields, source: str, stated: dict[str, np.ndarray], terminated: np.ndarray
) -> None:
    for key, flags in stated.items():
        if (rows := np.flatnonzero(flags != terminated)).size:
            raise ValueError(
                f"{fields.name(key)} and {fields.name(source)} disagree on whether row {rows[0]} "
                "terminates. Use from_ogbench for OGBench's arrays, or else remove the key that "
                "does not mark terminations."
            )


def has_dummy_rows(fields: Fields, rows: Rows) -> bool:
    """Whether dm_env's keys come with an action of zeros at the start of every episode."""
    keys = [key for key in fields.among((*_DISCOUNTS, "step_type")) if fields.unchecked(key).ndim]
    if not keys or not _lacks_finals(fields) or is_rlds(fields):
        return False
    first, actions = _first_rows(rows.no_successor), read(rows.steps.action, 0, fields.rows)
    return not any(leaf[first].any() for leaf in jax.tree.leaves(actions))


def dummy_row_error(name: str) -> ValueError:
    return ValueError(
        f"In {name}, dm_env's 'discount' or 'step_type' comes with as many observations as "
        "actions. If each episode starts with a dummy action, as in ExORL and DrQ-v2, give "
        "from_episodes the episodes with row 0 dropped from every key but the observations. If "
        "each action was taken at its row's observation, replace these keys by 'terminals'."
    )


def to_rows(fields: Fields, steps: Step) -> Rows:
    """Moves RLDS's flags from each final observation to the step that led to it."""
    if not is_rlds(fields):
        return Rows.of(steps)
    last = steps.terminated | steps.truncated
    last[-1:] = True
    rewarded = np.nan_to_num(steps.reward).any(tuple(range(1, steps.reward.ndim)))
    if "rewards" in fields and rewarded[last].any() and not rewarded[_first_rows(last)].any():
        raise ValueError(
            f"{fields.name('rewards')} has a reward in an episode's last row, which in RLDS holds "
            "only the final observation. If each reward came with its row's observation, shift "
            "them with numpy.roll(rewards, -1, 0), and likewise the actions if each led to its "
            "row. If that reward means nothing, set it to 0."
        )
    terminated = np.append(steps.terminated[1:], False)
    for flags in stated_terminations(fields, ()).values():
        terminated |= flags
    final = np.any([fields.flags(key) for key in fields.among(_RLDS_FLAGS)], axis=0)
    steps = dataclasses.replace(steps, terminated=terminated & ~last, truncated=last)
    return Rows.of(steps, last, final)


def _first_rows(ends: np.ndarray) -> np.ndarray:
    return np.append(True, ends)[:-1]


def _lacks_finals(fields: Fields) -> bool:
    return "next_observations" not in fields and fields.length("observations") == fields.rows


def _has_rlds_flags(fields: Fields) -> bool:
    return bool(fields.among(_RLDS_FLAGS)) and _lacks_finals(fields)


def _refuse_varying_discounts(fields: Fields, extras: tuple[str, ...]) -> None:
    for key in fields.among(key for key in _DISCOUNTS if key not in extras):
        values = fields.unchecked(key)
        if len(np.unique(values[values > 0])) > 1:
            raise ValueError(
                f"{fields.name(key)} varies, but a step only stores whether it is 0. Keep it with "
                f"extras=[{key!r}], and apply it in your loss."
            )
