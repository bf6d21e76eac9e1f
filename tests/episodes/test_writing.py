import dataclasses
import warnings

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, filled, name_of, read_all, scalar_step, stack

import jaxreplay as jrp


def test_leaves_come_back_bit_for_bit(x64):
    rng = np.random.default_rng(0)
    tree = {
        "image": rng.integers(0, 256, (30, 30), np.uint8),
        "bool": np.array([True, False]),
        "int": np.int32(16_777_217),
        "int4": np.array(3, jnp.int4),
        "signed": np.int8(-5),
        "bfloat16": np.array([1.5, -0.0, np.nan], jnp.bfloat16),
        "float16": np.float16(0.1),
        "float32": np.array([1e-42, -0.0, np.inf, np.nan], np.float32),
        "widest": np.array(0.1, jnp.result_type(float)),
        "complex": np.complex64(1 + 2j),
        "empty": np.zeros((0, 3), np.float32),
    }
    step = jrp.Step(tree, tree, np.array([1, 2], jnp.bfloat16), tree, False, False, (tree, None))
    state = filled([step, step], 4)
    row = jrp.get(state, jrp.locate(state, 0))
    assert row.has_next_action
    for field in ("obs", "action", "reward", "next_obs", "extras"):
        chex.assert_trees_all_equal_shapes_and_dtypes(getattr(row, field), getattr(step, field))
        as_bytes = jax.tree.map(
            lambda x: np.asarray(x).tobytes(), [getattr(x, field) for x in (row, step)]
        )
        assert as_bytes[0] == as_bytes[1]


@pytest.mark.slow
@pytest.mark.parametrize("width", [16, 29, 71, 150])
def test_vectorized_rows_keep_and_compare_every_value(width):
    rng, shape = np.random.default_rng(0), (2 * width + 1, width)
    dtypes = map(np.dtype, (np.float32, np.int32, jnp.bfloat16, np.uint8))
    obs = {
        str(d): rng.integers(256, size=(*shape, d.itemsize), dtype="B").view(d)[..., 0]
        for d in dtypes
    }
    next_obs = jax.tree.map(lambda leaf: np.roll(leaf, -1, 0), obs)
    # Every other step jumps, each in another place of its row.
    next_obs["uint8"][2 * np.arange(width), np.arange(width)] ^= 1
    zeros = np.zeros(shape[0], bool)
    steps = jrp.Step(obs, obs, zeros, next_obs, zeros, zeros)
    each = [jax.tree.map(lambda leaf, t=t: leaf[t], steps) for t in range(shape[0])]
    empty = jrp.init(each[0], 2000)
    for state in (jrp.extend(empty, steps), filled(each, 2000)):
        assert state.unflagged_resets == width
        batch = jrp.get(state, jrp.locate(state, np.arange(shape[0])))
        got = jax.tree.leaves((batch.obs, batch.action, batch.next_obs))
        for leaf, expected in zip(got, jax.tree.leaves((obs, obs, next_obs)), strict=True):
            assert np.asarray(leaf).tobytes() == expected.tobytes()


def test_keys_can_be_stored():
    step = jrp.Step({"key": KEY}, 0, 0.0, {"key": KEY}, False, False, extras=KEY)
    state = jrp.add(jrp.add(jrp.init(step, 100_000), step), step)
    batch = jrp.sample(state, KEY, 3)
    assert (batch.extras == KEY).all()
    assert (batch.obs["key"] == KEY).all()
    assert state.unflagged_resets == 0


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_harmless_conversions(wrap, x64):
    example = jrp.Step(np.zeros(2, np.float32), np.int32(0), 0, np.zeros(2, np.float32), 0, 0)
    step = jrp.Step(
        np.array([0.1, 0.2]), 7, np.int32(3), np.array([1, 2], np.uint8), 1.0, np.int32(0)
    )
    row = read_all(wrap(jrp.add)(jrp.init(example, 1), step))
    np.testing.assert_array_equal(row.obs, np.float32([[0.1, 0.2]]), strict=True)
    np.testing.assert_array_equal(row.action, np.int32([7]), strict=True)
    assert jnp.issubdtype(row.reward.dtype, jnp.floating)
    assert (row.reward, row.terminated, row.truncated) == (3, True, False)


def test_a_masked_step_may_hold_anything():
    state = jrp.init(scalar_step(), 4, num_envs=2)
    step = jrp.Step([1, 2**40], [0, 0], [0, 1e300], [2, 0], [0, np.nan], [0, 7])
    assert jrp.size(jrp.add(state, step, mask=[1, 0])) == 1
    chex.assert_trees_all_equal(jrp.add(state, step, mask=[0, 0]), state)


def test_host_arrays_may_be_reused_at_once():
    frame = np.zeros(2**16, np.float32)
    step = jrp.Step(frame, 0, 0.0, frame, False, True)
    state = jrp.init(step, 20)
    for t in range(20):
        frame[:] = t
        state = jrp.add(state, step, donate=True)
    assert read_all(state).obs[:, -1].tolist() == list(range(20))


def ulps_above(value, count, dtype=np.float32):
    value = np.asarray(value, dtype)
    return (value.view(f"uint{8 * value.itemsize}") + count).view(dtype)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("next_obs", "obs", "same"),
    [
        (np.float32([1.9, 1e6]), ulps_above([1.9, 1e6], 3), True),
        (np.array([1.5], jnp.bfloat16), ulps_above([1.5], 2, jnp.bfloat16), True),
        (np.float32([np.nan, np.inf, 0.0]), np.float32([-np.nan, np.inf, -0.0]), True),
        (np.float32([0.7, 1e-8]), np.float32([0.7, 0]), True),
        (np.array([200], jnp.bfloat16), np.array([204], jnp.bfloat16), False),
        (np.float32([1.0]), np.float32([1.0001]), False),
        (np.float32([1e-9]), np.float32([2e-9]), False),
        (np.float32([1e9, 0.1]), np.float32([1e9, 0.101]), False),
        (np.float32([np.inf]), np.float32([1]), False),
        (np.float32([np.inf]), np.float32([-np.inf]), False),
        (np.float32([np.nan]), np.float32([1]), False),
        (np.int32([16_777_216]), np.int32([16_777_217]), False),
        (np.array([True]), np.array([False]), False),
    ],
)
def test_only_a_real_jump_cuts_an_episode(next_obs, obs, same):
    state = filled([scalar_step(obs, next_obs), scalar_step(obs, obs)], 4)
    batch = read_all(state)
    assert batch.truncated.tolist() == [not same, False]
    assert state.unflagged_resets == int(not same)
    if not same:
        np.testing.assert_array_equal((batch.next_obs[0], batch.obs[1]), (next_obs, obs))


@pytest.mark.parametrize(
    "write",
    [
        lambda state, **options: jrp.add(state, scalar_step(1), **options),
        lambda state, **options: jrp.extend(state, stack([scalar_step(1)]), **options),
        jrp.end_episode,
    ],
    ids=["add", "extend", "end_episode"],
)
def test_only_donation_consumes_a_state(write):
    state = filled([scalar_step(0)], 4)
    before = jax.tree.map(np.array, state)
    copied = write(state)
    expected = jax.tree.map(np.array, copied)
    write(copied, donate=True)
    # Before JAX 0.12, a NumPy view of a leaf would turn its donation into a copy.
    chex.assert_trees_all_equal(jax.tree.map(jax.numpy.copy, state), before)
    chex.assert_trees_all_equal(write(state, donate=True), expected)
    with pytest.raises(ValueError, match="donated"):
        write(state)


def test_an_example_that_shares_arrays_can_be_donated():
    obs, flag = jnp.zeros(3), jnp.bool_(False)
    step = jrp.Step(obs, obs, 0.0, obs, flag, flag)
    assert jrp.size(jrp.add(jrp.init(step, 4), step, donate=True)) == 1


def test_copying_a_large_state_warns_once():
    step = scalar_step(np.zeros(4096, np.float32))
    state = jrp.init(step, 1001)
    jax.jit(jrp.add)(state, step)
    with pytest.warns(UserWarning, match="donate=True") as caught:
        jrp.add(state, step)
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        jrp.add(state, step)


def test_capacity_rounds_up_to_whole_envs():
    assert jrp.init(scalar_step(), 10, num_envs=4).capacity == 12


@pytest.mark.parametrize("envs", [1, 64, 1024])
def test_bookkeeping_is_under_16_bytes_a_transition(envs):
    step = dataclasses.replace(scalar_step(jnp.zeros(17)), action=jnp.zeros(6))
    state = jax.eval_shape(lambda: jrp.init(step, 2**20, num_envs=envs))
    assert state.nbytes / 2**20 - 4 * (2 * 17 + 6 + 1) <= 16


def test_repr():
    step = dataclasses.replace(scalar_step({"x": np.zeros(3)}, {"x": np.ones(3)}), extras=True)
    state = filled([step, step], 1000)
    assert repr(state) == (
        "State(\n"
        "  size=2, episodes=2, unflagged_resets=1, capacity=1000, num_envs=None, bytes=45_032,\n"
        "  obs={'x': float32[3]},\n  action=int32[],\n  reward=float32[],\n  extras=bool[],\n)"
    )
    assert "stack=(2,), size=0..2," in repr(stack([state, jrp.init(step, 1000)]))
    assert "capacity=1000" in repr(jax.eval_shape(lambda: state))
    seen = []
    jax.jit(lambda traced: seen.extend([repr(traced), repr(state)]))(state)
    assert "traced" in seen[0]
    assert seen[1] == repr(state)
    jrp.end_episode(state, donate=True)
    assert "donated" in repr(state)


@pytest.mark.parametrize("envs", [2, 512])
def test_steps_may_have_no_observation(envs):
    state = jrp.init(jrp.Step(None, 0, 0.0, None, False, False), envs, num_envs=envs)
    env = np.arange(envs)
    state = jrp.add(state, jrp.Step(None, env, env, None, env < 0, env < 0))
    batch = jrp.sample(state, KEY, 8)
    assert batch.obs is None
    np.testing.assert_array_equal(batch.action, batch.index.env)


@pytest.mark.slow
@pytest.mark.parametrize(("envs", "rows"), [(3, 5000), (600, 5000), (600, 20_000)])
@pytest.mark.parametrize("width", [11, 20])
def test_large_rings(envs, rows, width):
    """Many envs have their own layout, and all but huge batches prefetch narrow rows."""
    slots = 2**16 if envs == 3 else 128
    example = jrp.Step(np.zeros(width, "f"), 0, 0.0, np.zeros(width, "f"), False, False)
    t, env = np.indices((slots + 30, envs))
    obs = np.float32(1000 * env + t % 1000)[..., None] + np.arange(width, dtype=np.float32) / 32
    steps = jrp.Step(obs, t, env, obs + 1, t < 0, t % 1000 == 999)
    state = jrp.extend(jrp.init(example, slots * envs, num_envs=envs), steps, donate=True)
    batch = jax.device_get(jrp.sample(state, KEY, rows, jrp.Transitions(2, gamma=1.0)))
    env, t = name_of(batch.index)
    assert t.min() >= 30
    assert state.unflagged_resets == 0
    np.testing.assert_array_equal(batch.obs, obs[t, env])
    np.testing.assert_array_equal(batch.next_obs, batch.obs + batch.steps[:, None])
    np.testing.assert_array_equal(batch.action, t)
    np.testing.assert_array_equal(batch.reward, env * batch.steps)
