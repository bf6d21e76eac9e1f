"""Refuses to relabel a batch that was transformed, since relabeled rows come from the store."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._src.base.devices import jit_on_state
from jaxreplay._src.base.pytrees import select
from jaxreplay._src.draws.eligibility import eligible
from jaxreplay._src.episodes.continuity import identical
from jaxreplay._src.episodes.index import Place, map_index
from jaxreplay._src.episodes.reader import Reader
from jaxreplay._src.episodes.state import State
from jaxreplay._src.views.base import Batch, read_row
from jaxreplay._src.views.sequences import SequenceBatch
from jaxreplay._src.views.transitions import TransitionBatch

# Two compilations may round a sum differently, by this share of its largest term at the most.
_ROUNDING = 1e-4


def check_types(row: Batch, reread: Batch) -> None:
    """Compares shapes and dtypes, which is all that can be seen under `jit`."""
    for name, value in vars(row).items():
        if jax.tree.map(_type_of, value) != jax.tree.map(_type_of, getattr(reread, name)):
            raise _changed(name)


def check_values(state: State, batch: Batch) -> None:
    """Compares the fields that no later write changes; only built-in views say which those are."""
    if isinstance(batch, TransitionBatch | SequenceBatch):
        for name, differs in jax.device_get(_differences(state, batch)).items():
            if differs:
                raise _changed(name)


@jit_on_state()
def _differences(state: State, batch: TransitionBatch | SequenceBatch) -> dict[str, Array]:
    return jax.tree.map(jnp.any, map_index(_row_differences, state, batch.index, batch))


def _row_differences(
    state: State, place: Place, row: TransitionBatch | SequenceBatch
) -> dict[str, Array]:
    place = eligible(state, history=row.view.history).restrict(place)
    reader = Reader(state, place)
    stored = read_row(row.view, reader)
    # A window at the newest step grows with later writes.
    same_steps = row.steps == stored.steps if isinstance(row, TransitionBatch) else row.mask
    comparable = same_steps & place.valid & ~row.relabeled

    def same(name: str, matches: Any) -> Array:
        given = getattr(row, name)
        pairs = jax.tree.map(matches, given, select(comparable, getattr(stored, name), given))
        return jnp.array(jax.tree.leaves(pairs), bool).all()

    terms = reader.step(jnp.arange(row.view.span, dtype=jnp.int32)).reward
    tolerance = _ROUNDING * jnp.abs(terms).max(initial=0).astype(row.reward.dtype)
    return {
        "reward": ~same("reward", lambda a, b: ~(jnp.abs(a - b) > tolerance).any()),
        **{
            name: ~same(name, lambda a, b: identical(a.ravel(), b.ravel()))
            for name in ("obs", "action", "next_obs")
        },
    }


def _type_of(leaf: Array) -> tuple[Any, ...]:
    return leaf.shape, leaf.dtype


def _changed(name: str) -> ValueError:
    return ValueError(
        f"batch.{name} is not as this buffer gives it, and relabeled rows would be. Relabel a "
        "batch before transforming it or joining it with another buffer's, as "
        "sample(..., hindsight=) does."
    )
