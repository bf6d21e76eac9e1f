"""Refuses to relabel a batch that was transformed, since relabeled rows come from the store."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._src.base.pytrees import select
from jaxreplay._src.draws.eligibility import Eligibility
from jaxreplay._src.episodes.continuity import are_identical
from jaxreplay._src.episodes.position import Position
from jaxreplay._src.episodes.reader import Reader
from jaxreplay._src.episodes.state import State
from jaxreplay._src.functions.calls import jit_on_state, map_index
from jaxreplay._src.views.base import Batch, read_row
from jaxreplay._src.views.sequences import SequenceBatch
from jaxreplay._src.views.transitions import TransitionBatch

# Two compilations may round a sum differently, by this share of its largest term at the most.
_ROUNDING = 1e-4


def check_types(row: Batch, reread: Batch) -> None:
    """Compares shapes and dtypes, which is all that can be seen under `jit`."""
    for name, value in vars(row).items():
        if name in Batch.__dataclass_fields__:
            continue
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
    state: State, position: Position, row: TransitionBatch | SequenceBatch
) -> dict[str, Array]:
    position = Eligibility(history=row.view.history).among(state).restrict(position)
    reader = Reader(state, position)
    stored = read_row(row.view, reader)
    # A window at the newest step grows with later writes.
    same_steps = row.steps == stored.steps if isinstance(row, TransitionBatch) else row.mask
    comparable = same_steps & position.valid & ~row.relabeled

    def differs(name: str, scale: Any = None) -> Array:
        """In any bit, or with a `scale` by more than the rounding of values of that size."""
        given = getattr(row, name)
        leaves = (
            jax.tree.leaves(given),
            jax.tree.leaves(select(comparable, getattr(stored, name), given)),
        )
        result = jnp.bool_(False)
        for a, b in zip(*leaves, strict=True):
            if scale is None:
                result |= ~are_identical(a, b, jnp.bool_(True))
            else:
                tolerance = _ROUNDING * jnp.nan_to_num(scale).astype(a.dtype)
                result |= ~jnp.isclose(a, b, 0, tolerance, equal_nan=True).all()
        return result

    terms = reader.step(jnp.arange(row.view.span, dtype=jnp.int32)).reward
    scales = {"reward": jnp.abs(terms).max(initial=0), "discount": 1.0}
    names = ("obs", "action", "reward", "next_obs", "terminated", "discount")
    return {name: differs(name, scales.get(name)) for name in names if hasattr(row, name)}


def _type_of(leaf: Array) -> tuple[Any, ...]:
    return leaf.shape, leaf.dtype


def _changed(name: str) -> ValueError:
    return ValueError(
        f"batch.{name} differs from what this buffer holds: the batch was transformed or joined "
        "with another buffer's, or update_rewards ran since the draw. Relabel it before that, as "
        "sample(..., hindsight=) does."
    )
