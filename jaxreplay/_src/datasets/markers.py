"""Markers: the keys other than `terminals` and `timeouts` that tell where episodes end."""

from collections.abc import Iterator

import numpy as np

from jaxreplay._src.datasets.keys import Fields

# Some loggers set these at every end, and some only at terminations.
_DONES = ("dones", "done", "dones_float", "next.done", "not_dones", "not_done")
_TIMEOUTS = ("truncation", "truncateds", "time_outs", "next.truncated")
_TRUE_AT_LAST = (*_DONES, *_TIMEOUTS, "episode_terminals", "episode_ends", "episode_end", "is_last")
_TRUE_AT_FIRST = ("episode_starts", "episode_start", "is_first", "first")
_ZERO_AT_FIRST = ("frame_index", "step_type")
_IDS = ("episode_index", "episode_id", "episode_ids", "eps_id", "traj_id", "trajectory_id")
_LENGTHS = ("episode_lengths", "traj_lengths")
# dm_env's LAST is 2. garage has 2 for a termination and 3 for a time-out.
_LAST_STEP_TYPES = (2, 3)


def marked_ends(fields: Fields) -> Iterator[tuple[str, np.ndarray]]:
    """Each marker's key, and for each of its rows but the last, whether an episode ends there."""
    for key in fields.present(_TRUE_AT_LAST + _TRUE_AT_FIRST + _ZERO_AT_FIRST + _IDS + _LENGTHS):
        values = fields.raw(key)
        if not values.ndim or not values.size:
            continue
        may_be_offsets = key in ("episode_ends", "episode_starts")
        if key in _LENGTHS or (
            may_be_offsets and (len(values) < fields.num_rows or values.max() > 1)
        ):
            ends = _ends_at_offsets(fields, key, values)
        elif key in _IDS:
            ends = values[1:] != values[:-1]
        elif key in _TRUE_AT_LAST:
            ends = values[:-1].astype(bool) != key.startswith("not_")
        else:
            ends = values[1:].astype(bool) == (key in _TRUE_AT_FIRST)
        if key == "step_type":
            ends |= np.isin(values[:-1], _LAST_STEP_TYPES)
        # With a flag for each agent, the episode ends when all are done.
        yield key, np.asarray(ends.all(tuple(range(1, ends.ndim))))


def marked_rows(fields: Fields, terminated: np.ndarray) -> dict[str, np.ndarray]:
    """`marked_ends` for flat arrays, checked against `terminated` and padded to a flag per row."""
    marked = {}
    for key, ends in marked_ends(fields):
        if len(ends) != fields.num_rows - 1:
            fields.tree(key)  # Raises the usual error about an array's length.
        if key in _DONES and (rows := np.flatnonzero(terminated[:-1] & ~ends)).size:
            raise ValueError(
                f"Row {rows[0]} terminates, but {fields.name(key)} does not end an episode there. "
                "If it flags the row after each end, rename it to 'episode_starts'. If it means "
                "something else, remove it."
            )
        marked[key] = np.append(ends, False)
    return marked


def marked_timeouts(
    fields: Fields, terminated: np.ndarray, marked: dict[str, np.ndarray]
) -> np.ndarray:
    """For data without `timeouts`: the marked ends that are not terminations.

    If there are none, either no episode timed out or nothing recorded it. That is an error unless
    `next_observations` or a marker would have shown a time-out.
    """
    timeouts = np.any([terminated, *marked.values()], axis=0) & ~terminated
    reliable = any(_shows_an_end(fields, key, marked[key]) for key in marked.keys() - _DONES)
    if not (timeouts.any() or reliable or "next_observations" in fields):
        silent = f", and {list(marked)} show no time-out" if marked else ""
        raise ValueError(
            f"{fields.source_name} has neither 'timeouts' nor 'next_observations'{silent}, so an "
            "episode that timed out would be joined to the next. Add 'timeouts', or pass the env's "
            f"time limit as max_episode_steps ({fields.num_rows + 1} or more if it has none)."
        )
    return timeouts


def _shows_an_end(fields: Fields, key: str, ends: np.ndarray) -> bool:
    """`ends` leaves out the last row, which is the only end of a single episode."""
    last = fields.raw(key)[-1]
    if key == "step_type":
        return bool(ends.any() or np.isin(last, _LAST_STEP_TYPES).all())
    return bool(ends.any() or (key in _TRUE_AT_LAST + _LENGTHS and last.all()))


def refuse_other_ends(
    fields: Fields, marked: dict[str, np.ndarray], ends: np.ndarray, remedy: str
) -> None:
    """Raises if a marker ends an episode at a row that is not among the flagged `ends`."""
    for key, rows in marked.items():
        if (others := np.flatnonzero(rows & ~ends)).size:
            raise ValueError(
                f"{fields.name(key)} ends an episode at row {others[0]}, where no flag does. If it "
                f"is right, {remedy}. If it means something else, remove it."
            )


def _ends_at_offsets(fields: Fields, key: str, values: np.ndarray) -> np.ndarray:
    """For a marker with a number per episode: its length, its first row, or one past its last."""
    offsets = values.cumsum() if key in _LENGTHS else values
    if (offsets[0] != 0) if key == "episode_starts" else (offsets[-1] != fields.num_rows):
        raise ValueError(
            f"{fields.name(key)} is no flag for each row, and its episodes do not span the "
            f"{fields.num_rows:,} rows. Replace it by 'episode_index', each row's episode number."
        )
    return np.isin(np.arange(1, fields.num_rows), offsets)
