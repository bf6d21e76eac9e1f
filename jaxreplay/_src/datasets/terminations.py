"""Finds the rows that terminate, from flags and from discounts or masks of 0."""

import numpy as np

from jaxreplay._src.datasets.keys import Fields

STEP_FLAGS = ("terminals", "termination", "terminateds")
RLDS_FLAGS = ("is_terminal", "is_last")
DISCOUNTS = ("discount", "discounts")
_ZERO_AT_TERMINATION = (*DISCOUNTS, "masks")

DUMMY_ROW_MESSAGE = (
    "In {}, dm_env's 'discount' or 'step_type' comes with as many observations as actions. If "
    "each episode starts with a dummy action, as in ExORL and DrQ-v2, give from_episodes the "
    "episodes with row 0 dropped from every key but the observations. If each action was taken at "
    "its row's observation, replace these keys by 'terminals'."
)


def has_rlds_flags(fields: Fields) -> bool:
    return bool(fields.present(RLDS_FLAGS)) and fields.lacks_final_observations


def is_rlds(fields: Fields) -> bool:
    """Whether each episode ends with an extra row, which holds its final observation and flags."""
    return has_rlds_flags(fields) and not fields.present(STEP_FLAGS)


class TerminationReader:
    """Reads the terminations of each part of one dataset, and refuses keys that contradict them.

    A discount or mask that is never 0 is a constant gamma or a padding mask, and says nothing of
    terminations. Only the whole dataset shows that, so one reader must see all of its parts.

    Args:
        extras: The keys that the caller keeps. Beside a flag, these are only data.
        is_episode: Each part is one episode, so it may give only its last row's flag.
    """

    def __init__(self, extras: tuple[str, ...], *, is_episode: bool = False) -> None:
        self._extras, self._is_episode = extras, is_episode
        self._binding_keys: set[str] = set()
        self._disagreements: dict[str, str] = {}

    def read(self, fields: Fields) -> np.ndarray:
        """A flag per row. For RLDS it is on the row of the final observation."""
        if "valids" in fields:
            raise ValueError(
                f"{fields.name('valids')} marks rows that are no transitions. Use from_ogbench for "
                "OGBench's arrays, or else drop the invalid rows and this key."
            )
        _refuse_varying_discounts(fields, self._extras)
        if is_rlds(fields):
            has_flags = "is_terminal" in fields
            return fields.flags("is_terminal") if has_flags else np.zeros(fields.num_rows, bool)
        stated = terminations_by_key(fields, STEP_FLAGS, is_episode=self._is_episode)
        source = _deciding_key(fields, stated)
        # Masks in flat arrays may be OGBench's, whose terminals are time-outs, so they must agree.
        may_be_other_data = _ZERO_AT_TERMINATION if self._is_episode else DISCOUNTS
        for key, flags in stated.items():
            if key in may_be_other_data and key in self._extras:
                continue
            if flags.any() or key not in may_be_other_data:
                self._binding_keys.add(key)
            if (rows := np.flatnonzero(flags != stated[source])).size:
                self._disagreements.setdefault(key, _disagreement(fields, key, source, rows))
            if key in self._binding_keys and key in self._disagreements:
                raise ValueError(self._disagreements[key])
        return stated[source]


def terminations_by_key(
    fields: Fields, flags: tuple[str, ...], *, is_episode: bool = False
) -> dict[str, np.ndarray]:
    """The rows that terminate according to each of `flags`, `is_terminal`, discounts and masks."""
    stated = {key: fields.flags(key, is_episode=is_episode) for key in fields.present(flags)}
    for key in fields.present(("is_terminal", *_ZERO_AT_TERMINATION)):
        values = fields.raw(key)
        if values.shape == (fields.num_rows + 1,):  # The first value came with the reset.
            stated[key] = values[1:].astype(bool) == (key == "is_terminal")
        elif key == "is_terminal":
            stated[key] = fields.flags(key, is_episode=is_episode)
        elif values.ndim == 1:  # A single discount is gamma, and wider masks are for actions.
            stated[key] = fields.column(key) == 0
    return stated


def _deciding_key(fields: Fields, stated: dict[str, np.ndarray]) -> str:
    """The key to take terminations from: a flag, or else a discount that can mean nothing else."""
    flags = [key for key in stated if key not in _ZERO_AT_TERMINATION]
    if has_rlds_flags(fields) and any(stated[key].any() for key in flags):
        raise ValueError(
            f"{fields.source_name} has both {fields.present(STEP_FLAGS)} and "
            f"{fields.present(RLDS_FLAGS)}. If an episode's last row holds only its final "
            "observation, as in RLDS, flag terminations there with 'is_terminal' alone. If that "
            "row is a step, remove the latter."
        )
    if flags:
        return flags[0]
    discounts = [key for key in stated if key in DISCOUNTS]
    if discounts and fields.lacks_final_observations:
        raise ValueError(DUMMY_ROW_MESSAGE.format(fields.source_name))
    # brax logs next observations and a discount that is 0 at time-outs too, so that cannot decide.
    if not discounts or "next_observations" in fields:
        raise fields.missing_key_error(
            "terminals",
            "Add it: true where the env terminated, and false where it only timed out or was "
            "stopped. A key such as 'dones' or 'discount' may not tell these apart.",
        )
    return discounts[0]


def _disagreement(fields: Fields, key: str, source: str, rows: np.ndarray) -> str:
    if key in DISCOUNTS and fields.lacks_final_observations:
        return DUMMY_ROW_MESSAGE.format(fields.source_name)
    return (
        f"{fields.name(key)} and {fields.name(source)} disagree on whether row {rows[0]} "
        "terminates. Use from_ogbench for OGBench's arrays, or else remove the key that does not "
        "mark terminations."
    )


def _refuse_varying_discounts(fields: Fields, extras: tuple[str, ...]) -> None:
    for key in fields.present(key for key in DISCOUNTS if key not in extras):
        values = fields.raw(key)
        if len(np.unique(values[values > 0])) > 1:
            raise ValueError(
                f"{fields.name(key)} varies, but a step only stores whether it is 0. Keep it with "
                f"extras=[{key!r}], and apply it in your loss."
            )
