"""Minari's datasets, read one episode at a time."""

from collections.abc import Iterable, Iterator
from typing import Any, Unpack

import numpy as np

from jaxreplay._src.base.arguments import check_type
from jaxreplay._src.base.optional import require
from jaxreplay._src.datasets.episodes import episode_rows
from jaxreplay._src.datasets.filling import StateOptions, fill
from jaxreplay._src.episodes.state import State
from jaxreplay._src.inputs.step import Step


def from_minari(
    dataset: Any, *, extras: Iterable[str] = (), **options: Unpack[StateOptions]
) -> State:
    """Imports a Minari dataset.

    Args:
        dataset: A `MinariDataset`, which may be filtered, or the id of a downloaded one.
        extras: Further keys to keep, such as `"infos/qpos"`. They become a dict in `Step.extras`.
        **options: `spare_capacity`, the number of online transitions that fit before an imported
            one is evicted (0 by default); and `num_envs`, `priority`, `mean_episode_length`,
            `sharding` and `device`, as for `jaxreplay.init`. Each env gets whole episodes.

    Returns:
        A state that holds the episodes, each of them closed.

    Examples:
        After `minari download D4RL/door/human-v2`:

        >>> state = from_minari("D4RL/door/human-v2", extras=["infos/success"])  # doctest: +SKIP
    """
    minari = require("minari", "minari")
    dataset = minari.load_dataset(dataset) if isinstance(dataset, str) else dataset
    remedy = "Pass one, or its id. Use from_episodes for a list of its episodes."
    check_type("dataset", dataset, minari.MinariDataset, remedy)
    metadata = dataset.storage.get_episode_metadata(dataset.episode_indices)
    lengths = np.array([episode["total_steps"] for episode in metadata], int)

    def transitions() -> Iterator[Step]:
        for i, _, rows in episode_rows(dataset.iterate_episodes(), "dataset", extras):
            if rows.steps.next_obs is None or len(rows.skipped) != lengths[i]:
                raise ValueError(
                    f"dataset[{i}] declares {lengths[i]} steps, but lacks as many 'actions' or "
                    "one more of 'observations'. Leave it out with dataset.filter_episodes."
                )
            yield from rows.transitions()

    return fill(lengths, transitions(), options, progress=True)
