import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_uniform, filled, read_all, scalar_step, stack

import jaxreplay as jrp


def episodes(*lengths):
    """Steps whose obs is their number."""
    last = np.cumsum(lengths) - 1
    return [scalar_step(t, reward=t in last, truncated=t in last) for t in range(sum(lengths))]


def drawn_starts(state, view, count=2000):
    return jrp.sample(state, KEY, count, view).obs[:, 0].tolist()


@pytest.mark.parametrize("priority", [None, jrp.Priority()])
@pytest.mark.slow
def test_crossing_sequences_never_pass_the_write_head(priority):
    state, steps = jrp.init(scalar_step(), 20, priority=priority), episodes(4, 20, 3)
    for start in (0, 9, 18):
        state = jrp.extend(state, stack(steps[start : start + 9]))
    assert_uniform(range(7, 23), drawn_starts(state, jrp.Sequences(5, "cross")))


def test_inside_skips_an_episode_that_eviction_has_made_too_short():
    assert_uniform([6, 7], drawn_starts(filled(episodes(6, 6), 10), jrp.Sequences(5, "inside")))


@pytest.mark.slow
def test_a_priority_for_what_is_no_start_is_ignored():
    view = jrp.Sequences(3, "inside")
    state = filled(episodes(2, 1, 4, 3), 10, priority=jrp.Priority(1, 0, view))
    state = jrp.update_priorities(state, jrp.locate(state, 0), 100)
    assert_uniform([3, 4, 7], drawn_starts(state, view))


def test_an_episodes_last_reward_shows_up():
    batch = read_all(filled(episodes(5), 10), jrp.Sequences(2, "inside"))
    assert batch.reward.tolist() == [[0, 0], [0, 0], [0, 0], [0, 1]]


@pytest.mark.slow
@pytest.mark.parametrize("long_episodes", [[], [10, 1500, 2900], range(0, 3000, 30)], ids=len)
def test_inside_is_exact_however_few_windows_fit(long_episodes):
    t = np.arange(6000).reshape(2, 3000).T
    goes_on = np.isin(t - 3000, [start + k for start in long_episodes for k in range(3)])
    state = jrp.init(scalar_step(), 6000, num_envs=2)
    state = jrp.extend(state, jrp.Step(t, t, t, t + 1, ~goes_on, t < 0))
    view, starts = jrp.Sequences(3, "inside"), [3000 + s + k for s in long_episodes for k in (0, 1)]

    batches = jax.vmap(jrp.sample, (None, 0, None, None))(
        state, jax.random.split(KEY, 80), 64, view
    )
    assert (batches.valid == bool(starts)).all()
    assert_uniform(starts or [0], batches.obs[..., 0].ravel().tolist())
    assert jrp.can_sample(state, np.array([0, 1]) + len(starts), view).tolist() == [True, False]


def test_a_stride_through_the_stream_keeps_its_phase_past_2_to_the_32():
    state = jrp.init(scalar_step(), 10)
    cursor = state.cursor.replace(serial=jnp.array([2**32 - 3], jnp.uint32))
    state = jrp.extend(dataclasses.replace(state, cursor=cursor), stack(episodes(6, 6)))
    starts = read_all(state, jrp.Sequences(1, "cross", stride=3)).obs[:, 0]
    assert starts.tolist() == [t for t in range(2, 12) if (2**32 - 3 + t) % 3 == 0]


def with_latents():
    example = dataclasses.replace(scalar_step(), extras={"h": np.zeros(2, np.float32), "n": 0})
    steps = [dataclasses.replace(step, extras=example.extras) for step in episodes(2, 4)]
    return filled(steps, 5)


def test_latents_are_written_back_and_the_last_repeat_wins():
    state = with_latents()
    before = read_all(state)
    # The first row is padded after one step, and the other two overlap.
    index = jrp.get(state, jrp.locate(state, [0, 2, 1]), jrp.Sequences(3)).step_index
    values = np.arange(1, 10).reshape(3, 3)
    after = read_all(jrp.update_extras(state, index, {"n": values}, mask=values != 9))
    assert after.extras["n"].tolist() == [1, 7, 8, 5, 6]
    untouched = dataclasses.replace(after, extras={**after.extras, "n": before.extras["n"]})
    jax.tree.map(np.testing.assert_array_equal, untouched, before)


def test_a_write_back_through_a_stale_index_does_nothing():
    state = with_latents()
    index = jrp.locate(state, [0, 1, 99])
    state = jrp.add(state, dataclasses.replace(scalar_step(), extras={"h": [0, 0], "n": 0}))
    state = jrp.update_extras(state, index, {"h": [[1, 2], [3, 4], [5, 6]], "n": None}, donate=True)
    assert read_all(state).extras["h"].tolist() == [[3, 4], *[[0, 0]] * 4]


@pytest.mark.parametrize(
    ("extras", "message"),
    [
        ({"m": [0]}, r"some of extras\['h'\], extras\['n'\], got extras\['m'\]"),
        (None, "got no leaves"),
        ({"h": [0, 0]}, r"extras\['h'\] must have shape \(1, 2\)"),
        ({"n": [0.5]}, r"extras\['n'\] is stored as int32"),
    ],
)
def test_a_bad_write_back_loses_nothing(extras, message):
    state = with_latents()
    with pytest.raises((TypeError, ValueError), match=message):
        jrp.update_extras(state, jrp.locate(state, [0]), extras, donate=True)
    assert not state.is_donated


def test_crossing_sequences_cannot_be_relabeled():
    obs = {"achieved_goal": 0, "desired_goal": 0}
    state = filled([jrp.Step(obs, 0, 0.0, obs, False, False)], 4)
    batch = jax.eval_shape(lambda: jrp.sample(state, KEY, 1, jrp.Sequences(1, "cross")))
    with pytest.raises(ValueError, match="cross episodes cannot be relabeled"):
        jax.eval_shape(jrp.relabel, state, KEY, batch, jrp.Hindsight(lambda a, g, _: a == g))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jrp.Sequences(0), "length must be at least 1"),
        (lambda: jrp.Sequences(2, "wrap"), "boundary must be one of"),
        (lambda: jrp.Sequences(2, stride=1.5), "stride must be an int"),
        (lambda: jrp.Sequences(2, stride=2**31), "stride must be at most"),
        (lambda: jrp.Episodes(0), "max_length must be at least 1"),
        (lambda: jrp.Items(0), "length must be at least 1"),
        (lambda: jrp.Starts(cross=True, whole_episodes=True), "no meaning"),
    ],
)
def test_bad_settings(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def test_timesteps_hold_just_the_fields_with_a_time_axis():
    state = filled([scalar_step(t, truncated=t == 2) for t in range(3)], 4)
    batch = jrp.sample(state, KEY, 2, jrp.Episodes(4))
    by_time = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1)[1:], batch.timesteps)
    assert by_time.obs.tolist() == [[1, 1], [2, 2], [0, 0]]
    assert by_time.step_index.serial[:, 0].tolist() == [2, 3, 0]


def test_batches_of_different_windows_join_without_their_views():
    state = filled([scalar_step(t, reward=1.0) for t in range(3)], 4)
    index = jrp.locate(state, [0])
    batches = [jrp.get(state, index, jrp.Transitions(n, 0.5)).replace(view=None) for n in (1, 3)]
    joined = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *batches)
    assert (joined.reward.tolist(), joined.discount.tolist()) == ([1, 1.75], [0.5, 0.125])
    with pytest.raises(ValueError, match="before dropping it"):
        jrp.relabel(state, KEY, joined, jrp.Hindsight(lambda *_: 0.0))
