"""Datasets that come as separate episodes."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Unpack

import numpy as np

from jaxreplay._src.base.arguments import check_type
from jaxreplay._src.base.pytrees import PyTree
from jaxreplay._src.datasets.blocks import join, read
from jaxreplay._src.datasets.fields import Fields, extra_keys
from jaxreplay._src.datasets.filling import StateOptions, fill_rows
from jaxreplay._src.datasets.jumps import (
    find_repeats,
    find_resets,
    jumps_and_repeats,
    nearly_all,
    refuse_jumps,
    row_shapes,
)
from jaxreplay._src.datasets.layouts import dummy_row_error, has_dummy_rows, terminations, to_rows
from jaxreplay._src.datasets.markers import marked_ends
from jaxreplay._src.datasets.rows import Rows
from jaxreplay._src.episodes.state import State
from jaxreplay._src.inputs.step import Step

_STEP_KEYS = {"observations": "obs", "actions": "action", "rewards": "reward", "extras": "extras"}
_CHANCE_REPEATS = 3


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
        options: `spare_capacity`, and those of `init`. See `jaxreplay.datasets`.

    Returns:
        A state that holds the episodes, each of them closed.

    Warns:
        SkippedRowsWarning: If an episode that did not terminate lacks its final observation.

    >>> import jaxreplay as jrp
    >>> episode = {"obs": [0, 1, 2], "action": [1, 0], "reward": [0, 1], "terminals": True}
    >>> int(jrp.size(from_episodes([episode])))
    2
    """
    # A generator may refill the same arrays for each episode.
    copy = not isinstance(episodes, list | tuple)
    parts: dict[int | None, Rows] = {}
    dummy_rows, next_keys = [], []
    for i, fields, rows in episode_rows(episodes, "episodes", extras, default_reward, copy=copy):
        parts[i] = rows
        dummy_rows.append(has_dummy_rows(fields, rows))
        next_keys.append("next_observations" in fields)
    if parts and all(dummy_rows):
        raise dummy_row_error("episodes")
    if not trust_final_observations:
        parts |= _without_resets(parts, any(next_keys))
    return fill_rows(parts, options, progress=False)


def episode_rows(
    episodes: Iterable[Any],
    name: str,
    extras: Iterable[str] = (),
    default_reward: float | None = None,
    *,
    copy: bool = False,
) -> Iterator[tuple[int, Fields, Rows]]:
    """The episodes that have a step, with their numbers."""
    extras, expected = extra_keys(extras), dict[str, PyTree]()
    remedy = "Pass a list with a dict for each episode, or use the importer for its format."
    check_type(name, episodes, Iterable, remedy)
    for i, episode in enumerate(episodes):
        # d3rlpy's episodes are dataclasses too, but their lists do not hold rows.
        if dataclasses.is_dataclass(episode) and not hasattr(episode, "serialize"):
            episode = {key.name: getattr(episode, key.name) for key in dataclasses.fields(episode)}
        check_type(f"{name}[{i}]", episode, Mapping, remedy)
        fields = Fields(episode, f"{name}[{i}]", copy=copy)
        if not fields.rows:
            fields.tree("observations", min(fields.length("observations"), 1))
            fields.rewards(default_reward)
            continue
        steps = _steps(fields, extras, default_reward)
        for key, field in _STEP_KEYS.items():
            if (shapes := row_shapes(getattr(steps, field))) != expected.setdefault(key, shapes):
                raise ValueError(
                    f"{fields.name(key)} has rows of shape {shapes}, but earlier episodes have "
                    f"{expected[key]}. They must be the same."
                )
        yield i, fields, to_rows(fields, steps)


def _steps(fields: Fields, extras: tuple[str, ...], default_reward: float | None) -> Step:
    rows, next_obs = fields.rows, fields.next_observations()
    has_final = next_obs is None and fields.length("observations") != rows
    obs = fields.tree("observations", rows + has_final)
    has_timeouts = "timeouts" in fields
    steps = Step(
        obs=read(obs, 0, rows),
        action=fields.tree("actions"),
        reward=fields.rewards(default_reward),
        next_obs=read(obs, 1, rows + 1) if has_final else next_obs,
        terminated=terminations(fields, extras, or_last=True),
        truncated=fields.flags("timeouts", or_last=True) if has_timeouts else np.zeros(rows, bool),
        extras={key: _step_extra(fields, key) for key in extras} or None,
    )
    terminals = fields.among(("terminals", "is_terminal", "discount")) or ["terminals"]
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
    """Of T + 1 values, as in Minari's infos, the first came from the reset and not from a step."""
    from_reset = fields.length(key) == fields.rows + 1
    return read(fields.tree(key, fields.rows + from_reset), from_reset, fields.rows + from_reset)


def _without_resets(parts: dict[int | None, Rows], has_next_key: bool) -> dict[int | None, Rows]:
    """The episodes whose final observation came from a reset, now lacking it."""
    steps = {i: rows.steps for i, rows in parts.items() if rows.steps.next_obs is not None}
    if len(steps) < 2:
        return {}
    last = join(read(s, len(s.reward) - 1, len(s.reward)) for s in steps.values())
    following = join(read(s.obs, 0, 1) for s in list(steps.values())[1:])
    repeats = find_repeats(read(last.obs, 0, -1), read(last.next_obs, 0, -1), following)
    # T + 1 observations are seldom made by shifting, so there a few repeats are chance.
    if not (has_next_key or (nearly_all(repeats) and len(repeats) > _CHANCE_REPEATS)):
        return {}
    resets = find_resets("episodes", np.append(repeats, False), last.terminated, last.truncated)
    return {
        i: parts[i].without_successors(steps[i].terminated)
        for i, is_reset in zip(steps, resets, strict=True)
        if is_reset
    }
