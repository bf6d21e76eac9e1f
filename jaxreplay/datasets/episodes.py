"""Datasets that come as separate episodes: dicts, d3rlpy's and Minari's."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxreplay.arguments import check_type
from jaxreplay.datasets.blocks import read
from jaxreplay.datasets.fields import Fields, extra_keys
from jaxreplay.datasets.filling import fill
from jaxreplay.datasets.jumps import refuse_jumps, row_shapes
from jaxreplay.datasets.rows import Rows, report_skipped
from jaxreplay.episodes.state import State
from jaxreplay.optional import require
from jaxreplay.pytrees import PyTree
from jaxreplay.step import Step

_STEP_KEYS = {"observations": "obs", "actions": "action", "rewards": "reward", "extras": "extras"}


def from_episodes(
    episodes: Iterable[Mapping[str, Any]],
    *,
    extras: Iterable[str] = (),
    spare_capacity: int = 0,
    **options: Any,
) -> State:
    """Imports a dict for each episode. The other arguments are described in `jaxreplay.datasets`.

    Args:
        episodes: Each has T `actions` and `rewards`; T + 1 `observations`, or T and perhaps
            `next_observations`; and `terminals`, as T flags or as one for the episode.

    Warns:
        SkippedRowsWarning: If an episode that did not terminate lacks its final observation.
    """
    return _import(episodes, extras, spare_capacity, options)


def from_d3rlpy(dataset: Any, *, spare_capacity: int = 0, **options: Any) -> State:
    """Imports d3rlpy's episodes. The other arguments are described in `jaxreplay.datasets`.

    Args:
        dataset: A d3rlpy `ReplayBuffer` or `MDPDataset`, or a list of its `Episode`s.

    Warns:
        SkippedRowsWarning: If an episode timed out, since d3rlpy keeps no final observations.
    """
    episodes = map(_d3rlpy_fields, getattr(dataset, "episodes", dataset))
    return _import(episodes, (), spare_capacity, options)


def from_minari(
    dataset: Any, *, extras: Iterable[str] = (), spare_capacity: int = 0, **options: Any
) -> State:
    """Imports a Minari dataset. The other arguments are described in `jaxreplay.datasets`.

    Args:
        dataset: A `MinariDataset`, which may be filtered, or the id of a downloaded one.
    """
    minari = require("minari", "minari")
    dataset = minari.load_dataset(dataset) if isinstance(dataset, str) else dataset
    check_type("dataset", dataset, minari.MinariDataset, "Pass one, or its id.")
    metadata = dataset.storage.get_episode_metadata(dataset.episode_indices)
    lengths = np.array([episode["total_steps"] for episode in metadata], int)

    def transitions() -> Iterator[Step]:
        episodes = map(vars, dataset.iterate_episodes())
        for i, rows in _episode_rows(episodes, extras, "dataset"):
            if rows.steps.next_obs is None or len(rows.skipped) != lengths[i]:
                raise ValueError(
                    f"dataset[{i}] declares {lengths[i]} steps, but lacks as many 'actions' or "
                    "one more of 'observations'. Leave it out with dataset.filter_episodes."
                )
            yield from rows.transitions()

    return fill(lengths, transitions(), spare_capacity, **options)


def _d3rlpy_fields(episode: Any) -> dict[str, Any]:
    if not hasattr(episode, "serialize"):
        raise TypeError(
            f"dataset must hold d3rlpy Episodes, got {type(episode).__name__}. "
            "Use from_episodes for dicts."
        )
    fields = episode.serialize()
    # For d3rlpy a list holds the parts of an observation, and not rows.
    if isinstance(fields["observations"], list):
        fields["observations"] = tuple(fields["observations"])
    return fields


def _import(
    episodes: Iterable[Any], extras: Iterable[str], spare_capacity: int, options: dict[str, Any]
) -> State:
    parts = dict(_episode_rows(episodes, extras, "episodes"))
    skipped = [(i, len(rows.skipped) - 1) for i, rows in parts.items() if rows.skipped[-1]]
    report_skipped(skipped, stacklevel=4)
    lengths = np.array([length for rows in parts.values() for length in rows.episode_lengths], int)
    pieces = (piece for rows in parts.values() for piece in rows.transitions())
    return fill(lengths, pieces, spare_capacity, **options)


def _episode_rows(
    episodes: Iterable[Any], extras: Iterable[str], name: str
) -> Iterator[tuple[int, Rows]]:
    """The numbers and rows of the episodes that have a step."""
    extras, expected = extra_keys(extras), dict[str, PyTree]()
    remedy = "Pass a list with a dict for each episode, or use the importer for its format."
    check_type(name, episodes, Iterable, remedy)
    for i, episode in enumerate(episodes):
        check_type(f"{name}[{i}]", episode, Mapping, remedy)
        fields = Fields(episode, f"{name}[{i}]")
        if fields.rows == fields.length("rewards") == 0 and fields.length("observations") <= 1:
            continue
        steps = _steps(fields, extras)
        for key, field in _STEP_KEYS.items():
            if (shapes := row_shapes(getattr(steps, field))) != expected.setdefault(key, shapes):
                raise ValueError(
                    f"{fields.name(key)} has rows of shape {shapes}, but earlier episodes have "
                    f"{expected[key]}. They must be the same."
                )
        yield i, Rows.of(steps)


def _steps(fields: Fields, extras: tuple[str, ...]) -> Step:
    rows, next_obs = fields.rows, fields.next_observations()
    has_final = next_obs is None and fields.length("observations") != rows
    obs = fields.tree("observations", rows + has_final)
    steps = Step(
        obs=read(obs, 0, rows),
        action=fields.tree("actions"),
        reward=fields.column("rewards"),
        next_obs=read(obs, 1, rows + 1) if has_final else next_obs,
        terminated=_end_flags(fields, "terminals"),
        truncated=_end_flags(fields, "timeouts") if "timeouts" in fields else np.zeros(rows, bool),
        extras={key: _step_extra(fields, key) for key in extras} or None,
    )
    if next_obs is not None:
        refuse_jumps(fields, steps, "Split the episode at every such row.")
    return steps


def _end_flags(fields: Fields, key: str) -> np.ndarray:
    flags = fields.flags(key, or_last=True)
    if (early := np.flatnonzero(flags[:-1])).size:
        raise ValueError(
            f"{fields.name(key)} is set in row {early[0]}, but the episode goes on to row "
            f"{fields.rows - 1}. Split it there or clear the flag, and use from_episodes."
        )
    return flags


def _step_extra(fields: Fields, key: str) -> PyTree:
    """Of T + 1 values, as in Minari's infos, the first came from the reset and not from a step."""
    from_reset = fields.length(key) == fields.rows + 1
    return read(fields.tree(key, fields.rows + from_reset), from_reset, fields.rows + from_reset)
