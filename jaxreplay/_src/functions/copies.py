"""Hindsight at store time: relabeled copies, to be kept in another buffer."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._src.base.arguments import check_key, positive_int
from jaxreplay._src.base.pytrees import select, zero_unless
from jaxreplay._src.episodes.index import Index, check_index
from jaxreplay._src.episodes.position import Position
from jaxreplay._src.episodes.reader import Reader
from jaxreplay._src.episodes.state import State, check_has_episodes
from jaxreplay._src.functions.calls import check_state, jit_on_state
from jaxreplay._src.functions.read import get
from jaxreplay._src.functions.relabel import relabel
from jaxreplay._src.goals.hindsight import Hindsight, check_hindsight
from jaxreplay._src.inputs.step import Step, step_fields


def newest_episode(state: State, max_length: int) -> Index:
    """Names the steps of each env's newest episode, be it open or finished.

    Args:
        state: The buffer.
        max_length: Of a longer episode, only that many last steps are named.

    Returns:
        An index of shape `[max_length, num_envs]`, oldest step first. A shorter episode is padded
        at the end with indices that name nothing.

    Examples:
        >>> import jaxreplay as jrp
        >>> step = jrp.Step(0.0, 1, 1.0, 0.5, False, False)
        >>> state = jrp.add(jrp.init(step, capacity=10), step)
        >>> jrp.newest_episode(state, 2).serial.tolist()
        [1, 0]
    """
    check_state(state)
    check_has_episodes(state)
    return _newest_episode(state, positive_int("max_length", max_length))


@jit_on_state(static_argnames="max_length")
def _newest_episode(state: State, max_length: int) -> Index:
    def in_env(state: State, env: Array) -> Index:
        reader = Reader(state, Position.of(state, env, jnp.int32(0), jnp.bool_(True)))
        offsets = jnp.arange(max_length, dtype=jnp.int32)
        offsets -= jnp.minimum(reader.steps_before, max_length - 1)
        return zero_unless(offsets <= 0, reader.index(offsets))

    def in_all_envs(state: State) -> Index:
        return jax.vmap(in_env, (None, 0), 1)(state, jnp.arange(state.envs, dtype=jnp.int32))

    if state.num_envs is None:
        return in_env(state, jnp.int32(0))
    return state.shards.read(in_all_envs, state, axis=1)


def with_relabeled_copies(
    state: State, key: Array, index: Index, hindsight: Hindsight, copies: int
) -> tuple[Step, Array]:
    """Each transition of `index`, followed by `copies` copies of it under new goals.

    Args:
        state: The buffer.
        key: A PRNG key.
        index: The transitions to copy, such as those of `newest_episode`.
        hindsight: The task and the strategy. Every copy is relabeled, whatever its `probability`.
        copies: How many relabeled copies follow each transition.

    Returns:
        Steps and their mask, for `extend`. Their first axis is `copies + 1` times as long as that
        of `index`. They are in no order of time, so each is truncated.

    Examples:
        >>> import jax, jaxreplay as jrp
        >>> obs = {"achieved_goal": 0.0, "desired_goal": 9.0}
        >>> step = jrp.Step(obs, 1, -1.0, obs | {"achieved_goal": 0.5}, False, False)
        >>> state = jrp.add(jrp.init(step, capacity=10), step)
        >>> hindsight = jrp.Hindsight(jrp.goals.DistanceReward(0.1), probability=1)
        >>> key, index = jax.random.key(0), jrp.locate(state, 0)
        >>> steps, mask = jrp.with_relabeled_copies(state, key, index, hindsight, copies=1)
        >>> steps.obs["desired_goal"].tolist(), steps.reward.tolist()
        ([9.0, 0.5], [-1.0, 0.0])
    """
    check_state(state)
    check_key(key)
    check_index(index)
    check_hindsight(hindsight)
    return _with_copies(state, key, index, hindsight, positive_int("copies", copies))


@jit_on_state(static_argnames="copies")
def _with_copies(
    state: State, key: Array, index: Index, hindsight: Hindsight, copies: int
) -> tuple[Step, Array]:
    index = index if index.shape else jax.tree.map(lambda leaf: leaf[None], index)
    repeated = jax.tree.map(
        lambda x: jnp.stack([x] * (copies + 1), axis=1).reshape(
            len(x) * (copies + 1), *x.shape[1:]
        ),
        index,
    )
    stored = get(state, repeated)
    relabeled = relabel(state, key, stored, dataclasses.replace(hindsight, probability=1))
    batch = select(jnp.arange(len(repeated.env)) % (copies + 1) == 0, stored, relabeled)
    truncated = jnp.ones_like(batch.truncated)
    return dataclasses.replace(step_fields(batch), truncated=truncated), batch.valid
