"""The text form of a state: what it holds, never the arrays."""

from __future__ import annotations

from collections import OrderedDict
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array

from jaxreplay.episodes.schema import summary
from jaxreplay.pytrees import is_concrete

if TYPE_CHECKING:
    from jaxreplay.episodes.state import State


def describe(state: State) -> str:
    facts = [f"capacity={state.capacity}", f"num_envs={state.num_envs}"]
    if state.sharding is not None:
        facts.append(f"shards={state.shards.count}")
    leaves = jax.tree.leaves(state)
    # A tree map can put anything in a state's leaves.
    if leaves and all(isinstance(x, Array | np.ndarray) for x in leaves) and state.cursor.size.ndim:
        facts = [*_contents(state), *facts, f"bytes={state.nbytes:_}"]
    example = state.schema.example
    names = ("obs", "action", "reward", "extras")
    fields = {"item": example} if state.holds_items else {n: getattr(example, n) for n in names}
    lines = [", ".join(facts)]
    lines += [f"{name}={summary(tree)}" for name, tree in fields.items() if tree is not None]
    return "State(\n" + "".join(f"  {line},\n" for line in lines) + ")"


def _contents(state: State) -> list[str]:
    if not is_concrete(state):
        return ["traced"]
    if state.is_donated:
        return ["donated"]
    stack = state.stack_shape
    count: Any = _count
    for _ in stack:
        count = jax.vmap(count)
    with state.readable() as readable, jax.ensure_compile_time_eval():
        counts = jax.device_get(count(readable))
    facts = [f"stack={stack}"] if stack else []
    for name, values in counts.items():
        low, high = values.min(), values.max()
        facts.append(f"{name}={low}" if low == high else f"{name}={low}..{high}")
    return facts


@jax.jit
def _count(state: State) -> OrderedDict[str, Array]:
    counts = OrderedDict(size=state.cursor.size.sum())
    if not state.holds_items:
        episodes = state.shards.read(type(state).episodes_held, state, axis=0)
        counts.update(episodes=episodes.sum(), unflagged_resets=state.unflagged_resets)
    if state.priorities is not None:
        counts.update(skipped_priorities=state.skipped_priorities)
    return counts
