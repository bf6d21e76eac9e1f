"""Datasets that come as separate episodes."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Unpack

import numpy as np

from jaxreplay._src.base.arguments import check_type
from jaxreplay._src.base.pytrees import PyTree
from jaxreplay._src.datasets.alignment import dummy_row_signs, refuse_dummy_rows, to_rows
from jaxreplay._src.datasets.blocks import read
from jaxreplay._src.datasets.filling import StateOptions, fill_rows
from jaxreplay._src.datasets.jumps import jumps_and_repeats, refuse_jumps
from jaxreplay._src.datasets.keys import Fields, check_row_shapes, extra_keys
from jaxreplay._src.datasets.markers import marked_ends
from jaxreplay._src.datasets.resets import Part, without_reset_observations
from jaxreplay._src.datasets.rows import PartNumber, Rows
from jaxreplay._src.datasets.terminations import TerminationReader
from jaxreplay._src.episodes.state import State
from jaxreplay._src.inputs.step import Step


def from_episodes(
    episodes: Iterable[Any],
    *,
    extras: Iterable[str] = (),
    default_reward: float | None = None,
    trust_final_observations: bool = False,
    **options: Unpack[StateOptions],
) -> State:
    """Imports a dict for each episode, or a dataclass such as Minari's `EpisodeData`.

    Args:
        episodes: Each has T `actions` and `rewards`; T + 1 `observations`, or T and perhaps
            `next_observations`; and `terminals`, as T flags or as one for the episode. Or it has
            the stacked steps of an RLDS episode.
        extras: Further keys to keep, such as `"infos/qpos"`. They become a dict in `Step.extras`.
        default_reward: The reward of every step of an episode that has no rewards.
        trust_final_observations: Keeps an episode's final observation even if the next episode
            starts with it, which otherwise is taken as a sign that it came from a reset.
        **options: `spare_capacity`, the number of online transitions that fit before an imported
            one is evicted (0 by default); and `num_envs`, `priority`, `mean_episode_length`,
            `sharding` and `device`, as for `jaxreplay.init`. Each env gets whole episodes.

    Returns:
        A state that holds the episodes, each of them closed.

    Warns:
        SkippedRowsWarning: If an episode that did not terminate lacks its final observation.

    Examples:
        >>> import jaxreplay as jrp
        >>> episode = {"obs": [0, 1, 2], "action": [1, 0], "reward": [0, 1], "terminals": True}
        >>> int(jrp.size(from_episodes([episode])))
        2
    """
    # A generator may refill the same arrays for each episode, so its episodes are copied.
    copy = not isinstance(episodes, list | tuple)
    parts: dict[PartNumber, Part] = {}
    signs, has_next_key = [], False
    for i, fields, rows in episode_rows(episodes, "episodes", extras, default_reward, copy=copy):
        terminated, no_repeats = rows.steps.terminated, np.zeros(fields.num_rows, bool)
        parts[i] = Part(rows, no_repeats, terminated, rows.steps.truncated & ~terminated)
        signs.append(dummy_row_signs(fields, rows))
        has_next_key |= "next_observations" in fields
    refuse_dummy_rows("episodes", signs)
    checked = without_reset_observations(
        "episodes", parts, trust=trust_final_observations, has_next_key=has_next_key
    )
    return fill_rows(checked, options, progress=False)


def episode_rows(
    episodes: Iterable[Any],
    name: str,
    extras: Iterable[str] = (),
    default_reward: float | None = None,
    *,
    copy: bool = False,
) -> Iterator[tuple[int, Fields, Rows]]:
    """Each episode's position, arrays and rows. One without steps is checked and left out."""
    extras, shapes = extra_keys(extras), dict[str, PyTree]()
    terminations = TerminationReader(extras, is_episode=True)
    remedy = "Pass a list with a dict for each episode, or use the importer for its format."
    check_type(name, episodes, Iterable, remedy)
    for i, episode in enumerate(episodes):
        # d3rlpy's episodes are dataclasses too, but there a list holds the components of an
        # observation. It would be misread as rows, so these are left for the type check to refuse.
        if dataclasses.is_dataclass(episode) and not hasattr(episode, "serialize"):
            episode = {key.name: getattr(episode, key.name) for key in dataclasses.fields(episode)}
        check_type(f"{name}[{i}]", episode, Mapping, remedy)
        fields = Fields(episode, f"{name}[{i}]", copy=copy)
        if not fields.num_rows:
            fields.tree("observations", min(fields.length("observations"), 1))
            fields.rewards(default_reward)
            continue
        steps = _steps(fields, terminations, extras, default_reward)
        check_row_shapes(fields, steps, shapes)
        yield i, fields, to_rows(fields, steps)


def _steps(
    fields: Fields,
    terminations: TerminationReader,
    extras: tuple[str, ...],
    default_reward: float | None,
) -> Step:
    rows, next_obs = fields.num_rows, fields.next_observations()
    has_final = next_obs is None and fields.length("observations") != rows
    obs = fields.tree("observations", rows + has_final)
    has_timeouts = "timeouts" in fields
    steps = Step(
        obs=read(obs, 0, rows),
        action=fields.tree("actions"),
        reward=fields.rewards(default_reward),
        next_obs=read(obs, 1, rows + 1) if has_final else next_obs,
        terminated=terminations.read(fields),
        truncated=fields.flags("timeouts", is_episode=True)
        if has_timeouts
        else np.zeros(rows, bool),
        extras={key: _step_extra(fields, key) for key in extras} or None,
    )
    terminals = fields.present(("terminals", "is_terminal", "discount")) or ["terminals"]
    flags = {terminals[0]: steps.terminated[:-1], "timeouts": steps.truncated[:-1]}
    for key, ends in [*flags.items(), *marked_ends(fields)]:
        if (early := np.flatnonzero(ends[: rows - 1])).size:
            raise ValueError(
                f"{fields.name(key)} marks an end in row {early[0]}, but the episode goes on to "
                f"row {rows - 1}. If the env was reset there, give from_episodes the pieces as "
                "separate episodes. If it went on, give it the episode without that mark."
            )
    if next_obs is not None:
        remedy = "Split the episode after every such row; only its last piece can terminate."
        refuse_jumps(fields, jumps_and_repeats(fields, steps)[0], remedy)
    return steps


def _step_extra(fields: Fields, key: str) -> PyTree:
    """A value per step. Minari's infos have one more, from the reset, which is dropped."""
    from_reset = fields.length(key) == fields.num_rows + 1
    return read(
        fields.tree(key, fields.num_rows + from_reset), from_reset, fields.num_rows + from_reset
    )
