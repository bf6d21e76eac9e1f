"""What there is to say about a state. Finding it out reads a few numbers for each env."""

from contextlib import nullcontext
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxreplay._src.base.pytrees import PyTree, is_concrete
from jaxreplay._src.episodes.state import State, counts_by_env, readable

ANOMALIES = {
    "unflagged_resets": "An obs was not the previous next_obs, and no flag was set, so the episode "
    "was cut there. Usually a manual reset, or observations that are renormalized between steps.",
    "early_evictions": "The buffer is this many transitions short, since episodes ran shorter "
    "than it has room for. Lower mean_episode_length.",
    "skipped_priorities": "update_priorities got errors that were NaN or infinite. Usually the "
    "learner has diverged.",
}


class Counts(NamedTuple):
    """Each leads with the axes of a stack of states."""

    fill: np.ndarray
    """The transitions of each env."""
    totals: dict[str, np.ndarray]


def counts_of(state: State) -> Counts | str:
    """The counts, or a word for why there are none."""
    leaves = jax.tree.leaves(state)
    # A tree map can put anything in a state's leaves.
    if not leaves or not all(isinstance(leaf, Array | np.ndarray) for leaf in leaves):
        return "abstract"
    if not is_concrete(state):
        return "traced"
    if state.is_donated:
        return "donated"
    if state.offload and state.offload.is_closed:
        return "closed"
    # Filtering by dtype, as equinox does, leaves None in place of the counts.
    if np.shape(state.cursor.size)[-1:] != (state.num_envs or 1,):
        return "abstract"
    # This shows a state that a jitted function has closed over, but JAX refuses it under a mesh.
    eagerly = jax.core.eval_context() if jax.sharding.get_abstract_mesh().empty else nullcontext()
    with readable(state) as state, eagerly:
        cursor, episodes = jax.device_get(counts_by_env(state))
        early_evictions = np.array(state.early_evictions if state.evicts_early else 0)
    totals = {"size": cursor.size.sum(-1)}
    if not state.holds_items:
        totals |= {
            "episodes": episodes.sum(-1),
            "unflagged_resets": cursor.unflagged_resets.sum(-1),
        }
    if state.evicts_early:
        totals["early_evictions"] = early_evictions
    if state.priorities is not None:
        totals["skipped_priorities"] = np.array(state.priorities.skipped)
    return Counts(cursor.size, totals)


def settings_of(state: State) -> dict[str, Any]:
    settings: dict[str, Any] = {"capacity": state.capacity, "num_envs": state.num_envs}
    if state.mean_episode_length:
        settings["mean_episode_length"] = f"{state.mean_episode_length:g}"
    if state.sharding is not None:
        settings["shards"] = state.shards.count
    if state.offload:
        settings["offload"] = state.offload.name
    return settings


def stored_fields(state: State) -> dict[str, PyTree]:
    example = state.schema.example
    if state.holds_items:
        return {"item": example}
    fields = {name: getattr(example, name) for name in ("obs", "action", "reward", "extras")}
    return {name: tree for name, tree in fields.items() if tree is not None}


def span(values: np.ndarray) -> str:
    """One number, or over a stack their range."""
    low, high = values.min(), values.max()
    return f"{low}" if low == high else f"{low}..{high}"
