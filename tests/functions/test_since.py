"""Reading in order, against the list model."""

import random

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import all_indices, filled, random_history, scalar_step, stack

import jaxreplay as jrp


def at(tree, *index):
    return jax.tree.map(lambda leaf: leaf[index].tolist(), tree)


@pytest.mark.slow
def test_each_step_is_read_once_in_order_or_counted_as_missed():
    for seed in range(6):
        rng, bookmark, unread = random.Random(seed), None, None
        for state, model in random_history(seed, 18, 3, lengths=(1, 3, 23)):
            if rng.random() < 0.3:
                continue
            steps, mask, bookmark, missed = new = jax.device_get(jrp.since(state, bookmark, 4))
            unread = unread or list(model.oldest)
            for env, stream in enumerate(model.streams):
                first = max(unread[env], model.oldest[env])
                expected = [jrp.Step(**step) for step in stream[first : first + 4]]
                assert missed[env] == first - unread[env]
                assert mask[:, env].tolist() == [t < len(expected) for t in range(4)]
                assert [at(steps, t, env) for t in range(len(expected))] == expected
                unread[env] = first + len(expected)
                assert new.index.serial[mask[:, env], env].tolist() == [
                    *range(first + 1, unread[env] + 1)
                ]
                assert new.unread[env] == len(stream) - unread[env]


@pytest.mark.slow
def test_feeding_one_buffer_from_another_gives_the_same_episodes():
    for seed in range(6):
        copy = bookmark = None
        for state, _ in random_history(seed, 18, 3):
            copy = copy or jax.tree.map(jnp.zeros_like, state)
            new = jrp.since(state, bookmark, 4)
            copy = jrp.extend(jrp.end_episode(copy, new.closed), new.steps, mask=new.mask)
            bookmark = new.bookmark
            chex.assert_trees_all_equal(*(jrp.get(s, all_indices(s)) for s in (state, copy)))


def test_a_bookmark_is_a_carry_and_crosses_2_to_the_32():
    state = jrp.init_items(0, 4)
    state = state.replace(cursor=state.cursor.replace(serial=jnp.array([2**32 - 3], jnp.uint32)))
    state = jrp.add(state, -1)

    def write_two_and_read_one(carry, t):
        state = jrp.extend(carry[0], 2 * t + jnp.arange(2, dtype=int))
        items, _, bookmark, missed = jrp.since(state, carry[1], 1)
        return (state, bookmark), (items[0], missed)

    carry = state, jrp.locate(state, -1)
    _, (items, missed) = jax.lax.scan(write_two_and_read_one, carry, jnp.arange(5))
    assert (items.tolist(), missed.tolist()) == ([0, 1, 2, 4, 6], [0, 0, 0, 1, 1])


def test_under_vmap():
    states = stack([filled([scalar_step(t) for t in range(n)], 4) for n in (1, 6)])
    new = jax.vmap(lambda state: jrp.since(state, None, 2))(states)
    assert (new.steps.obs.tolist(), new.mask.tolist()) == ([[0, 0], [2, 3]], [[1, 0], [1, 1]])


def test_a_foreign_bookmark_is_refused():
    short, long = (filled([scalar_step(t) for t in range(n)], 4) for n in (1, 3))
    with pytest.raises(ValueError, match="has not written"):
        jrp.since(short, jrp.locate(long, -1), 2)
    state, _ = list(random_history(0, 18, 3))[-1]
    with pytest.raises(ValueError, match="out of order"):
        jrp.since(state, jrp.locate(state, 0, [1, 0, 2]), 4)
    with pytest.raises(ValueError, match=r"one entry per env, shape \(\)"):
        jrp.since(short, jrp.locate(short, np.arange(2)), 2)


def test_missed_steps_close_the_episode():
    state = filled([scalar_step(t) for t in range(7)], 4)
    bookmarks = (jrp.Index(0, serial, 0) for serial in (2, 3))
    assert [bool(jrp.since(state, bookmark, 2).closed) for bookmark in bookmarks] == [True, False]
