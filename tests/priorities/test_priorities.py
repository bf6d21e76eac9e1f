import itertools
import math
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    KEY,
    all_indices,
    assert_drawn_with,
    assert_uniform,
    eligible,
    filled,
    name_of,
    random_history,
    read_all,
    rows,
    scalar_step,
    stack,
)

import jaxreplay as jrp
from jaxreplay._src.priorities.sum_tree import SumTree
from jaxreplay._src.priorities.tree_sampler import SlotRange, TreeSampler

AS_GIVEN = jrp.Priority(alpha=1, epsilon=0)


def with_errors(errors, priority=AS_GIVEN):
    """A buffer of four slots."""
    state = jrp.init(scalar_step(), 4, priority=priority)
    for t, error in enumerate(errors):
        state = jrp.add(state, scalar_step(t))
        state = jrp.update_priorities(state, jrp.locate(state, -1), error)
    return state


def chances(state):
    return pytest.approx(read_all(state).probability.tolist())


OWN = [0, 2, -5, 11, math.nan]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("view", "has_mass", "mean_episode_length", "errors"),
    [
        (jrp.Transitions(3, 0.5, frame_stack=2, complete=True), jrp.Transitions(), 4, None),
        (jrp.Sequences(3, "inside", 2, frame_stack=2), jrp.Sequences(3, "inside", 2), 4, OWN),
        (jrp.Sequences(3, "cross", stride=2), jrp.Sequences(1, "cross", 2), None, OWN),
        (jrp.Episodes(2), jrp.Episodes(2), None, OWN),
    ],
    ids=["transitions", "inside", "cross", "episodes"],
)
def test_masses_follow_every_write(view, has_mass, mean_episode_length, errors):
    options = {"priority": jrp.Priority(alpha=1, epsilon=0, view=view), "errors": errors}
    for seed in range(8):
        rng, seen, state = random.Random(seed), [], None
        history = random_history(seed, 16, 2, mean_episode_length, 30, (1, 1, 1, 9), **options)
        for _ in range(30):
            state, model = history.send(state)
            model.give_masses(eligible(model, has_mass))

            # Stale, repeated and empty indices among them.
            seen = [*seen[-32:], *rows(all_indices(state))]
            updated = rng.choices(seen, k=6)
            given = rng.choices([0, 1, -3, 7, 40, math.nan, -math.inf], k=6)
            mask = [rng.random() < 0.8 for _ in updated]
            index = jax.tree.map(np.astype, stack(updated), jrp.Index("i4", "u4", "u4"))
            state = jrp.update_priorities(state, index, given, mask=mask)
            names = [name_of(i) if m else None for i, m in zip(updated, mask, strict=True)]
            model.update_priorities(names, given)

            masses = {name: model.masses[name] for name in eligible(model, view)}
            total = sum(masses.values())
            expected = {name: mass / total for name, mass in masses.items() if mass}
            held = rows(jrp.get(state, all_indices(state), view))
            stored = {name_of(row.index): row.probability for row in held if row.probability}
            assert stored == pytest.approx(expected)
            assert state.skipped_priorities == model.skipped_priorities
            assert jrp.can_sample(state, 1, view) == bool(total)
            if total:
                batch = jax.device_get(jrp.sample(state, jax.random.key(seed), 500, view, beta=0.5))
                drawn = list(zip(*(x.tolist() for x in name_of(batch.index)), strict=True))
                assert_drawn_with(expected, drawn)
                np.testing.assert_allclose(batch.probability, [expected[n] for n in drawn], 1e-6)
                weights = (len(masses) * batch.probability) ** -0.5
                np.testing.assert_allclose(batch.weight, weights / weights.max(), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("envs", "slots"), [(1, 70_001), (3, 5000), (300, 17)])
def test_a_range_of_a_deep_tree_is_drawn_from_exactly(envs, slots):
    @jax.jit
    def draw(env, slot, mass, within, quantiles):
        tree = SumTree.of(jnp.zeros((envs, slots))).write(env, slot, mass, where=True)
        sampler = TreeSampler(tree, within)
        return sampler.total, sampler.draw(quantiles[: sampler.depth])

    for seed in range(20):
        rng = np.random.default_rng(seed)
        first, last = rng.integers(slots, size=(2, envs), dtype=np.int32)
        last = (first + rng.integers(-20, 20, envs, np.int32)) % slots if seed % 2 else last
        empty = (rng.random(envs) < 0.3) & (np.arange(envs) > 0)
        # Crowded around the ends, and far heavier outside, which no subtraction would survive.
        env = rng.integers(envs, size=60, dtype=np.int32) * (np.arange(60, dtype=np.int32) > 0)
        offset = rng.integers(-20, 20, 60, np.int32) * (np.arange(60) > 0)
        slot = (np.where(rng.random(60) < 0.5, first[env], last[env]) + offset) % slots
        inside = ((slot - first[env]) % slots <= (last - first)[env] % slots) & ~empty[env]
        mass = np.where(inside, 1 + slot % 3, 1e20).astype(np.float32)
        quantiles = rng.random((8, 4000), np.float32)
        quantiles[:, :2] = [0, 1 - 2**-24]

        total, drawn = jax.device_get(
            draw(env, slot, mass, SlotRange(first, last, empty), quantiles)
        )
        masses = dict(zip(zip(env[inside], slot[inside], strict=True), mass[inside], strict=True))
        assert total == sum(masses.values())
        assert_drawn_with({k: m / total for k, m in masses.items()}, zip(*drawn, strict=True))


@pytest.mark.slow
def test_no_drift_and_no_draw_of_an_empty_slot():
    state = jrp.extend(jrp.init_items(0, 100_000, priority=AS_GIVEN), np.arange(500))

    def update(state, key):
        index = jrp.sample(state, key, 32).index
        errors = 10 ** jax.random.uniform(key, (32,), minval=-3, maxval=4)
        return jrp.update_priorities(state, index, errors), None

    state, _ = jax.lax.scan(update, state, jax.random.split(KEY, 10_000))
    state = jrp.update_priorities(state, jrp.locate(state, np.arange(500)), np.ones(500))
    batch = jrp.sample(state, KEY, 20_000)
    np.testing.assert_allclose(batch.probability, 1 / 500, rtol=1e-6)
    assert_uniform(range(500), batch.data.tolist())


def test_a_new_step_gets_the_largest_mass():
    for alpha, expected in [(0.5, [1 / 9, 4 / 9, 4 / 9]), (0, [1 / 3] * 3)]:
        state = with_errors([1.0, 16.0], jrp.Priority(alpha, epsilon=0))
        assert chances(jrp.add(state, scalar_step(2))) == expected


def test_epsilon_is_part_of_the_mass():
    assert chances(with_errors([0.0, -3.0], jrp.Priority(0.5, epsilon=1))) == [1 / 3, 2 / 3]


def after_rounds(state, errors_of, rounds):
    """Rounds of 64 adds and one update of 256 draws. Gives the state and each round's items."""

    def play(state, key):
        state = jrp.extend(state, jnp.zeros(64))
        batch = jrp.sample(state, key, 256)
        return jrp.update_priorities(state, batch.index, errors_of(batch.data)), batch.data

    return jax.lax.scan(play, state, jax.random.split(KEY, rounds))


@pytest.mark.slow
def test_neither_an_outlier_nor_small_errors_let_new_steps_crowd_out_the_rest():
    def ratio(outlier, error):
        state = jrp.extend(jrp.init_items(0.0, 4096, priority=jrp.Priority()), jnp.zeros(64))
        state = jrp.update_priorities(state, jrp.locate(state, 0), outlier)
        state, _ = after_rounds(state, lambda data: data + error, 100)
        state = jrp.add(state, 0.0)
        chance = jrp.get(state, jrp.locate(state, jnp.arange(4096))).probability
        return chance[-1] / jnp.median(chance)

    ratios = jax.vmap(ratio)(jnp.array([1e6, 1e-3]), jnp.array([1, 1e-3]))
    assert ratios.tolist() == pytest.approx([1, 1])


@pytest.mark.slow
def test_a_step_whose_error_is_nan_is_drawn_no_more_than_the_others():
    state = jrp.init_items(0.0, 8000, priority=jrp.Priority())
    state = jrp.extend(state, np.where(np.arange(1000) == 7, np.nan, 0))
    state, _ = after_rounds(state, lambda data: data + 0.01, 100)
    chance = jrp.get(state, jrp.locate(state, np.arange(1000))).probability
    assert chance[7] == pytest.approx(np.median(chance))

    only_nan = jrp.update_priorities(with_errors([1.0, 3.0]), jrp.locate(state, 0), math.nan)
    assert (chances(only_nan), only_nan.skipped_priorities) == ([0.25, 0.75], 1)


def test_errors_of_zero_leave_new_steps_a_mass():
    state = with_errors([2.0, 0.0, 0.0])
    assert chances(jrp.add(state, scalar_step(3))) == [0.5, 0, 0, 0.5]


def test_can_sample_agrees_with_a_uniform_draw_from_a_prioritized_state():
    state = jrp.end_episode(with_errors([0.0]))
    assert not jrp.can_sample(state)
    assert jrp.can_sample(state, prioritized=False)
    assert jrp.can_sample(state, 1, jrp.Episodes(2), prioritized=False)


@pytest.mark.slow
def test_a_mass_that_waits_for_its_window_counts_as_none_and_survives_files(tmp_path):
    view = jrp.Sequences(3, "inside")
    state = jrp.init(scalar_step(), 5000, priority=jrp.Priority(1, 0, view))
    for t, error in enumerate([1, 2, 5]):
        state = jrp.add(state, scalar_step(t), errors=error)
    assert read_all(state, view).probability.tolist() == [1]
    jrp.save(tmp_path / "buffer.npz", jrp.resize(state, 5000))
    state = jrp.load(tmp_path / "buffer.npz")
    for t in (3, 4):
        state = jrp.add(state, scalar_step(t), errors=9)
    assert read_all(state, view).probability.tolist() == [1 / 8, 2 / 8, 5 / 8]


def test_a_stale_index_leaves_its_slots_new_step_alone():
    state = with_errors([1.0] * 4)
    stale = jrp.locate(state, 0)
    state = jrp.update_priorities(jrp.add(state, scalar_step(4)), stale, 0.001)
    assert chances(state) == [0.25] * 4


def test_weights_are_scaled_within_each_minibatch():
    batch = jax.device_get(jrp.sample(with_errors([1.0, 2.0, 4.0]), KEY, (3000, 2)))
    last_two = (batch.obs == [1, 2]).all(-1)
    assert {tuple(weights) for weights in batch.weight[last_two].tolist()} == {(1, 0.5)}
    for column in batch.obs.T:
        assert_drawn_with({0: 1 / 7, 1: 2 / 7, 2: 4 / 7}, column.tolist())


def test_the_largest_of_repeated_errors_wins():
    state = with_errors([1.0] * 4)
    for errors in itertools.permutations([5, 9, 3]):
        updated = jrp.update_priorities(state, jrp.locate(state, [2, 2, 2]), errors)
        assert chances(updated) == [1 / 12, 1 / 12, 9 / 12, 1 / 12]


def test_extreme_errors_neither_overflow_nor_vanish():
    assert chances(with_errors([3e38, 3e38, 1.0])) == [0.5, 0.5, 0]
    assert chances(with_errors([1e-37, 0.0, 1e-37])) == [0.5, 0, 0.5]
    assert set(
        jrp.sample(with_errors([1e-37, 0.0, 1e-37]), KEY, (3000, 2)).obs.ravel().tolist()
    ) == {0, 2}


def test_uniform_draws_from_a_prioritized_state():
    batch = jrp.sample(with_errors([1.0, 0.0, 4.0]), KEY, 3, replace=False, prioritized=False)
    assert (sorted(batch.obs.tolist()), batch.weight.tolist()) == ([0, 1, 2], [1, 1, 1])


def test_one_agent_serves_a_state_without_priorities():
    state = filled([scalar_step()], 4)
    assert jrp.update_priorities(state, jrp.locate(state, 0), math.nan) is state
    assert state.skipped_priorities == 0


def test_resize_keeps_the_masses():
    state = with_errors([9.0, 9.0, 1.0, 2.0, 3.0, 4.0])
    assert chances(jrp.resize(state, 2)) == [3 / 7, 4 / 7]
    grown = jrp.add(jrp.resize(state, 5000), scalar_step(6))
    assert chances(grown) == [mass / 14 for mass in (1, 2, 3, 4, 4)]


def test_alpha_and_beta_sweep_under_vmap():
    def run(alpha, beta):
        state = with_errors([1.0, 4.0], jrp.Priority(alpha, 0))
        return jrp.sample(state, KEY, 99, beta=beta).weight.min()

    weights = jax.jit(jax.vmap(run))(jnp.array([0.5, 1, 1]), jnp.array([1, 1, 0.5]))
    np.testing.assert_allclose(weights, [0.5, 0.25, 0.5])


def test_without_any_mass_traced_rows_are_invalid():
    batch = jax.jit(lambda state: jrp.sample(state, KEY, 4))(with_errors([0.0, 0.0]))
    assert not any(leaf.any() for leaf in jax.tree.leaves(batch))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: jrp.sample(s, KEY, 1, replace=False), "prioritized=False"),
        (lambda s: jrp.sample(s, KEY, 1, jrp.Sequences(2, "inside")), r"Priority\(view="),
        (lambda s: jrp.sample(s, KEY, 1, jrp.Sequences(2, "cross", 2)), r"Priority\(view="),
        (lambda s: jrp.sample(s, KEY, 1, jrp.Episodes(2)), r"Priority\(view="),
        (lambda s: jrp.can_sample(s, 1, jrp.Episodes(2)), r"Priority\(view=.*can_sample"),
        (lambda s: jrp.add(s, scalar_step(), errors=[1], donate=True), r"axes, \(\)"),
        (lambda s: jrp.sample(s, KEY, 1, newest=0), "newest must be at least 1"),
        (lambda s: jrp.sample(s, KEY, 1, newest=0.5), "newest must hold integers"),
        (lambda s: jrp.sample(s, KEY, 1, beta=-1), "beta must be between"),
        (lambda _: jrp.sample(filled([scalar_step()], 4), KEY, 1, prioritized=True), "priority="),
        (lambda _: jrp.sample(with_errors([0.0]), KEY, (3000, 2)), "have priority 0"),
        (lambda s: jrp.update_priorities(s, jrp.locate(s, [0]), [[1]]), r"shape of index, \(1,\)"),
        (lambda s: jrp.update_priorities(s, jrp.locate(s, 0), 1j, donate=True), "real numbers"),
        (lambda s: jrp.update_priorities(s, jrp.locate(s, 0), 1, mask=[1]), "mask must have"),
        (lambda _: jrp.Priority(alpha=-1), "alpha must be finite and at least 0"),
        (lambda _: jrp.init(scalar_step(), 4, priority=True), "must be of type Priority"),
    ],
)
def test_errors(call, message):
    state = with_errors([1.0, 1.0])
    with pytest.raises((TypeError, ValueError), match=message):
        call(state)
    assert not state.is_donated
