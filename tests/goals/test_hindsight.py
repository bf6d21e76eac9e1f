import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, ONE_STEP, assert_uniform, filled, stack

import jaxreplay as jrp


def reached(achieved, goal, step):
    return achieved == goal


def reward(achieved, goal, step):
    return jnp.where(achieved == goal, 0.0, -1.0) - step.action


ALWAYS = jrp.Hindsight(reward, probability=1)


def episode(achieved, goal=99, terminated=False, truncated=False, cost=0.0):
    obs = [{"achieved_goal": value, "desired_goal": goal} for value in achieved]
    last = len(obs) - 2
    return [
        jrp.Step(obs[t], cost, -1.0, obs[t + 1], terminated and t == last, truncated and t == last)
        for t in range(last + 1)
    ]


def relabeled(state, position, hindsight=ALWAYS):
    batch = jrp.get(state, jrp.locate(state, np.full(1000, position)), ONE_STEP)
    return jax.device_get(jrp.relabel(state, KEY, batch, hindsight))


def test_future_and_final_goals():
    state = filled(episode([0, 1, 2, 3], truncated=True), 8)
    final = jrp.Hindsight(reward, strategy=jrp.goals.Final(), probability=1)
    assert set(relabeled(state, 0, final).obs["desired_goal"]) == {3}
    assert set(relabeled(state, 0).obs["desired_goal"]) == {1, 2, 3}
    assert set(relabeled(state, 2).obs["desired_goal"]) == {3}


def test_future_goals_across_the_write_head():
    state = filled(episode(range(6), truncated=True) + episode(range(105, 112), truncated=True), 8)
    assert_uniform(range(107, 112), relabeled(state, 3).obs["desired_goal"])


@pytest.mark.slow
def test_open_episodes_give_goals_from_written_steps():
    envs = [stack(episode(range(100 * env, 100 * env + 11))) for env in range(4)]
    steps = jax.tree.map(np.transpose, stack(envs))
    state = jrp.extend(jrp.init(episode([0, 1])[0], 100, num_envs=4), steps)
    batch = jrp.relabel(state, KEY, jrp.sample(state, KEY, 2000), ALWAYS)
    here, goal = batch.obs["achieved_goal"], batch.obs["desired_goal"]
    assert len(set(here.tolist())) == 40
    assert ((here < goal) & (goal <= here // 100 * 100 + 10)).all()


@pytest.mark.parametrize(("old_goal", "discount"), [(2, 0.5), (99, 0)], ids=["success", "crash"])
def test_termination_follows_the_goal(old_goal, discount):
    state = filled(episode([0, 1, 2], goal=old_goal, terminated=True), 8)
    hindsight = jrp.Hindsight(reward, reached, probability=1)
    first = relabeled(state, 0, hindsight)
    assert set(zip(first.obs["desired_goal"], first.discount, strict=True)) == {(1, 0), (2, 0.5)}
    assert set(relabeled(state, 1, hindsight).discount) == {0}

    last = relabeled(state, 1, jrp.Hindsight(reward, reached, jrp.goals.Current(), probability=1))
    assert set(last.discount) == {discount}
    assert set(last.truncated) == {old_goal == 2}


def test_rewards_see_the_stored_step():
    batch = relabeled(filled(episode([0, 1, 2], cost=0.3), 8), 0)
    np.testing.assert_allclose(batch.reward, np.where(batch.obs["desired_goal"] == 1, -0.3, -1.3))


@pytest.mark.parametrize("probability", [0, 0.3, 1])
def test_probability(probability):
    state = filled(episode([0, 1, 2]), 8)
    batch = relabeled(state, 0, jrp.Hindsight(reward, probability=probability))
    assert batch.relabeled.mean() == pytest.approx(probability, abs=0.06 * (0 < probability < 1))
    np.testing.assert_array_equal(batch.obs["desired_goal"] != 99, batch.relabeled)
    np.testing.assert_array_equal(jrp.get(state, batch.goal_index).valid, batch.relabeled)


@pytest.mark.slow
def test_rows_evicted_since_the_draw_are_unchanged():
    steps = episode(range(5))
    state = filled(steps[:2], 2)
    batch = jrp.sample(state, KEY, 8)
    chex.assert_trees_all_equal(
        jrp.relabel(jrp.extend(state, stack(steps[2:])), KEY, batch, ALWAYS), batch
    )


@pytest.mark.slow
def test_each_row_keeps_its_own_gamma():
    state = filled(episode(range(5)), 8)
    halves = [jrp.get(state, jrp.locate(state, [0]), jrp.Transitions(2, g)) for g in (0.5, 0.25)]
    batch = jax.tree.map(lambda a, b: jnp.concatenate([a, b]), *halves)
    assert jrp.relabel(state, KEY, batch, ALWAYS).discount.tolist() == [0.25, 0.0625]


def test_goals_as_slices_of_a_flat_observation():
    obs = np.float32([[0, 0, 9, 9], [1, 2, 9, 9]])
    state = filled([jrp.Step(obs[0], 0, -1.0, obs[1], False, False)], 4)
    hindsight = jrp.Hindsight(
        lambda achieved, goal, step: (achieved == goal).all(),
        probability=1,
        achieved_goal=lambda obs: obs[:2],
        desired_goal=lambda obs: obs[2:],
        with_goal=lambda obs, goal: obs.at[2:].set(goal),
    )
    row = jrp.relabel(state, KEY, jrp.sample(state, KEY, ()), hindsight)
    assert (row.obs.tolist(), row.next_obs.tolist(), row.reward) == ([0, 0, 1, 2], [1, 2, 1, 2], 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"achieved_goal": lambda obs: jnp.zeros(2)}, r"achieved_goal\(obs\) must be shaped like"),
        ({"with_goal": lambda obs, goal: goal}, r"with_goal\(obs, goal\) must be shaped like obs"),
        ({"reward_fn": lambda *_: jnp.zeros(2)}, r"reward_fn must return shape \(\), got \(2,\)"),
        ({"terminated_fn": lambda *_: jnp.zeros(2)}, "terminated_fn must return shape"),
    ],
)
def test_wrong_shapes_raise(options, message):
    with pytest.raises(ValueError, match=message):
        relabeled(filled(episode([0, 1]), 4), 0, jrp.Hindsight(**{"reward_fn": reward, **options}))


@pytest.mark.slow
def test_a_row_whose_frames_were_evicted_since_the_draw_is_unchanged():
    steps = episode(range(5))
    state = filled(steps[:3], 3)
    batch = jrp.get(state, jrp.locate(state, [1, 2]), jrp.Transitions(frame_stack=2))
    batch = jrp.relabel(jrp.add(state, steps[3]), KEY, batch, ALWAYS)
    assert batch.relabeled.tolist() == [False, True]


def test_offsets_may_differ_by_row():
    state = filled(episode(range(5)), 8)
    index = jrp.locate(state, [[0, 0], [1, 1]])
    drawn = jrp.sample_goals(state, KEY, index, jrp.goals.Offset(np.array([[0, 2], [1, 2**40]])))
    assert drawn.obs["achieved_goal"].tolist() == [[0, 2], [2, 4]]
    assert drawn.offset.tolist() == [[0, 2], [1, 3]]


def test_mixture_weights_may_be_traced():
    state = filled(episode(range(5)), 8)

    def offsets(weight):
        mix = jrp.goals.Mix([(weight, jrp.goals.Current()), (1 - weight, jrp.goals.Final())])
        return jrp.sample_goals(state, KEY, jrp.locate(state, np.zeros(500, int)), mix).offset

    assert [set(row) for row in jax.vmap(offsets)(jnp.array([0, 0.5, 1])).tolist()] == [
        {4},
        {0, 4},
        {0},
    ]


def test_distance_goals():
    here, there = np.uint8([0, 4]), np.uint8([3, 0])
    assert [jrp.goals.WithinDistance(d)(here, there) for d in (4.9, 5)] == [False, True]
    assert jrp.goals.DistanceReward(5)(here, there) == 0
    assert jrp.goals.DistanceReward(5, order=1, failure=-2)(here, there) == -2
    assert jrp.goals.DistanceReward(5) == jrp.goals.DistanceReward(jnp.float32(5))


def test_one_key_for_sample_and_relabel_biases_nothing():
    state = filled(episode(range(3)), 8)
    batch = jrp.sample(state, KEY, 2000)
    batch = jrp.relabel(state, KEY, batch, jrp.Hindsight(reward, probability=0.5))
    pairs = zip(batch.obs["achieved_goal"].tolist(), batch.relabeled.tolist(), strict=True)
    assert_uniform([(t, chosen) for t in (0, 1) for chosen in (False, True)], pairs)


@pytest.mark.parametrize("view", [jrp.Transitions(3, 0.5), jrp.Sequences(3)])
@pytest.mark.slow
def test_a_transformed_batch_is_refused_and_an_older_one_is_not(view):
    def step(t):
        obs, next_obs = ({"achieved_goal": k, "desired_goal": 9} for k in (t, t + 1))
        return jrp.Step(obs, 1, -1.0, next_obs, False, False, extras=0)

    state, hindsight = filled([step(t) for t in range(4)], 4), jrp.Hindsight(lambda a, g, _: a == g)
    batch = jrp.sample(state, KEY, 16, view)
    for name in ("reward", "obs", "action", "next_obs"):
        scaled = jax.tree.map(lambda leaf: 100 * leaf, getattr(batch, name))
        with pytest.raises(ValueError, match=rf"batch\.{name} differs.*Relabel it before"):
            jrp.relabel(state, KEY, dataclasses.replace(batch, **{name: scaled}), hindsight)

    with pytest.raises(ValueError, match=r"batch\.reward differs"):
        jrp.relabel(state, KEY, batch.replace(reward=batch.reward * np.nan), hindsight)

    # Since the draw, windows have grown, a step was evicted, and extras have changed.
    state = jrp.update_extras(jrp.add(state, step(4)), batch.index, np.ones(16, int))
    once = jrp.relabel(state, KEY, batch, hindsight)
    assert 0 < once.relabeled.sum() < 16
    assert (jrp.relabel(state, KEY, once, hindsight).relabeled == once.relabeled).all()
