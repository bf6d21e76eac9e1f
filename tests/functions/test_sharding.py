"""A sharded buffer against the list model, and against the same buffer on one device."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, all_indices, name_of, random_history, rows, scalar_step, stack
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from model import transition

import jaxreplay as jrp
from jaxreplay import goals

pytestmark = pytest.mark.slow

AS_GIVEN = jrp.Priority(alpha=1, epsilon=0)
VIEW = jrp.Transitions(2, 0.5)


def over(devices, axis_type=AxisType.Explicit, replicas=1):
    shape, names = (devices, replicas), ("data", "model")
    mesh = jax.make_mesh(shape, names, (axis_type,) * 2, devices=jax.devices("cpu"))
    return NamedSharding(mesh, P("data"))


def reached(achieved, goal, step):
    return achieved == goal


def same(a, b):
    """Apart from `probability`, which depends on the number of shards."""
    a, b = (dataclasses.replace(jax.device_get(x), probability=None) for x in (a, b))
    chex.assert_trees_all_equal(a, b)


@pytest.mark.parametrize(
    ("sharding", "mesh_is_set"),
    [(over(8), False), (over(4, AxisType.Auto, replicas=2), True)],
    ids=["8 explicit", "4 auto, replicated"],
)
def test_against_the_list_model(sharding, mesh_is_set):
    shards, hindsight = sharding.mesh.shape["data"], jrp.Hindsight(reached, reached)
    history = random_history(
        0, 40, 8, 3, writes=20, lengths=(1, 3), priority=AS_GIVEN, sharding=sharding
    )
    twin = random_history(0, 40, 8, 3, writes=20, lengths=(1, 3), priority=AS_GIVEN)
    state = single = None
    for t in range(20):
        single, _ = twin.send(single)
        with jax.set_mesh(sharding.mesh) if mesh_is_set else contextlib.nullcontext():
            state, model = history.send(state)
            model.give_masses(model.held())
            # Reversed, so that each row lies on a shard other than its transition's.
            index = jax.tree.map(lambda x: np.asarray(x)[::-1], all_indices(state))
            errors = np.random.default_rng(t).choice([1, 2, 5 + t, np.nan], 40)
            state = jrp.update_priorities(state, index, errors)
            model.update_priorities([name_of(i) for i in rows(index)], errors)
            held = jrp.get(state, index, VIEW)
            drawn = jrp.sample(state, KEY, 40, VIEW, beta=0.5)
            relabeled = [jrp.relabel(state, KEY, batch, hindsight) for batch in (held, drawn)]
            assert (jrp.size(state), state.skipped_priorities) == (
                len(model.held()),
                model.skipped_priorities,
            )

        assert drawn.reward.sharding.is_equivalent_to(sharding, 1)
        same(held, jrp.get(single, index, VIEW))
        for batch, result in zip((held, drawn), relabeled, strict=True):
            same(result, jrp.relabel(single, KEY, jax.device_get(batch), hindsight))

        totals = collections.Counter()
        for (env, _), mass in model.masses.items():
            totals[env * shards // 8] += mass
        weights = np.zeros(40)
        for i, row in enumerate(rows(drawn)):
            name, shard = name_of(row.index), i * shards // 40
            assert row.valid == (totals[shard] > 0)
            if row.valid:
                expected = transition([], model.rest_of_episode(*name), 2, 0.5)
                assert {field: getattr(row, field) for field in expected} == expected
                assert row.probability == pytest.approx(model.masses[name] / totals[shard] / shards)
                in_one_buffer = model.masses[name] / totals.total()
                weights[i] = in_one_buffer**-0.5 * in_one_buffer / row.probability
        np.testing.assert_allclose(drawn.weight, weights / weights.max(), rtol=1e-5)


@functools.cache
def short_history(sharding=None):
    history = random_history(2, 24, 4, writes=6, sharding=sharding)
    *_, (state, model) = history
    return state, model


@pytest.mark.parametrize("view", [jrp.Transitions(), jrp.Sequences(1, stride=2)], ids=str)
def test_weights_make_up_for_uneven_and_empty_shards(view):
    t = np.arange(8)[:, None] + 10 * np.arange(4)
    state = jrp.init(scalar_step(), 32, num_envs=4, sharding=over(4))
    state = jrp.extend(state, jrp.Step(t, t, t, t + 1, t < 0, t < 0), mask=t % 10 < [8, 1, 3, 0])
    batch = jax.device_get(jrp.sample(state, KEY, (500, 32), view))
    assert (batch.valid == (np.arange(32) < 24)).all()
    starts = [s for s in [*range(8), 10, 20, 21, 22] if s % view.starts.stride == 0]
    share = np.bincount(batch.obs.ravel(), batch.weight.ravel())[starts] / batch.weight.sum()
    np.testing.assert_allclose(share, 1 / len(starts), rtol=0.15)
    assert jrp.can_sample(state, np.array([0, 1]) + len(starts), view).tolist() == [True, False]


def test_shards_draw_independently():
    state = jrp.init_items(0, 4000, num_envs=4, sharding=over(4))
    state = jrp.extend(state, np.tile(np.arange(1000)[:, None], 4))
    drawn = np.asarray(jrp.sample(state, KEY, 400, replace=False).data).reshape(4, 100)
    assert [len(set(part)) for part in drawn] == [100] * 4
    assert (drawn[0] == drawn[1]).sum() < 5
    with pytest.raises(ValueError, match="shards has less than its share"):
        jrp.sample(
            jrp.extend(
                jrp.init_items(0, 4000, num_envs=4, sharding=over(4)),
                np.zeros((1000, 4), int),
                mask=np.tile([0, 1, 1, 1], (1000, 1)),
            ),
            KEY,
            400,
            replace=False,
        )


def test_every_other_function_agrees_with_one_device():
    def results(state):
        index, hindsight = jrp.locate(state, [0, -1, 1], [3, 0, 2]), jrp.Hindsight(reached)
        state = jrp.update_extras(state, index, {"coin": [True, True, False]})
        state = jrp.resize(state, 16)
        return (
            jrp.get(state, index).extras,
            jrp.returns_to_go(state, index, 0.5),
            jrp.sample_goals(state, KEY, index, goals.Offset(jnp.array([0, 1, 2]))),
            jrp.with_relabeled_copies(state, KEY, jrp.newest_episode(state, 2), hindsight, 1),
        )

    (sharded, model), (single, _) = short_history(over(4)), short_history()
    assert f"episodes={model.episodes()}, " in repr(sharded)
    chex.assert_trees_all_equal(*(jax.device_get(jax.jit(results)(s)) for s in (sharded, single)))


def test_under_vmap_with_no_rows_and_with_the_mesh_set():
    state = jrp.add(jrp.init_items(0, 64, num_envs=8, sharding=over(4)), np.arange(8))
    batch = jrp.sample(state, KEY, (3, 8))
    assert (jax.vmap(lambda index: jrp.get(state, index).data)(batch.index) == batch.data).all()
    assert jrp.get(state, jrp.locate(state, np.zeros(0, int))).data.shape == (0,)
    with jax.set_mesh(over(4).mesh):
        assert "size=8, " in repr(state)


def test_a_file_moves_between_numbers_of_devices(tmp_path):
    history = random_history(
        0, 40, 8, 3, writes=20, lengths=(1, 3), priority=AS_GIVEN, sharding=over(8)
    )
    *_, (state, _) = history
    state = jrp.update_priorities(state, all_indices(state), np.arange(40.0))
    jrp.save(tmp_path / "8.npz", state)
    moved = jrp.load(tmp_path / "8.npz", sharding=over(4, AxisType.Auto, replicas=2))
    jrp.save(tmp_path / "4.npz", moved)
    jrp.save(tmp_path / "1.npz", jrp.load(tmp_path / "4.npz"))
    assert (tmp_path / "1.npz").read_bytes() == (tmp_path / "8.npz").read_bytes()
    again = jrp.load(tmp_path / "1.npz", sharding=over(8))
    chex.assert_trees_all_equal(*(jrp.sample(s, KEY, 40, VIEW, beta=0.5) for s in (state, again)))


@pytest.mark.parametrize(
    ("axis_type", "envs"), [(AxisType.Explicit, 8), (AxisType.Auto, 512)], ids=["explicit", "auto"]
)
def test_a_scan_keeps_stored_data_on_its_device(axis_type, envs):
    sharding = over(4, axis_type)
    example = jrp.Step(jnp.zeros(37), 0, 0.0, jnp.zeros(37), False, False)

    def train(steps):
        def cycle(state, step):
            state = jrp.add(state, step)
            batch = jrp.sample(state, KEY, 64, VIEW)
            errors = sum(x.reshape(64, -1).sum(1).astype(float) for x in jax.tree.leaves(batch))
            return jrp.update_priorities(state, batch.index, errors), None

        state = jrp.init(example, 2**22, num_envs=envs, priority=AS_GIVEN, sharding=sharding)
        return jax.lax.scan(cycle, state, steps)[0]

    by_env = sharding.update(spec=P(None, "data"))
    steps = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(
            (3, envs, *np.shape(x)), jnp.result_type(x), sharding=by_env
        ),
        example,
    )
    compiled = jax.jit(train).lower(steps).compile()
    memory, state_bytes = compiled.memory_analysis(), jax.eval_shape(train, steps).nbytes
    assert memory.output_size_in_bytes + memory.temp_size_in_bytes < 1.02 * state_bytes / 4
    moves = re.findall(r"= (.*) (all-\w+|collective-\w+|reduce-scatter)\S*\(", compiled.as_text())
    shapes = {(kind, size) for types, kind in moves for size in re.findall(r"\[(.*?)\]", types)}
    # Scalars, and the indices and errors for the update.
    assert shapes == {("all-gather", "64"), *(("all-reduce", size) for size in ("", "1", "2"))}


def test_unsharded_states_inside_the_users_own_shard_map_and_pmap(tmp_path):
    def cycle(state, step):
        state = jrp.add(state, step)
        batch = jrp.sample(state, KEY, 4)
        return jrp.update_priorities(state, batch.index, batch.reward), batch

    def everything_else(state):
        batch = jrp.sample(state, KEY, 4, jrp.Sequences(2, "inside"), prioritized=False)
        state = jrp.update_extras(jrp.end_episode(state), batch.index, {"coin": batch.valid})
        batch = jrp.relabel(state, KEY, batch, jrp.Hindsight(reached))
        return jrp.returns_to_go(state, batch.index, 1)

    def mapped(function):
        return jax.jit(jax.shard_map(jax.vmap(function), mesh=over(4).mesh, out_specs=P("data")))

    states = [s for s, _ in itertools.islice(random_history(0, 12, 2, priority=AS_GIVEN), 8, 12)]
    step = jax.tree.map(lambda x: np.ones((2, *x.shape), x.dtype), states[0].schema.example)
    expected, inputs = stack([cycle(s, step) for s in states]), (stack(states), stack([step] * 4))
    split = jax.device_put(inputs, over(4))
    for result in (jax.pmap(cycle)(*inputs), mapped(cycle)(*split)):
        chex.assert_trees_all_close(jax.device_get(result), expected, rtol=2e-7)
    # Tracing is where check_vma would object.
    assert mapped(everything_else).eval_shape(split[0]).shape == (4, 4)
    assert "stack=(4,)" in repr(result[0])
    jrp.save(tmp_path / "stack.npz", result[0])
    assert jrp.load(tmp_path / "stack.npz").stack_shape == (4,)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jrp.init_items(0, 9, num_envs=6, sharding=over(4)), "multiple of the 4 shards"),
        (lambda: jrp.init_items(0, 9, sharding=over(4)), "num_envs must be a multiple"),
        (lambda: jrp.init_items(0, 9, sharding=over(4).mesh), "must be of type NamedSharding"),
        (lambda: jrp.init_items(0, 9, sharding=over(4).update(spec=P())), "must split one axis"),
        (
            lambda: jrp.sample(short_history(over(4))[0], KEY, (4, 6)),
            "batch_size must be a multiple",
        ),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("capacity", [8, 40_000], ids=["smaller", "a deeper tree"])
def test_resize_keeps_the_priorities(capacity):
    state = jrp.init_items(0, 100, num_envs=4, priority=AS_GIVEN, sharding=over(2))
    items = np.arange(1, 13).reshape(3, 4)
    state = jrp.resize(jrp.extend(state, items, errors=items), capacity)
    state = jrp.add(state, np.full(4, 13), errors=np.full(4, 13))
    kept = np.vstack([items, np.full(4, 13)])[-capacity // 4 :]
    batch = jrp.get(state, jrp.locate(state, np.arange(len(kept))[:, None], np.arange(4)))
    assert batch.data.tolist() == kept.tolist()
    shard_totals = kept.reshape(-1, 2, 2).sum((0, 2)).repeat(2)
    np.testing.assert_allclose(batch.probability, kept / shard_totals / 2, rtol=1e-6)


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_items_and_stacks_print(axis_type):
    def make(count, sharding):
        steps = stack([stack([scalar_step(t, terminated=True)] * 2) for t in range(4)])
        state = jrp.init(scalar_step(), 8, num_envs=2, mean_episode_length=4, sharding=sharding)
        return jrp.extend(state, steps, mask=jnp.arange(8).reshape(4, 2) < count)

    sharding, counts = over(2, axis_type), jnp.array([1, 4, 8])
    items = jrp.add(jrp.init_items(0, 8, num_envs=2, sharding=sharding), np.arange(2))
    assert "size=2," in repr(items)
    sharded, single = (jax.vmap(make, (0, None))(counts, x) for x in (sharding, None))
    assert repr(sharded).replace("shards=2, ", "") == repr(single)
    assert sharded.early_evictions.tolist() == single.early_evictions.tolist() == [0, 0, 2]
