"""Sizing a state for a dataset, and writing the dataset into it."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxreplay._src.base.arguments import non_negative, positive_int
from jaxreplay._src.contents.layout import checked_episode_length
from jaxreplay._src.datasets.blocks import block_rows, regroup, take, with_progress
from jaxreplay._src.datasets.rows import Rows, report_skipped
from jaxreplay._src.episodes.state import State
from jaxreplay._src.functions.create import InitOptions, init
from jaxreplay._src.functions.read import get, locate
from jaxreplay._src.functions.write import extend
from jaxreplay._src.inputs.step import Step, step_fields


class StateOptions(InitOptions, total=False):
    """What every importer takes."""

    spare_capacity: int


def fill_rows(parts: Mapping[int | None, Rows], options: StateOptions, progress: bool) -> State:
    """`fill` for rows by their place in the caller's list, which is None without a list."""
    lost = [(i, row) for i, rows in parts.items() for row in np.flatnonzero(rows.lost).tolist()]
    report_skipped([row if i is None else (i, row) for i, row in lost])
    lengths = np.array([length for rows in parts.values() for length in rows.episode_lengths], int)
    pieces = (piece for rows in parts.values() for piece in rows.transitions())
    return fill(lengths, pieces, options, progress)


def fill(
    episode_lengths: np.ndarray, pieces: Iterable[Step], given: StateOptions, progress: bool
) -> State:
    """A state that holds `pieces`, which together are closed episodes of the given lengths."""
    options: dict[str, Any] = dict(given)
    spare_capacity, num_envs = options.pop("spare_capacity", 0), options.pop("num_envs", None)
    mean_episode_length = options.pop("mean_episode_length", None)
    if "capacity" in options:
        raise TypeError("The dataset sets the capacity. Pass spare_capacity for further room.")
    if not (total := int(episode_lengths.sum())):
        raise ValueError("The dataset holds no transition: no row has a next observation.")
    boundaries = np.concatenate([[0], episode_lengths.cumsum()])
    envs = 1 if num_envs is None else positive_int("num_envs", num_envs)
    # Each env gets a run of whole episodes, which starts at the first boundary in its share.
    first_episodes = np.searchsorted(boundaries, np.arange(envs + 1) * total / envs)
    cuts = boundaries[first_episodes]

    pieces = (piece for piece in pieces if len(piece.reward))
    first = next(pieces)
    size = min(total, block_rows(first))
    blocks = regroup(itertools.chain([first], pieces), size)
    block, mask = next(blocks)
    blocks = itertools.chain([(block, mask)], blocks)
    example = dataclasses.replace(take(block, 0), next_obs=take(block.obs, 0))

    room = _room(np.diff(cuts), np.diff(first_episodes), spare_capacity, mean_episode_length)
    state = init(example, num_envs=num_envs, **room, **options)
    if num_envs is None:
        state = _write(state, blocks, "Importing", math.ceil(total / size), progress)
    else:
        # Files are read in order, but a write needs steps of every env: go through one stream.
        mean = total / len(episode_lengths)
        stream = init(example, total, mean_episode_length=mean, device=options.get("device"))
        stream = _write(stream, blocks, "Importing", math.ceil(total / size), progress)
        time = math.ceil(size / envs)
        count = math.ceil(np.diff(cuts).max() / time)
        blocks = _side_by_side(stream, cuts, time, count)
        state = _write(state, blocks, "Sharing out", count, progress)
    if mean_episode_length is None:
        # The dataset's own mean says nothing of the episodes that follow a resize.
        state = dataclasses.replace(state, mean_episode_length=None)
    return state


def _room(
    steps: np.ndarray, episodes: np.ndarray, spare_capacity: int, online_length: float | None
) -> dict[str, Any]:
    """`init`'s sizes for envs that hold so many steps and episodes, and then the spare ones."""
    envs = len(steps)
    if non_negative("spare_capacity", spare_capacity) % 1:
        raise ValueError(f"spare_capacity must be a number of transitions, got {spare_capacity}.")
    spare = math.ceil(spare_capacity / envs)
    capacity, count = int(steps.max()) + spare, int(episodes.max())
    if online_length is not None:
        # The shorter of two means: with the dataset still in it, and once it has been replaced.
        mixed = capacity / (count + math.ceil(spare / checked_episode_length(online_length)))
        mean = min(mixed, online_length)
    else:
        mean = 1 if spare else capacity / count
    return {"capacity": capacity * envs, "mean_episode_length": mean}


def _side_by_side(
    stream: State, cuts: np.ndarray, time: int, count: int
) -> Iterator[tuple[Step, np.ndarray]]:
    """Blocks of `[time, envs]` steps, in which env i runs from `cuts[i]` to `cuts[i + 1]`."""
    for offsets in np.arange(count * time).reshape(count, time, 1):
        position = cuts[:-1] + offsets
        yield step_fields(get(stream, locate(stream, position))), position < cuts[1:]


def _write(
    state: State,
    blocks: Iterable[tuple[Step, np.ndarray]],
    description: str,
    count: int,
    progress: bool,
) -> State:
    for steps, mask in with_progress(blocks, description, count, progress):
        # The previous write overlaps this read, and waiting for it keeps blocks from piling up.
        state = extend(jax.block_until_ready(state), steps, mask=mask, donate=True)
    return jax.block_until_ready(state)
