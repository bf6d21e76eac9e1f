"""The options of writes and draws, all at once, give the same through every interface."""

import chex
import jax
import numpy as np
import pytest
from helpers import KEY, as_step, random_steps, stack

import jaxreplay as jrp

pytestmark = pytest.mark.slow

SOURCES = [random_steps(env, 0.2, agents=2) for env in range(2)]
EXAMPLE = as_step(next(SOURCES[0]))
STEPS = stack([stack([as_step(next(source)) for source in SOURCES]) for _ in range(9)])
ERRORS = np.arange(1.0, 19).reshape(9, 2)
OPTIONS = {"num_envs": 2, "priority": jrp.Priority(1, 0)}
HINDSIGHT = jrp.Hindsight(jrp.goals.DistanceReward(0.5), jrp.goals.WithinDistance(0.5))
DRAW = {"view": jrp.Transitions(2, 0.5), "newest": 5, "hindsight": HINDSIGHT}
INDEX = jrp.Index(np.int32([0, 1]), np.uint32([8, 9]), np.uint32([0, 0]))


def part(which):
    steps, errors = jax.tree.map(lambda leaf: leaf[which], (STEPS, ERRORS))
    return steps, {"errors": errors}


def by_functions(**options):
    steps, errors = part(slice(None))
    state = jrp.extend(jrp.init(EXAMPLE, 12, **OPTIONS, **options), steps, **errors)
    return jrp.update_rewards(state, INDEX, np.full((2, 2), 50))


def test_through_a_buffer():
    buffer, state = jrp.Buffer(EXAMPLE, 12, **OPTIONS), by_functions()
    for which in [slice(0, 5), 5, slice(6, 9)]:
        steps, errors = part(which)
        (buffer.add if which == 5 else buffer.extend)(steps, **errors)
    buffer.update_rewards(INDEX, np.full((2, 2), 50))
    batch = buffer.sample(64, key=KEY, **DRAW)
    chex.assert_trees_all_close(batch, jrp.sample(state, KEY, 64, **DRAW), rtol=1e-6)
    assert set(batch.index.serial.tolist()) == {7, 8, 9}
    own_errors = ERRORS[batch.index.serial - 1, batch.index.env]
    np.testing.assert_allclose(batch.probability, own_errors / ERRORS[6:].sum(), rtol=1e-6)
    chex.assert_trees_all_equal(buffer.since(None, 4), jrp.since(state, None, 4))
    assert buffer.env_sizes.tolist() == state.env_sizes.tolist() == [6, 6]
    assert [buffer.can_sample(6, newest=n) for n in (5, 4)] == [True, False]


def test_on_two_devices():
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("data",)), jax.P("data"))
    single, sharded = by_functions(), by_functions(sharding=sharding)
    reads = [jrp.since(s, jrp.locate(s, [1, 3], [0, 1]), 4) for s in (single, sharded)]
    chex.assert_trees_all_equal(*jax.device_get(reads))

    batch = jax.device_get(jrp.sample(sharded, KEY, 64, **DRAW))
    assert set(batch.index.serial.tolist()) == {7, 8, 9}
    share = ERRORS[6:] / ERRORS[6:].sum(0) / 2
    np.testing.assert_allclose(
        batch.probability, share[batch.index.serial - 7, batch.index.env], 1e-6
    )
    again = jrp.relabel(single, KEY, jrp.get(single, batch.index, DRAW["view"]), HINDSIGHT)
    chex.assert_trees_all_equal(
        batch, again.replace(weight=batch.weight, probability=batch.probability)
    )
