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
from jaxreplay._src.datasets.rows import PartNumber, Rows, report_skipped
from jaxreplay._src.episodes.state import State
from jaxreplay._src.functions.create import InitOptions, init
from jaxreplay._src.functions.read import get, locate
from jaxreplay._src.functions.write import extend
from jaxreplay._src.inputs.step import Step, step_fields


class StateOptions(InitOptions, total=False):
    """The keyword arguments that every importer takes."""

    spare_capacity: int


def fill_rows(parts: Mapping[PartNumber, Rows], options: StateOptions, progress: bool) -> State:
    """A state that holds the transitions of all parts. Warns once of the steps left out."""
    skipped = {i: np.flatnonzero(rows.skipped_steps).tolist() for i, rows in parts.items()}
    report_skipped([row if i is None else (i, row) for i in skipped for row in skipped[i]])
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
    # Envs get equal shares of the steps, each rounded up to the next boundary between episodes.
    first_episodes = np.searchsorted(boundaries, np.arange(envs + 1) * total / envs)
    env_starts = boundaries[first_episodes]

    pieces = (piece for piece in pieces if len(piece.reward))
    first = next(pieces)
    size = min(total, block_rows(first))
    blocks = regroup(itertools.chain([first], pieces), size)
    block, mask = next(blocks)
    blocks = itertools.chain([(block, mask)], blocks)
    example = dataclasses.replace(take(block, 0), next_obs=take(block.obs, 0))

    sizes = _capacity_options(
        np.diff(env_starts), np.diff(first_episodes), spare_capacity, mean_episode_length
    )
    state = init(example, num_envs=num_envs, **sizes, **options)
    if num_envs is None:
        state = _write(state, blocks, "Importing", math.ceil(total / size), progress)
    else:
        # A file is read front to back, but each write takes steps of all envs, which lie far apart
        # in it. So the data first goes into a state of one env, which can be read in any order.
        mean = total / len(episode_lengths)
        staged = init(example, total, mean_episode_length=mean, device=options.get("device"))
        staged = _write(staged, blocks, "Importing", math.ceil(total / size), progress)
        time = math.ceil(size / envs)
        count = math.ceil(np.diff(env_starts).max() / time)
        blocks = _blocks_for_all_envs(staged, env_starts, time, count)
        state = _write(state, blocks, "Splitting among envs", count, progress)
    if mean_episode_length is None:
        # The dataset's mean sized this state, but online episodes may be shorter. Forgetting it
        # makes a later resize reserve room for episodes of any length.
        state = dataclasses.replace(state, mean_episode_length=None)
    return state


def _capacity_options(
    steps: np.ndarray, episodes: np.ndarray, spare_capacity: int, online_length: float | None
) -> dict[str, Any]:
    """Arguments of `init` that fit each env's `steps` and `episodes`, and the spare capacity."""
    envs = len(steps)
    if non_negative("spare_capacity", spare_capacity) % 1:
        raise ValueError(f"spare_capacity must be a number of transitions, got {spare_capacity}.")
    spare = math.ceil(spare_capacity / envs)
    capacity, count = int(steps.max()) + spare, int(episodes.max())
    if online_length is not None:
        # Shorter episodes need more final observations. So take the shorter of two mean lengths:
        # of imported and online episodes together, and of online ones once they fill the buffer.
        mixed = capacity / (count + math.ceil(spare / checked_episode_length(online_length)))
        mean = min(mixed, online_length)
    else:
        mean = 1 if spare else capacity / count
    return {"capacity": capacity * envs, "mean_episode_length": mean}


def _blocks_for_all_envs(
    staged: State, env_starts: np.ndarray, time: int, count: int
) -> Iterator[tuple[Step, np.ndarray]]:
    """Blocks of `[time, envs]` steps, in which env i starts at step `env_starts[i]`."""
    for offsets in np.arange(count * time).reshape(count, time, 1):
        position = env_starts[:-1] + offsets
        yield step_fields(get(staged, locate(staged, position))), position < env_starts[1:]


def _write(
    state: State,
    blocks: Iterable[tuple[Step, np.ndarray]],
    description: str,
    count: int,
    progress: bool,
) -> State:
    for steps, mask in with_progress(blocks, description, count, progress):
        # JAX writes asynchronously, so this block was read during the previous write. Waiting for
        # that write keeps unwritten blocks from piling up in memory.
        state = extend(jax.block_until_ready(state), steps, mask=mask, donate=True)
    return jax.block_until_ready(state)
