"""Small inputs that other replay buffers got wrong, with answers worked out by hand."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, filled, read_all, scalar_step, stack

import jaxreplay as jrp

THREE_STEPS = jrp.Transitions(3, gamma=0.5)


def test_truncation_keeps_the_final_observation_and_bootstraps():
    steps = [scalar_step(10), scalar_step(11), scalar_step(12, truncated=True), scalar_step(20)]
    batch = read_all(filled(steps, 8))
    assert batch.next_obs.tolist() == [11, 12, 13, 21]
    assert batch.discount.tolist() == [0.5] * 4


@pytest.mark.slow
def test_mean_episode_length_changes_nothing_when_it_holds():
    def step(t, length):
        return scalar_step(t + 100 * (t // length), reward=t, truncated=(t + 1) % length == 0)

    steps = stack([stack([step(t, 3), step(t, 4)]) for t in range(30)])
    roomy, tight = (
        jrp.extend(jrp.init(scalar_step(), 12, num_envs=2, mean_episode_length=length), steps)
        for length in (None, 3)
    )
    assert tight.nbytes < roomy.nbytes
    for env in (0, 1):
        assert read_all(tight, env=env).reward.tolist() == list(range(24, 30))
        chex.assert_trees_all_equal(read_all(tight, env=env), read_all(roomy, env=env))


def test_a_step_whose_final_observation_is_lost_can_be_masked_out():
    steps = [scalar_step(1), scalar_step(2, 10, truncated=True), scalar_step(10)]
    steps += [scalar_step(11, 20, terminated=True), scalar_step(20)]
    block = stack(steps)
    batch = read_all(jrp.extend(jrp.init(steps[0], 8), block, mask=~block.truncated), THREE_STEPS)
    assert batch.obs.tolist() == [1, 10, 11, 20]
    assert batch.steps.tolist() == [1, 2, 1, 1]
    assert batch.truncated.tolist() == [True, False, False, False]


def test_next_step_reset_filler_is_no_transition():
    obs = np.array([[0, 1, 2, 10, 11, 12, 20], [0, 1, 2, 3, 10, 11, 12]]).T
    done = np.array([[0, 1, 0, 0, 1, 0], [0, 0, 1, 0, 0, 0]], bool).T
    state, resetting = jrp.init(scalar_step(), 20, num_envs=2), np.zeros(2, bool)
    for t in range(6):
        step = jrp.Step(obs[t], [0, 0], [0, 0], obs[t + 1], done[t], [False, False])
        state, resetting = jrp.add(state, step, mask=~resetting), done[t]
    assert jrp.size(state) == 9
    batch = jrp.sample(state, KEY, 200)
    assert (batch.next_obs == batch.obs + 1).all()


def test_every_pair_of_flags():
    flags = [(0, 0), (0, 1), (1, 0), (1, 1), (0, 0)]
    batch = read_all(filled([scalar_step(t, None, 0.0, *pair) for t, pair in enumerate(flags)], 8))
    assert batch.discount.tolist() == [0.5, 0.5, 0, 0, 0.5]
    assert batch.has_next_action.tolist() == [True, False, False, False, False]
    assert list(zip(batch.terminated, batch.truncated, strict=True)) == flags


def test_a_window_stops_at_the_newest_step():
    batch = read_all(filled([scalar_step(t, reward=t + 1) for t in range(6)], 4), THREE_STEPS)
    assert (batch.obs[2], batch.reward[2], batch.discount[2]) == (4, 8, 0.25)


def test_first_in_first_out():
    state, held = jrp.init(scalar_step(), 5), []
    for t in range(7):
        state = jrp.add(state, scalar_step(t))
        held.append(read_all(state).obs.tolist())
    assert held[4] == [0, 1, 2, 3, 4]
    assert held[6] == [2, 3, 4, 5, 6]


def test_extend_longer_than_the_capacity():
    assert read_all(filled([scalar_step(t) for t in range(9)], 8)).obs.tolist() == [*range(1, 9)]


def test_extend_by_nothing():
    state = filled([scalar_step()], 4)
    nothing = jax.tree.map(lambda leaf: leaf[:0], stack([scalar_step()]))
    chex.assert_trees_all_equal(jrp.extend(state, nothing), state)
    chex.assert_trees_all_equal(jrp.extend(state, jrp.Step([], [], [], [], [], [])), state)


def test_windows_stay_in_their_env():
    steps = [stack([scalar_step(t, reward=1), scalar_step(t, reward=100)]) for t in range(9)]
    state = jrp.extend(jrp.init(scalar_step(), 10, num_envs=2), stack(steps))
    batch = jax.device_get(jrp.sample(state, KEY, 200, THREE_STEPS))
    assert set(batch.reward[batch.steps == 3]) == {1.75, 175}


@pytest.mark.parametrize(
    ("flag", "discounts"), [("terminated", [0, 0, 0]), ("truncated", [0.125, 0.25, 0.5])]
)
def test_windows_stay_in_their_episode(flag, discounts):
    steps = [scalar_step(0, reward=1), scalar_step(1, reward=2)]
    steps += [scalar_step(2, reward=4, **{flag: True}), scalar_step(3, reward=np.inf)]
    batch = read_all(filled(steps, 8), THREE_STEPS)
    assert batch.reward.tolist() == [3, 4, 4, np.inf]
    assert batch.discount.tolist()[:3] == discounts


@pytest.mark.parametrize("written", [2**31 - 3, 2**32 - 3])
def test_counters_wrap(written):
    state = jrp.init(scalar_step(), 5)
    cursor = state.cursor.replace(serial=jnp.array([written], jnp.uint32))
    state = jrp.add(dataclasses.replace(state, cursor=cursor), scalar_step(0))
    first = jrp.locate(state, 0)
    for t in range(1, 6):
        assert jrp.get(state, first).valid
        state = jrp.add(state, scalar_step(t, terminated=t == 3))
    batch = read_all(state, THREE_STEPS)
    assert batch.obs.tolist() == [1, 2, 3, 4, 5]
    assert batch.steps.tolist() == [3, 2, 1, 2, 1]
    assert not jrp.get(state, first).valid
    one_wrap_later = dataclasses.replace(
        state, cursor=state.cursor.replace(era=state.cursor.era + 1)
    )
    assert not jrp.get(one_wrap_later, batch.index).valid.any()


def test_an_endless_episode_stays_open():
    state = filled([scalar_step(0)], 5)
    cursor = state.cursor.replace(open_length=jnp.array([2**30], jnp.int32))
    state = jrp.extend(
        dataclasses.replace(state, cursor=cursor), stack([scalar_step(1), scalar_step(2)])
    )
    assert 2**29 < state.cursor.open_length[0] <= 2**30
    assert read_all(state, jrp.Sequences(1, stride=3)).obs.tolist() == [[0]]  # step 2**30 - 1
    assert read_all(state, THREE_STEPS).steps.tolist() == [3, 2, 1]


def test_a_stack_never_reaches_across_the_write_head():
    batch = read_all(filled([scalar_step(t) for t in range(8)], 6), jrp.Transitions(frame_stack=3))
    assert batch.obs.tolist() == [[t - 2, t - 1, t] for t in range(4, 8)]


@pytest.mark.parametrize(("padding", "expected"), [("zeros", [0, 0, 7]), ("edge", [7, 7, 7])])
def test_a_stack_never_reaches_into_another_episode(padding, expected):
    steps = [scalar_step(1), scalar_step(2, truncated=True), scalar_step(7), scalar_step(8)]
    batch = read_all(filled(steps, 8), jrp.Transitions(frame_stack=3, padding=padding))
    assert batch.obs[2].tolist() == expected


@pytest.mark.parametrize("gamma", [0, 0.999, 1])
def test_returns_of_a_long_episode(gamma):
    t = np.arange(5000)
    rewards = np.random.default_rng(0).random((5000, 2))
    steps = jrp.Step(t, t, rewards, t + 1, t < 0, t == 4095)
    state = jrp.extend(jrp.init(scalar_step(reward=np.zeros(2)), 5000), steps)
    starts, stops = [0, 4031, 4032, 4095, 4096], [4096] * 4 + [5000]
    expected = [
        gamma ** np.arange(b - a) @ rewards[a:b] for a, b in zip(starts, stops, strict=True)
    ]
    returns = jrp.returns_to_go(state, jrp.locate(state, starts), gamma)
    np.testing.assert_allclose(returns, expected, rtol=5e-5)


def test_sums_of_16_bit_rewards_do_not_overflow():
    state = filled([scalar_step(t, reward=np.float16(60_000)) for t in range(2)], 4)
    assert read_all(state, jrp.Transitions(2, gamma=1.0)).reward.tolist() == [120_000, 60_000]


def test_a_masked_write_through_an_index_of_another_era_does_nothing():
    state = filled([scalar_step()], 4)
    index = jrp.locate(state, 0)
    stale = jrp.Index(index.env, index.serial, index.era + 1)
    assert jrp.get(jrp.update_rewards(state, stale, 5.0, mask=True), index).reward == 0
