"""Hindsight at store time: relabeled copies, to be kept in another buffer."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay.arguments import positive_int
from jaxreplay.episodes.index import Index
from jaxreplay.episodes.state import State
from jaxreplay.hindsight.relabel import relabel
from jaxreplay.hindsight.task import Hindsight
from jaxreplay.sampling import get
from jaxreplay.step import Step


def with_relabeled_copies(
    state: State, key: Array, index: Index, hindsight: Hindsight, copies: int
) -> tuple[Step, Array]:
    """Each transition of `index`, followed by `copies` copies of it under new goals.

    Every copy is relabeled, whatever `hindsight.probability` is.

    Returns:
        Steps and their mask, for `extend`. Their first axis is `copies + 1` times as long as that
        of `index`. They are in no order of time, so each is truncated.
    """
    return _with_copies(state, key, index, hindsight, positive_int("copies", copies))


@functools.partial(jax.jit, static_argnames="copies")
def _with_copies(
    state: State, key: Array, index: Index, hindsight: Hindsight, copies: int
) -> tuple[Step, Array]:
    stored = jax.tree.map(
        lambda leaf: jnp.repeat(leaf if index.shape else leaf[None], copies + 1, axis=0),
        get(state, index),
    )
    relabeled = relabel(state, key, stored, dataclasses.replace(hindsight, probability=1))
    batch = jax.tree.map(
        lambda old, new: new.at[:: copies + 1].set(old[:: copies + 1]), stored, relabeled
    )
    fields = {field.name: getattr(batch, field.name) for field in dataclasses.fields(Step)}
    return Step(**{**fields, "truncated": jnp.ones_like(batch.truncated)}), batch.valid
