"""The keys other than `terminals` and `timeouts` that tell where episodes end."""

from collections.abc import Iterator

import numpy as np

from jaxreplay._src.datasets.fields import Fields

# Some loggers set these at every end, and some only at terminations.
DONES = ("dones", "done", "dones_float", "next.done", "not_dones", "not_done")
_TIMEOUTS = ("truncation", "truncateds", "time_outs", "next.truncated")
_LAST = (*DONES, *_TIMEOUTS, "episode_terminals", "episode_ends", "episode_end", "is_last")
_FIRST = ("episode_starts", "episode_start", "is_first", "first")
_ZERO_AT_FIRST = ("frame_index", "step_type")
_IDS = ("episode_index", "episode_id", "episode_ids", "eps_id", "traj_id", "trajectory_id")
_LENGTHS = ("episode_lengths", "traj_lengths")


def marked_ends(fields: Fields) -> Iterator[tuple[str, np.ndarray]]:
    """Each such key, and for each of its rows but the last, whether an episode ends there."""
    for key in fields.among(_LAST + _FIRST + _ZERO_AT_FIRST + _IDS + _LENGTHS):
        values = fields.unchecked(key)
        if not values.ndim or not values.size:
            continue
        may_be_offsets = key in ("episode_ends", "episode_starts")
        if key in _LENGTHS or (may_be_offsets and (len(values) < fields.rows or values.max() > 1)):
            ends = _ends_at_offsets(fields, key, values)
        elif key in _IDS:
            ends = values[1:] != values[:-1]
        elif key in _LAST:
            ends = values[:-1].astype(bool) != key.startswith("not_")
        else:
            ends = values[1:].astype(bool) == (key in _FIRST)
        # With a flag for each agent, the episode ends when all are done.
        yield key, np.asarray(ends.all(tuple(range(1, ends.ndim))))


def marked_rows(fields: Fields, terminated: np.ndarray) -> dict[str, np.ndarray]:
    """`marked_ends` for flat arrays, with a flag for every row."""
    marked = {}
    for key, ends in marked_ends(fields):
        if len(ends) != fields.rows - 1:
            fields.tree(key)  # Raises, with both lengths.
        if key in DONES and (rows := np.flatnonzero(terminated[:-1] & ~ends)).size:
            raise ValueError(
                f"Row {rows[0]} terminates, but {fields.name(key)} does not end an episode there. "
                "If it flags the row after each end, rename it to 'episode_starts'. If it means "
                "something else, remove it."
            )
        marked[key] = np.append(ends, False)
    return marked


def refuse_other_ends(
    fields: Fields, marked: dict[str, np.ndarray], ends: np.ndarray, remedy: str
) -> None:
    for key, rows in marked.items():
        if (others := np.flatnonzero(rows & ~ends)).size:
            raise ValueError(
                f"{fields.name(key)} ends an episode at row {others[0]}, where no flag does. If it "
                f"is right, {remedy}. If it means something else, remove it."
            )


def _ends_at_offsets(fields: Fields, key: str, values: np.ndarray) -> np.ndarray:
    offsets = values.cumsum() if key in _LENGTHS else values
    if (offsets[0] != 0) if key == "episode_starts" else (offsets[-1] != fields.rows):
        raise ValueError(
            f"{fields.name(key)} is no flag for each row, and its episodes do not span the "
            f"{fields.rows:,} rows. Replace it by 'episode_index', each row's episode number."
        )
    return np.isin(np.arange(1, fields.rows), offsets)
