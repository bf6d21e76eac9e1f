import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, ONE_STEP, assert_uniform, filled, scalar_step

import jaxreplay as jrp
from jaxreplay._src.base import randomness
from jaxreplay._src.draws.strided import StridedStarts
from jaxreplay._src.draws.without_replacement import draw_without_replacement


@pytest.fixture
def state():
    return filled([scalar_step(t, reward=1.0) for t in range(1, 8)], 5)


def assert_invalid(batch):
    for name, value in vars(batch).items():
        assert name == "view" or not any(leaf.any() for leaf in jax.tree.leaves(value)), name


@pytest.mark.parametrize("shape", [(), (4,), (2, 3)])
def test_every_leaf_has_the_batch_axes(state, shape):
    batch = jrp.sample(state, KEY, shape, jrp.Transitions(2, gamma=0.5))
    assert {leaf.shape for leaf in jax.tree.leaves(batch)} == {shape} == {batch.index.shape}


def test_batches_slice_concatenate_and_scan(state):
    batches = jrp.sample(state, KEY, (3, 4), ONE_STEP)
    other = jrp.sample(state, KEY, (1, 4), jrp.Transitions(gamma=0.25))
    joined = jax.tree.map(lambda a, b: jnp.concatenate([a, b]), batches, other)
    _, discounts = jax.lax.scan(lambda _, batch: (None, batch.discount.mean()), None, joined)
    assert discounts.tolist() == [0.5, 0.5, 0.5, 0.25]


def test_using_the_discount_without_gamma_says_what_to_do(state):
    batch = jax.jit(lambda state: jrp.sample(state, KEY, 2))(state)
    for use in [
        lambda: batch.reward + batch.discount * 2,
        lambda: batch.reward * batch.discount,
        lambda: np.ones(2) * batch.discount,
        lambda: batch.discount[:, None],
        lambda: batch.discount.mean(),
    ]:
        with pytest.raises((TypeError, AttributeError), match=r"Transitions\(gamma=0.99\)"):
            use()


def test_batches_steps_and_indices_are_easy_to_take_apart(state):
    batch = jrp.get(state, jrp.locate(state, [0, 1, 2]))
    assert batch.replace(reward=7).reward == scalar_step().replace(reward=7).reward == 7
    assert jrp.get(state, batch.index[1:]).obs.tolist() == batch.obs[1:].tolist()
    assert [index.serial for index in batch.index] == batch.index.serial.tolist()


def test_array_rewards():
    reward = np.array([1, 2], jnp.bfloat16)
    state = filled([scalar_step(t, reward=reward) for t in range(2)], 4)
    row = jrp.get(state, jrp.locate(state, 0), jrp.Transitions(2, gamma=0.99))
    np.testing.assert_allclose(row.reward, np.float32([1.99, 3.98]), strict=True)
    assert row.discount.tolist() == pytest.approx([0.99**2] * 2)


def test_an_empty_buffer_raises_or_gives_invalid_rows():
    state = jrp.init(scalar_step(), 6, num_envs=2)
    assert not jrp.can_sample(state)
    with pytest.raises(ValueError, match="empty"):
        jrp.sample(state, KEY, 4)
    assert_invalid(jax.jit(lambda state: jrp.sample(state, KEY, 4, ONE_STEP))(state))


def test_can_sample(state):
    assert [bool(jrp.can_sample(state, n)) for n in (5, 6, 2**40)] == [True, False, False]


def test_locate(state):
    assert jrp.get(state, jrp.locate(state, [0, 4, -1, -5])).obs.tolist() == [3, 7, 7, 3]
    assert_invalid(jrp.get(state, jrp.locate(state, [5, -6, 2**32, -(2**31)]), ONE_STEP))
    assert_invalid(jrp.get(state, jrp.locate(state, 0, env=[-1, 1, 2**32]), ONE_STEP))
    assert jrp.get(state, jrp.locate(state, [])).obs.shape == (0,)


def test_an_index_names_one_transition_for_good(state):
    index = jrp.locate(state, [0, 1, 5])
    later = jrp.add(state, scalar_step(8))
    assert jrp.get(later, index).obs.tolist() == [0, 4, 0]
    assert jrp.get(later, index).weight.tolist() == [0, 1, 0]
    assert_invalid(jrp.get(state, jrp.locate(later, -1)))


def test_split_is_that_of_jax():
    for shape in [(5,), (2, 3)]:
        assert (randomness.split(KEY, shape) == jax.random.split(KEY, shape)).all()


@pytest.mark.parametrize("bound", [1, 3, 2**24 + 1, 2**31 - 1])
def test_below_is_the_exact_quotient(bound):
    words = np.random.default_rng(0).integers(0, 2**32, (5000, 2), np.uint32)
    words[:2] = [[0, 0], [2**32 - 1, 2**32 - 1]]
    drawn = randomness.below(jax.random.wrap_key_data(words), jnp.int32(bound))
    assert drawn.tolist() == [(high << 32 | low) * bound >> 64 for high, low in words.tolist()]


@pytest.mark.parametrize("envs", [1, 8, 9, 33])
def test_ranks_count_through_uneven_envs(envs):
    counts = np.random.default_rng(envs).integers(0, 3, envs, np.int32) + np.int32(envs == 1)
    starts = StridedStarts(counts, np.zeros_like(counts))
    found = jax.jit(StridedStarts.at)(starts, np.arange(counts.sum()))
    expected = [(env, ago) for env, count in enumerate(counts) for ago in range(count)]
    assert list(zip(found.env.tolist(), found.ago.tolist(), strict=True)) == expected


def test_draws_stay_uniform_in_huge_uneven_buffers():
    counts = jnp.array([0, 2**29, 0, 2**28, 0], jnp.int32)
    starts = StridedStarts(counts, skipped=jnp.zeros_like(counts))
    place = jax.device_get(starts.draw(KEY, (30_000,)))
    assert set(place.env) == {1, 3}
    assert_uniform(range(12), (place.ago >> 26) + 8 * (place.env == 3))
    assert_uniform(range(16), place.ago % 16)


@pytest.mark.parametrize("count", [3, 5])
def test_every_ordered_draw_without_replacement_is_equally_likely(state, count):
    def draw(key):
        return jrp.sample(state, key, count, replace=False).obs

    drawn = jax.vmap(draw)(jax.random.split(KEY, 20_000)).tolist()
    assert_uniform(itertools.permutations(range(3, 8), count), map(tuple, drawn))


@pytest.mark.parametrize("total", [4096, 5000, 2**29])
def test_a_large_draw_without_replacement_repeats_nothing(total):
    starts = StridedStarts(jnp.array([total], jnp.int32), skipped=jnp.zeros(1, jnp.int32))
    ago = np.unique(draw_without_replacement(KEY, (4, 1024), starts).ago)
    assert len(ago) == 4096
    assert 0 <= ago.min() <= ago.max() < total


def test_gamma_and_horizon_anneal_in_one_scan(state):
    def read(_, settings):
        view = jrp.Transitions(3, settings[0], complete=True, horizon=settings[1])
        return None, (jrp.get(state, jrp.locate(state, 0), view), jrp.can_sample(state, 4, view))

    settings = jnp.array([1, 0.5, 0.5, 0.5]), jnp.array([9, 3, 2, 0])
    _, (batch, enough) = jax.lax.scan(read, None, settings)
    assert batch.reward.tolist() == [3, 1.75, 1.5, 1]
    assert batch.discount.tolist() == [1, 0.125, 0.25, 0.5]
    assert enough.tolist() == [False, False, True, True]
