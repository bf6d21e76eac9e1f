import pathlib
import shutil

import chex
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from helpers import KEY, read_all

import jaxreplay as jrp

pytestmark = pytest.mark.usefixtures("standard_promotion")

EXAMPLE = jrp.Step(0.0, 0, 0.0, 0.0, False, False)
INSIDE = jrp.Sequences(3, "inside")


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """Checkpoints that 0.2.0 wrote.

    Three have steps t = 0..11 in a capacity of 10, with ends at 4 and 9, and the held ones have
    the errors 1..10. One has the items 0..299 in a capacity of 257.
    """
    folder = tmp_path_factory.mktemp("checkpoints")
    shutil.unpack_archive(pathlib.Path(__file__).parent / "orbax_0.2.0.zip", folder)
    return folder


def restore(folder, like, checkpointer=ocp.StandardCheckpointer):
    return checkpointer().restore(folder, {"buffer": like})["buffer"]


def arrays_of(folder):
    return ocp.StandardCheckpointer().restore(folder)["buffer"]


def prioritized(view=None, **options):
    return jrp.init(EXAMPLE, 10, priority=jrp.Priority(1, 0, view), **options)


def test_checkpoints_of_0_2_0_restore_unchanged(old):
    plain = read_all(restore(old / "plain", jrp.init(EXAMPLE, 10)))
    assert plain.obs.tolist() == list(range(2, 12))
    assert (plain.terminated + 2 * plain.truncated).tolist() == [0, 0, 1, 0, 0, 0, 0, 2, 0, 0]
    like = prioritized(mean_episode_length=4)
    state = restore(old / "prioritized", like)
    np.testing.assert_allclose(read_all(state).probability * 55, np.arange(1, 11), rtol=1e-6)
    chex.assert_trees_all_equal(jrp.from_checkpoint(arrays_of(old / "prioritized"), like), state)


def test_the_others_name_their_migration(old):
    for name, like in {"inside": prioritized(INSIDE), "items": jrp.init_items(0, 257)}.items():
        with pytest.raises(ValueError, match=r"jaxreplay\.from_checkpoint"):
            restore(old / name, like)
    state = jrp.from_checkpoint(arrays_of(old / "inside"), prioritized(INSIDE))
    held = read_all(state, INSIDE)
    assert held.obs[:, 0].tolist() == [2, 5, 6, 7]
    np.testing.assert_allclose(held.probability * 16, [1, 4, 5, 6], rtol=1e-6)
    items = jrp.from_checkpoint(arrays_of(old / "items"), jrp.init_items(0, 257))
    assert read_all(items, jrp.Items()).data.tolist() == list(range(43, 300))


@pytest.mark.parametrize(
    ("name", "like", "message"),
    [
        ("plain", lambda: jrp.init(EXAMPLE, 20), "do not fit its settings"),
        ("plain", prioritized, "lacks a part of like"),
        ("inside", lambda: jrp.init(EXAMPLE, 10), "has 16 arrays"),
        ("items", lambda: jrp.init_items(0.0, 257), r"int32.*but like has.*float32"),
        ("prioritized", lambda: prioritized(INSIDE, mean_episode_length=4), "another view"),
    ],
)
def test_the_migration_refuses_other_settings(old, name, like, message):
    with pytest.raises(ValueError, match=message):
        jrp.from_checkpoint(arrays_of(old / name), like())


@pytest.mark.parametrize(
    ("saved", "like"),
    [
        (prioritized, lambda: prioritized(INSIDE)),
        (lambda: prioritized(INSIDE), prioritized),
        (lambda: prioritized(INSIDE), lambda: prioritized(jrp.Sequences(4, "inside"))),
        (lambda: jrp.init_items(0, 256), lambda: jrp.resize(jrp.init_items(0, 4), 257)),
    ],
)
def test_orbax_refuses_settings_that_no_shape_shows(tmp_path, saved, like):
    ocp.PyTreeCheckpointer().save(tmp_path / "1", {"buffer": saved()})
    with pytest.raises(ValueError, match="do not match"):
        restore(tmp_path / "1", like())


@pytest.mark.filterwarnings("ignore:Sharding info not provided")
def test_arrays_of_another_capacity_are_refused_at_any_first_use(old, tmp_path):
    state = restore(old / "plain", jrp.init(EXAMPLE, 20), ocp.PyTreeCheckpointer)
    index = jrp.Index(*(jnp.zeros((), dtype) for dtype in ("i4", "u4", "u4")))
    for use in [
        jrp.size,
        jrp.can_sample,
        jrp.diagnose,
        jrp.Buffer.from_state,
        lambda state: jrp.add(state, EXAMPLE),
        lambda state: jrp.get(state, index),
        lambda state: jrp.resize(state, 10),
        lambda state: jrp.save(tmp_path / "buffer.npz", state),
        jax.jit(lambda state: jrp.sample(state, KEY, 4)),
    ]:
        with pytest.raises(ValueError, match=r"do not fit its settings.*capacity=20.*resize"):
            use(state)


def test_the_migration_takes_the_sharding_of_like(tmp_path):
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("data",)), jax.P("data"))
    step = jax.tree.map(lambda leaf: np.full(2, leaf), EXAMPLE)
    ocp.PyTreeCheckpointer().save(
        tmp_path / "1", {"buffer": jrp.add(prioritized(num_envs=2), step)}
    )
    state = jrp.from_checkpoint(
        arrays_of(tmp_path / "1"), prioritized(num_envs=2, sharding=sharding)
    )
    assert state.env_sizes.tolist() == [1, 1]
    assert state.env_sizes.sharding.is_equivalent_to(sharding, 1)


@pytest.mark.slow
@pytest.mark.parametrize("shards", [None, 2])
def test_from_checkpoint_takes_prng_keys(tmp_path, shards):
    mesh = jax.make_mesh((shards or 1,), ("data",), devices=jax.devices("cpu"))
    sharding = shards and jax.NamedSharding(mesh, jax.P("data"))
    like, keys = jrp.init_items(KEY, 4, num_envs=2, sharding=sharding), jax.random.split(KEY)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "1", {"buffer": jrp.add(like, keys)})
    for target in (like, jrp.init_items(KEY, 4, num_envs=2)):
        state = jrp.from_checkpoint(arrays_of(tmp_path / "1"), target)
        held = jrp.get(state, jrp.locate(state, [0, 0], [0, 1])).data
        assert jax.random.key_data(held).tolist() == jax.random.key_data(keys).tolist()


@pytest.mark.slow
def test_from_checkpoint_splits_a_stack_by_env(tmp_path):
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices("cpu"))
    options = {"priority": jrp.Priority(), "sharding": jax.NamedSharding(mesh, jax.P("data"))}
    items = np.arange(6).reshape(3, 2)
    saved = jax.vmap(lambda x: jrp.add(jrp.init_items(0, 4, num_envs=2, **options), x))(items)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "1", {"buffer": saved})
    states = jrp.from_checkpoint(arrays_of(tmp_path / "1"), saved)
    assert states.env_sizes.sharding == saved.env_sizes.sharding
    chex.assert_trees_all_equal(jax.device_get(states), jax.device_get(saved))
