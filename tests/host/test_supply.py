"""What a `Buffer` says that it holds, where it answers without asking the device."""

import itertools
import random

import jax
import numpy as np
import pytest
from helpers import scalar_step, stack

import jaxreplay as jrp
from jaxreplay._src.host.keeper import Keeper


@pytest.fixture
def reads(monkeypatch):
    """Gets an entry whenever a buffer looks at its state."""
    entries, reading = [], Keeper.reading
    monkeypatch.setattr(Keeper, "reading", lambda self: entries.append(1) or reading(self))
    return entries


def adding(state, key, step, mask):
    return jrp.add(state, step, mask=mask), None


def training(state, key):
    batch = jrp.sample(state, key, 2)
    return jrp.update_priorities(state, batch.index, batch.reward), None


@pytest.mark.slow
@pytest.mark.parametrize("mean_episode_length", [None, 8])
def test_random_histories_give_the_answers_of_the_state(mean_episode_length):
    options = {
        "num_envs": 2,
        "priority": jrp.Priority(),
        "mean_episode_length": mean_episode_length,
    }
    questions = list(itertools.product([1, 5, 20], [None, jrp.Sequences(6, "cross")]))
    for seed in (1, 3, 5):
        rng, buffer = random.Random(seed), jrp.Buffer(scalar_step(), 32, **options)
        state = jrp.init(scalar_step(), 32, **options)
        for t in range(60):
            step = stack([scalar_step(t, terminated=rng.random() < seed / 5) for _ in range(2)])
            masks = np.array([[rng.random() < 0.6 for _ in range(2)] for _ in range(3)])
            kind = rng.choice(["add", "add", "errors", "extend", "apply", "train"])
            if kind == "extend":
                masks = masks[: rng.choice([2, 3])]
                buffer.extend(stack([step] * len(masks)), mask=masks)
            elif kind == "train":
                buffer.apply(training)
                masks = []
            elif kind == "apply":
                buffer.apply(adding, step, (masks := masks[:1])[0])
            else:
                errors = np.ones(2) if kind == "errors" else None
                buffer.add(step, mask=(masks := masks[:1])[0], errors=errors)
            for mask in masks:
                state = jrp.add(state, step, mask=mask)
            assert buffer.env_sizes.tolist() == state.env_sizes.tolist()
            assert len(buffer) == jrp.size(state)
            for question in questions:
                assert buffer.can_sample(*question) == jrp.can_sample(state, *question)


def test_a_warm_up_and_the_training_after_it_ask_the_device_only_at_first(reads):
    buffer, answers = jrp.Buffer(scalar_step(), 30, priority=jrp.Priority()), []
    for t in range(40):
        buffer.add(scalar_step(t))
        answers.append((len(buffer), buffer.can_sample(20)))
        if t >= 20:
            buffer.apply(training)
    assert answers == [(min(t, 30), t >= 20) for t in range(1, 41)]
    assert len(reads) <= 4


def test_a_remembered_answer_does_not_hide_bad_arguments():
    buffer = jrp.Buffer(0, 8)
    buffer.add(7)
    for minimum in (1, 5):
        assert buffer.can_sample(minimum) == buffer.can_sample(minimum, newest=9) == (minimum == 1)
        with pytest.raises(ValueError, match="newest must be at least 1"):
            buffer.can_sample(minimum, newest=0)
        with pytest.raises(TypeError, match="minimum must hold integers"):
            buffer.can_sample(float(minimum))


def test_the_sizes_given_are_the_callers_own():
    buffer = jrp.Buffer(0, 8, num_envs=2)
    for _ in range(2):
        buffer.env_sizes[:] = 3
    assert len(buffer) == 0


@pytest.mark.slow
def test_a_function_that_takes_away_epsilon_makes_draws_check_again():
    def without_epsilon(state, key):
        priorities = state.priorities.replace(epsilon=0 * state.priorities.epsilon)
        return state.replace(priorities=priorities), None

    buffer = jrp.Buffer(0, 8, priority=jrp.Priority())
    buffer.add(7)
    index = jax.device_get(buffer.sample(1).index)
    buffer.apply(without_epsilon)
    buffer.update_priorities(index, [0.0])
    with pytest.raises(ValueError, match="have priority 0"):
        buffer.sample(1)
