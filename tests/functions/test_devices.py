"""A state stays on the device that it was made on."""

import jax
import numpy as np
import pytest
from helpers import KEY, scalar_step, stack
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxreplay as jrp

pytestmark = pytest.mark.slow

HINDSIGHT = jrp.Hindsight(
    lambda achieved, goal, _: achieved == goal,
    achieved_goal=lambda obs: obs,
    desired_goal=lambda obs: obs,
    with_goal=lambda obs, goal: goal,
)


@pytest.fixture
def home():
    return jax.devices("cpu")[3]


@pytest.fixture
def away():
    """An accelerator, if there is one."""
    return jax.devices()[0]


def devices_of(tree):
    return set().union(*(leaf.devices() for leaf in jax.tree.leaves(tree)))


def addresses(state):
    return [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(state) if leaf.size > 99]


def test_every_way_to_make_a_state_ties_it_to_the_device(home, away, tmp_path):
    episode = {"obs": [0, 1, 2], "action": [0, 0], "reward": [1, 1], "terminal": True}
    path, priority = tmp_path / "buffer.npz", jrp.Priority()
    made = jrp.init(scalar_step(), 8, device=home, priority=priority)
    jrp.save(path, jrp.add(made, scalar_step()))
    with jax.default_device(home):
        by_default = jrp.init(scalar_step(), 8, priority=priority)
    imported = jrp.datasets.from_episodes([episode] * 2, num_envs=2, device=home)
    for state in (made, by_default, jrp.load(path, device=home), jrp.load(path, like=made)):
        assert devices_of(jrp.add(state, jax.device_put(scalar_step(), away))) == {home}
    assert devices_of((imported, jrp.init_items(0, 8, device=home))) == {home}
    assert all(leaf.committed for leaf in jax.tree.leaves(imported))


def test_pure_calls_bring_their_inputs_and_never_move_the_state(home, away):
    step = jrp.Step(0, 0, 0.0, 1, False, False, extras=0.0)
    state = jrp.init(step, 1000, device=home, priority=jrp.Priority())
    before, (far_step, key) = addresses(state), jax.device_put((step, KEY), away)
    with jax.transfer_guard("disallow"):
        state = jrp.add(jrp.add(state, step, donate=True), far_step, donate=True)
        batch = jax.device_put(jrp.sample(state, key, 4), away)
        state = jrp.update_priorities(state, batch.index, batch.reward, donate=True)
        state = jrp.update_extras(state, batch.index, batch.reward, donate=True)
        results = [
            jrp.get(state, batch.index),
            jrp.relabel(state, key, batch, HINDSIGHT),
            jrp.returns_to_go(state, batch.index, 0.5),
            jrp.sample_goals(state, key, batch.index, jrp.goals.Future()),
            jrp.locate(state, batch.action),
        ]
    assert devices_of((state, results)) == {home}
    assert addresses(state) == before


def test_a_buffer_in_host_memory_feeds_a_learner_on_other_devices(home):
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,), devices=jax.devices("cpu"))
    learner = NamedSharding(mesh, P("data"))
    options = {"device": home, "priority": jrp.Priority(1, 0), "batch_sharding": learner}
    buffer = jrp.Buffer(scalar_step(), 1000, **options)
    with buffer.borrow() as state:
        before = addresses(state)
    errors_of = jax.jit(lambda batch: batch.obs + 1)
    with jax.set_mesh(mesh), jax.transfer_guard("disallow"):
        buffer.extend(stack([scalar_step(0), scalar_step(1)]))
        for batch in (buffer.sample(64), next(buffer.batches(64, ahead=2))):
            assert {leaf.sharding for leaf in jax.tree.leaves(batch)} == {learner}
            buffer.update_priorities(batch.index, errors_of(batch))
        assert (len(buffer), buffer.can_sample(2)) == (2, True)
    batch = buffer.sample(64)
    np.testing.assert_allclose(batch.probability, (np.asarray(batch.obs) + 1) / 3, 1e-6)
    with buffer.borrow() as state:
        assert (devices_of(state), addresses(state)) == ({home}, before)


def test_a_buffer_stays_put_under_another_default_device(home, away):
    buffer = jrp.Buffer(scalar_step(), 8)
    with jax.default_device(home):
        buffer.add(scalar_step())
        assert devices_of((buffer.sample(2), buffer.snapshot())) == {away}


def test_devices_that_are_none(home):
    with pytest.raises(TypeError, match="device must be one JAX device"):
        jrp.init(scalar_step(), 8, device=jax.devices())
    with pytest.raises(TypeError, match="batch_sharding must be a JAX device or a sharding"):
        jrp.Buffer(scalar_step(), 8, batch_sharding="gpu")
    split = NamedSharding(jax.make_mesh((1,), ("data",)), P("data"))
    with pytest.raises(ValueError, match="not both"):
        jrp.init(scalar_step(), 8, num_envs=1, device=home, sharding=split)


def test_a_mesh_that_was_set_stays_out_of_unsharded_states(home, tmp_path):
    path, mesh = tmp_path / "buffer.npz", jax.make_mesh((2,), ("data",), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        jrp.save(path, jrp.add(jrp.init_items(0, 37), 7))
        state = jrp.init_items(0, 37, device=home)
        for buffer in (jrp.Buffer(0, 37, device=home), jrp.Buffer.load(path, device=home)):
            buffer.add(7)
            batch = buffer.sample(2)
            assert (batch.data.tolist(), devices_of(batch)) == ([7, 7], {home})
    for other in (jrp.add(state, 7), jrp.load(path)):
        assert jrp.sample(other, KEY, 2).data.tolist() == [7, 7]
