"""d3rlpy's episodes, and its files of versions 1 and 2."""

import itertools
import os
from collections.abc import Iterator
from typing import Any, Unpack

import numpy as np

from jaxreplay._src.datasets.blocks import read
from jaxreplay._src.datasets.episodes import episode_rows
from jaxreplay._src.datasets.filling import StateOptions, fill_rows
from jaxreplay._src.datasets.keys import Fields
from jaxreplay._src.datasets.sources import open_hdf5
from jaxreplay._src.episodes.state import State
from jaxreplay._src.files.npz import Path


def from_d3rlpy(dataset: Any, **options: Unpack[StateOptions]) -> State:
    """Imports the transitions that d3rlpy would train on. Discrete actions become scalars.

    Args:
        dataset: The path of a d3rlpy file of version 1 or 2, which needs no d3rlpy; or a
            `ReplayBuffer` or `MDPDataset`, or a list of its `Episode`s.
        **options: `spare_capacity`, the number of online transitions that fit before an imported
            one is evicted (0 by default); and `num_envs`, `priority`, `mean_episode_length`,
            `sharding` and `device`, as for `jaxreplay.init`. Each env gets whole episodes.

    Returns:
        A state that holds the episodes, each of them closed.

    Warns:
        SkippedRowsWarning: If an episode timed out, since d3rlpy keeps no final observations.

    Examples:
        >>> import h5py, tempfile, jaxreplay as jrp
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     with h5py.File(f"{folder}/cartpole.h5", "w") as file:  # As version 1 writes it.
        ...         file.update(observations=[0, 1], actions=[1, 0], rewards=[0, 1])
        ...         file.update(terminals=[0, 1], discrete_action=True)
        ...     state = from_d3rlpy(f"{folder}/cartpole.h5")
        >>> int(jrp.size(state))
        2
    """
    if from_file := isinstance(dataset, str | os.PathLike):
        episodes = _read_file(dataset)
    else:
        episodes = map(_serialize, getattr(dataset, "episodes", dataset))
    found = episode_rows(
        map(_to_episode_dict, episodes), "episodes", copy=isinstance(dataset, Iterator)
    )
    return fill_rows({i: rows for i, _, rows in found}, options, from_file)


def _serialize(episode: Any) -> dict[str, Any]:
    if not hasattr(episode, "serialize"):
        raise TypeError(
            f"dataset must hold d3rlpy Episodes, got {type(episode).__name__}. "
            "Use from_episodes for dicts."
        )
    return episode.serialize()


def _to_episode_dict(episode: dict[str, Any]) -> dict[str, Any]:
    # In d3rlpy a list holds the components of an observation. Here that is a tuple's job.
    if isinstance(episode["observations"], list):
        episode["observations"] = tuple(episode["observations"])
    # d3rlpy stores a discrete action with shape [1], but online steps will bring scalars.
    actions = np.asarray(episode["actions"])
    if actions.shape[1:] == (1,) and actions.dtype.kind in "iu":
        episode["actions"] = actions[:, 0]
    return episode


def _read_file(path: Path) -> Iterator[dict[str, Any]]:
    with open_hdf5(path) as file:
        if "num_episodes" in file:
            for i in range(file["num_episodes"][()]):
                yield {
                    key: _read_array_or_tuple(file, f"{key}_{i}") for key in file["columns"].asstr()
                }
        elif file.keys() & {"discrete_action", "episode_terminals"} and "timeouts" not in file:
            yield from _version_1_episodes(
                Fields(file, "dataset"), bool(np.any(file.get("discrete_action")))
            )
        else:
            raise ValueError(
                f"{path} is not laid out as d3rlpy writes its files. Use from_d4rl for flat arrays."
            )


def _read_array_or_tuple(file: Any, name: str) -> Any:
    """Version 2 stores each component of a tuple apart, as in `observations_7_0`."""
    if name in file:
        return file[name][()]
    names = itertools.takewhile(file.__contains__, (f"{name}_{j}" for j in itertools.count()))
    return tuple(file[part][()] for part in names)


def _version_1_episodes(fields: Fields, discrete: bool) -> Iterator[dict[str, Any]]:
    """Version 1 has flat arrays. Like d3rlpy, this leaves out the rows after the last end."""
    terminated = fields.flags("terminals")
    ends = terminated | ("episode_terminals" in fields and fields.flags("episode_terminals"))
    actions = fields.column("actions").astype(np.int32) if discrete else fields.tree("actions")
    arrays = {key: fields.tree(key) for key in ("observations", "rewards")} | {"actions": actions}
    for start, stop in itertools.pairwise([0, *np.flatnonzero(ends) + 1]):
        yield read(arrays, start, stop) | {"terminated": terminated[stop - 1]}
