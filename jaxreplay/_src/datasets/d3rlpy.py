"""d3rlpy's episodes, and its files of versions 1 and 2."""

import itertools
import os
from collections.abc import Iterator
from typing import Any, Unpack

import numpy as np

from jaxreplay._src.datasets.blocks import read
from jaxreplay._src.datasets.episodes import episode_rows
from jaxreplay._src.datasets.fields import Fields
from jaxreplay._src.datasets.filling import StateOptions, fill_rows
from jaxreplay._src.datasets.sources import open_hdf5
from jaxreplay._src.episodes.state import State
from jaxreplay._src.files.npz import Path


def from_d3rlpy(dataset: Any, **options: Unpack[StateOptions]) -> State:
    """Imports the transitions that d3rlpy would train on. Discrete actions become scalars.

    Args:
        dataset: The path of a d3rlpy file of version 1 or 2, which needs no d3rlpy; or a
            `ReplayBuffer` or `MDPDataset`, or a list of its `Episode`s.
        options: `spare_capacity`, and those of `init`. See `jaxreplay.datasets`.

    Returns:
        A state that holds the episodes, each of them closed.

    Warns:
        SkippedRowsWarning: If an episode timed out, since d3rlpy keeps no final observations.

    >>> state = from_d3rlpy("cartpole.h5", spare_capacity=10_000)  # doctest: +SKIP
    """
    if from_file := isinstance(dataset, str | os.PathLike):
        episodes = _read_file(dataset)
    else:
        episodes = map(_serialize, getattr(dataset, "episodes", dataset))
    found = episode_rows(map(_convert, episodes), "episodes", copy=isinstance(dataset, Iterator))
    return fill_rows({i: rows for i, _, rows in found}, options, from_file)


def _serialize(episode: Any) -> dict[str, Any]:
    if not hasattr(episode, "serialize"):
        raise TypeError(
            f"dataset must hold d3rlpy Episodes, got {type(episode).__name__}. "
            "Use from_episodes for dicts."
        )
    return episode.serialize()


def _convert(episode: dict[str, Any]) -> dict[str, Any]:
    # For d3rlpy a list holds the parts of an observation, and not rows.
    if isinstance(episode["observations"], list):
        episode["observations"] = tuple(episode["observations"])
    # d3rlpy gives a discrete action an axis, which an env's actions lack.
    actions = np.asarray(episode["actions"])
    if actions.shape[1:] == (1,) and actions.dtype.kind in "iu":
        episode["actions"] = actions[:, 0]
    return episode


def _read_file(path: Path) -> Iterator[dict[str, Any]]:
    with open_hdf5(path) as file:
        if "num_episodes" in file:
            for i in range(file["num_episodes"][()]):
                yield {key: _read_parts(file, f"{key}_{i}") for key in file["columns"].asstr()}
        elif file.keys() & {"discrete_action", "episode_terminals"} and "timeouts" not in file:
            yield from _version_1(
                Fields(file, "dataset"), bool(np.any(file.get("discrete_action")))
            )
        else:
            raise ValueError(
                f"{path} is not laid out as d3rlpy writes its files. Use from_d4rl for flat arrays."
            )


def _read_parts(file: Any, name: str) -> Any:
    """Version 2 numbers the parts of a tuple, as in `observations_7_0`."""
    if name in file:
        return file[name][()]
    names = itertools.takewhile(file.__contains__, (f"{name}_{j}" for j in itertools.count()))
    return tuple(file[part][()] for part in names)


def _version_1(fields: Fields, discrete: bool) -> Iterator[dict[str, Any]]:
    """Flat arrays. Like d3rlpy, this leaves out the rows after the last end."""
    terminated = fields.flags("terminals")
    ends = terminated | ("episode_terminals" in fields and fields.flags("episode_terminals"))
    actions = fields.column("actions").astype(np.int32) if discrete else fields.tree("actions")
    arrays = {key: fields.tree(key) for key in ("observations", "rewards")} | {"actions": actions}
    for start, stop in itertools.pairwise([0, *np.flatnonzero(ends) + 1]):
        yield read(arrays, start, stop) | {"terminated": terminated[stop - 1]}
