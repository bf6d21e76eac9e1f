"""Hindsight at store time: relabeled copies, to be kept in another buffer."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay.arguments import check_key, positive_int
from jaxreplay.episodes.index import Index, Place, check_index
from jaxreplay.episodes.reader import Reader
from jaxreplay.episodes.state import State, check_state
from jaxreplay.hindsight.relabel import relabel
from jaxreplay.hindsight.task import Hindsight, check_hindsight
from jaxreplay.pytrees import zero_unless
from jaxreplay.sampling import get
from jaxreplay.step import Step


def newest_episode(state: State, max_length: int) -> Index:
    """The last `max_length` held steps of each env's newest episode, as `[time, num_envs]`.

    A shorter episode is padded at the end with indices that name nothing.
    """
    check_state(state)
    state.check_has_episodes()
    return _newest_episode(state, positive_int("max_length", max_length))


@functools.partial(jax.jit, static_argnames="max_length")
def _newest_episode(state: State, max_length: int) -> Index:
    def in_env(env: Array) -> Index:
        reader = Reader(state, Place.of(state, env, jnp.int32(0), jnp.bool_(True)))
        offsets = jnp.arange(max_length, dtype=jnp.int32)
        offsets -= jnp.minimum(reader.steps_before, max_length - 1)
        return zero_unless(offsets <= 0, reader.index(offsets))

    if state.num_envs is None:
        return in_env(jnp.int32(0))
    return jax.vmap(in_env, out_axes=1)(jnp.arange(state.num_envs, dtype=jnp.int32))


def with_relabeled_copies(
    state: State, key: Array, index: Index, hindsight: Hindsight, copies: int
) -> tuple[Step, Array]:
    """Each transition of `index`, followed by `copies` copies of it under new goals.

    Every copy is relabeled, whatever `hindsight.probability` is.

    Returns:
        Steps and their mask, for `extend`. Their first axis is `copies + 1` times as long as that
        of `index`. They are in no order of time, so each is truncated.
    """
    check_state(state)
    check_key(key)
    check_index(index)
    check_hindsight(hindsight)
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
