"""The text form of a state: what it holds, never the arrays."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay.episodes.schema import summary
from jaxreplay.pytrees import is_concrete

if TYPE_CHECKING:
    from jaxreplay.episodes.state import State


def describe(state: State) -> str:
    facts = [f"capacity={state.capacity}", f"num_envs={state.num_envs}"]
    leaves = jax.tree.leaves(state)
    # A tree map can put anything in a state's leaves.
    if leaves and all(isinstance(leaf, Array | np.ndarray) and leaf.ndim for leaf in leaves):
        facts = [*_contents(state), *facts, f"bytes={state.nbytes:_}"]
    step = state.schema.step
    fields = {"obs": step.obs, "action": step.action, "reward": step.reward, "extras": step.extras}
    lines = [", ".join(facts)]
    lines += [f"{name}={summary(tree)}" for name, tree in fields.items() if tree is not None]
    return "State(\n" + "".join(f"  {line},\n" for line in lines) + ")"


def _contents(state: State) -> list[str]:
    if not is_concrete(state):
        return ["traced"]
    if state.is_donated:
        return ["donated"]
    stack = state.cursor.size.shape[:-1]
    count: Any = _count
    for _ in stack:
        count = jax.vmap(count)
    with jax.ensure_compile_time_eval():
        counts = jax.device_get(count(state))
    facts = [f"stack={stack}"] if stack else []
    for name, values in zip(("size", "episodes", "unflagged_resets"), counts, strict=True):
        low, high = values.min(), values.max()
        facts.append(f"{name}={low}" if low == high else f"{name}={low}..{high}")
    return facts


@jax.jit
def _count(state: State) -> tuple[Array, Array, Array]:
    cursor = state.cursor
    env = jnp.arange(len(cursor.size), dtype=jnp.int32)
    later = state.episodes_ago(env, jnp.maximum(cursor.size - 1, 0), cursor)
    return cursor.size.sum(), jnp.where(cursor.size > 0, later + 1, 0).sum(), state.unflagged_resets
