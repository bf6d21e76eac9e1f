"""Views and strategies of a user's own, written against the public reader."""

import jax
import jax.numpy as jnp
import pytest
from helpers import KEY, filled, scalar_step

import jaxreplay as jrp


@jrp.settings
class Around(jrp.View):
    scale: float = 1.0

    def read(self, reader):
        offsets = jnp.arange(-2, 3)
        return {"obs": reader.obs(offsets), "reward": self.scale * reader.step(offsets).reward}


@jrp.settings
class WholeAround(Around):
    history, lookahead, span = 2, 2, 3


@jrp.settings
class Coin(jrp.goals.Strategy):
    def choose(self, key, reader):
        return jnp.where(jax.random.bernoulli(key), -99, 99)


@pytest.fixture
def state():
    return filled([scalar_step(t + 10 * (t > 3), reward=1, truncated=t == 3) for t in range(7)], 6)


def hindsight(**options):
    return jrp.Hindsight(
        lambda achieved, goal, step: goal,
        lambda achieved, goal, step: achieved == 2,
        achieved_goal=lambda obs: obs,
        desired_goal=lambda obs: obs,
        with_goal=lambda obs, goal: obs,
        **options,
    )


def test_reads_are_clamped_to_what_is_held_of_the_episode(state):
    batch = jrp.get(state, jrp.locate(state, [0, 2, 3, 6]), Around(2.0))
    assert batch.data["obs"].tolist() == [
        [1, 1, 1, 2, 3],
        [1, 2, 3, 4, 4],
        [14, 14, 14, 15, 16],
        [0, 0, 0, 0, 0],
    ]
    assert batch.data["reward"][:, 0].tolist() == [2, 2, 2, 0]


def test_a_view_says_what_is_eligible(state):
    assert set(jrp.sample(state, KEY, 100, WholeAround()).data["obs"][:, 2].tolist()) == {3, 14}


def test_a_view_is_relabeled_like_any_other():
    state = filled([scalar_step(t) for t in range(6)], 6)
    batch = jrp.get(state, jrp.locate(state, 0), WholeAround())
    row = jrp.relabel(state, KEY, batch, hindsight(strategy=jrp.goals.Final(), probability=1))
    assert row.data["reward"].tolist() == [6] * 5
    assert row.data["obs"].tolist() == [0, 0, 0, 1, 2]


def test_termination_needs_a_span(state):
    with pytest.raises(ValueError, match="span"):
        jrp.relabel(state, KEY, jrp.sample(state, KEY, 2, Around()), hindsight())


def test_a_strategy_cannot_leave_its_episode(state):
    goals = jrp.sample_goals(state, KEY, jrp.locate(state, [1] * 50), Coin())
    assert set(zip(goals.obs.tolist(), goals.offset.tolist(), strict=True)) == {(1, -1), (4, 2)}


def test_an_undecorated_class_is_named(state):
    class Plain(Around):
        pass

    with pytest.raises(TypeError, match=r"Decorate Plain with @jaxreplay\.settings"):
        jrp.sample(state, KEY, 2, Plain())


def test_a_negative_lookahead_reads_nothing_unwritten(state):
    @jrp.settings
    class Early(Around):
        lookahead = -1

    assert jrp.sample(state, KEY, 100, Early()).index.serial.max() == 7


def test_a_random_index_is_random_for_any_key(state):
    @jrp.settings
    class Seeded(jrp.View):
        def read(self, reader):
            return jax.vmap(lambda seed: reader.random_index(jax.random.key(seed)))(jnp.arange(99))

    assert set(jrp.sample(state, KEY, (), Seeded()).data.serial.tolist()) == set(range(2, 8))


@pytest.mark.parametrize(
    ("choice", "message"),
    [(lambda _: 2.7, "must hold integers"), (lambda reader: reader.index(), r"one Goal\(index\)")],
)
def test_a_bad_choice_is_named_also_inside_a_mix(state, choice, message):
    @jrp.settings
    class Bad(jrp.goals.Strategy):
        def choose(self, key, reader):
            return choice(reader)

    with pytest.raises(TypeError, match=rf"Bad\.choose.*{message}"):
        jrp.sample_goals(state, KEY, jrp.locate(state, 0), jrp.goals.Mix([(1, Bad())]))


def test_a_later_reader_is_valid_only_at_held_steps(state):
    @jrp.settings
    class Neighbours(jrp.View):
        def read(self, reader):
            gone = reader.at(jax.tree.map(jnp.zeros_like, reader.index()))
            return [reader.later(-1).valid, reader.later(1).valid, gone.later(0).valid]

    earlier, later, from_nowhere = jrp.get(state, jrp.locate(state, [0, -1]), Neighbours()).data
    assert (earlier.tolist(), later.tolist(), from_nowhere.any()) == ([0, 1], [1, 0], False)


def test_a_reader_tells_flags_from_cuts():
    @jrp.settings
    class Flagged(jrp.View):
        def read(self, reader):
            return reader.is_flagged()

    steps = [scalar_step(0, terminated=True), scalar_step(2, truncated=True), scalar_step(4)]
    state = jrp.end_episode(filled(steps, 6))
    assert jrp.get(state, jrp.locate(state, [0, 1, 2]), Flagged()).data.tolist() == [1, 1, 0]


def test_a_view_may_give_a_constant_key():
    @jrp.settings
    class Keyed(jrp.View):
        def read(self, reader):
            return KEY

    assert (jrp.sample(filled([scalar_step()], 2), KEY, 2, Keyed()).data == KEY).all()
