"""Random histories, compared with the list model on every row that can be read."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_row, assert_uniform, name_of, random_history, rows
from model import recorded_under, transition

import jaxreplay as jrp

SHAPES = [
    pytest.param(1, 1, None, id="one slot"),
    pytest.param(7, 1, None, id="one env"),
    pytest.param(16, 3, None, id="three envs"),
    pytest.param(20, 2, 4, id="little room for observations"),
]


def everything(state, view):
    slots = state.capacity // state.num_envs
    env, position = np.divmod(np.arange(state.capacity), slots)
    return jrp.get(state, jrp.locate(state, position, env), view)


@pytest.mark.parametrize(("capacity", "envs", "mean_episode_length"), SHAPES)
@pytest.mark.parametrize("n_steps", [1, 3])
def test_reads(capacity, envs, mean_episode_length, n_steps):
    view = jrp.Transitions(n_steps, gamma=0.5)
    for seed in range(6):
        history = random_history(seed, capacity, envs, mean_episode_length, lengths=(1, 1, 3, 23))
        for state, model in history:
            held = [row for row in rows(everything(state, view)) if row.valid]
            assert [name_of(row.index) for row in held] == model.held()
            for row in held:
                steps = model.rest_of_episode(*name_of(row.index))
                assert_row(row, transition(steps, n_steps, 0.5))
            assert jrp.size(state) == len(held)
            assert state.unflagged_resets == model.unflagged_resets
        assert f"episodes={model.episodes()}," in repr(state)


@pytest.mark.parametrize(("capacity", "envs", "mean_episode_length"), SHAPES)
def test_draws_are_uniform_over_exactly_what_is_held(capacity, envs, mean_episode_length):
    view = jrp.Transitions(3, gamma=0.5)
    for i, (state, model) in enumerate(random_history(1, capacity, envs, mean_episode_length)):
        if not model.held():
            continue
        drawn = rows(jrp.sample(state, jax.random.key(i), 1000, view))
        counts = collections.Counter(name_of(row.index) for row in drawn)
        assert sorted(counts) == model.held()
        assert_uniform(counts.values())
        for name, row in {name_of(row.index): row for row in drawn}.items():
            assert_row(row, transition(model.rest_of_episode(*name), 3, 0.5))
            assert_row(
                row, {"valid": True, "weight": 1, "probability": pytest.approx(1 / len(counts))}
            )


def reached(achieved, goal, step):
    return achieved == goal


def reward(achieved, goal, step):
    return jnp.where(achieved == goal, 8, 0) - step.action


@pytest.mark.parametrize("terminated_fn", [None, reached])
@pytest.mark.parametrize("n_steps", [1, 3])
def test_relabeled_rows_are_as_if_recorded_under_the_goal(n_steps, terminated_fn):
    view = jrp.Transitions(n_steps, gamma=0.5)
    hindsight = jrp.Hindsight(reward, terminated_fn)
    for seed in range(4):
        for i, (state, model) in enumerate(random_history(seed, 16, 3)):
            batch = everything(state, view)
            relabeled = jrp.relabel(state, jax.random.key(i), batch, hindsight)
            for before, row in zip(rows(batch), rows(relabeled), strict=True):
                if not row.relabeled:
                    assert row == before
                    continue
                (env, t), (goal_env, goal_t) = name_of(row.index), name_of(row.goal_index)
                steps = model.rest_of_episode(env, t)
                assert goal_env == env
                assert 0 <= goal_t - t < len(steps)
                goal = steps[goal_t - t]["next_obs"]["achieved_goal"]
                steps = recorded_under(goal, steps, ends_on_success=terminated_fn is not None)
                assert_row(row, transition(steps, n_steps, 0.5))


@pytest.mark.parametrize("envs", [3, 600], ids=["env-major", "time-major"])
def test_large_rings(envs):
    """Large rings have their own layout and are read with a prefetch."""
    slots = 2**16 if envs == 3 else 128
    example = jrp.Step(np.zeros(20, np.float32), 0, 0.0, np.zeros(20, np.float32), False, False)
    t, env = np.indices((slots + 30, envs))
    obs = np.float32(1000 * env + t % 1000)[..., None] + np.arange(20, dtype=np.float32) / 32
    steps = jrp.Step(obs, t, env, obs + 1, t < 0, t % 1000 == 999)
    state = jrp.extend(jrp.init(example, slots * envs, num_envs=envs), steps, donate=True)
    batch = jax.device_get(jrp.sample(state, KEY, 5000, jrp.Transitions(2, gamma=1.0)))
    env, t = name_of(batch.index)
    assert t.min() >= 30
    assert state.unflagged_resets == 0
    np.testing.assert_array_equal(batch.obs, obs[t, env])
    np.testing.assert_array_equal(batch.next_obs, batch.obs + batch.steps[:, None])
    np.testing.assert_array_equal(batch.action, t)
    np.testing.assert_array_equal(batch.reward, env * batch.steps)
