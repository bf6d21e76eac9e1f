"""A terminated flag per agent."""

import pathlib

import chex
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, filled, read_all

import jaxreplay as jrp

THREE_STEPS = jrp.Transitions(3, 0.5)


def episode(flags):
    """Steps from goal t to t + 1, each of which pays both agents 1."""
    obs = [{"achieved_goal": t, "desired_goal": 99} for t in range(len(flags) + 1)]
    return [
        jrp.Step(obs[t], 0, np.ones(2), obs[t + 1], np.array(terminated, bool), False)
        for t, terminated in enumerate(flags)
    ]


def example_state():
    return filled(episode([[0, 0], [1, 0], [0, 0], [1, 1]]), 4)


def assert_is_example(state):
    batch = read_all(state, THREE_STEPS)
    assert batch.reward.tolist() == [[1.5, 1.75], [1, 1.75], [1.5, 1.5], [1, 1]]
    assert batch.discount.tolist() == [[0, 0.125], [0, 0], [0, 0], [0, 0]]
    assert not batch.truncated.any()
    assert jrp.episode_table(state)["ending"].tolist() == ["terminated"]


def test_an_agent_that_dies_within_a_window_does_not_bootstrap():
    assert_is_example(example_state())


def test_files_and_a_buffer_keep_the_flags(tmp_path):
    assert_is_example(jrp.load(pathlib.Path(__file__).parents[1] / "files" / "version_2.npz"))
    steps = episode([[0, 0], [1, 0], [0, 0], [1, 1]])
    buffer = jrp.Buffer(steps[0], 4)
    for step in steps:
        buffer.add(step)
    buffer.save(tmp_path / "buffer.npz")
    assert_is_example(jrp.load(tmp_path / "buffer.npz"))


@pytest.mark.slow
def test_a_return_stops_at_a_death_many_steps_on():
    steps = episode([[t == 40, t == 69] for t in range(70)])
    state = jrp.end_episode(filled(steps, 70))
    index = jrp.locate(state, [0, 41])
    assert jrp.returns_to_go(state, index, 1.0).tolist() == [[41, 70], [29, 29]]
    # What an agent gets after its death does not make the episode a success.
    state = jrp.update_rewards(state, jrp.locate(state, 50), [7, 1])
    failed = jrp.returns_to_go(state, index, 1.0, failure_return=-1, step_reward=1)
    assert failed.tolist() == [[-1, -1], [35, 29]]


@pytest.mark.slow
def test_hindsight_ends_the_episode_for_all_and_keeps_a_death():
    reached = jrp.goals.WithinDistance(0.5)
    hindsight = jrp.Hindsight(jrp.goals.DistanceReward(0.5), reached, jrp.goals.Offset(3), 1)
    state = example_state()
    row = jrp.relabel(state, KEY, jrp.get(state, jrp.locate(state, 0), jrp.Sequences(4)), hindsight)
    assert row.terminated.tolist() == [[0, 0], [1, 0], [1, 1], [0, 0]]
    chex.assert_trees_all_equal(row.mask, jnp.arange(4) < 3)


def test_flags_and_rewards_that_do_not_fit_say_what_to_do():
    with pytest.raises(ValueError, match=r"in the shape of example\.reward"):
        jrp.init(jrp.Step(0, 0, 0.0, 0, np.zeros(2, bool), False), 4)
    with pytest.raises(TypeError, match=r"reward must be one number or array.*jnp\.stack"):
        jrp.init(jrp.Step(0, 0, {"agent_0": 0.0, "agent_1": 0.0}, 0, False, False), 4)
