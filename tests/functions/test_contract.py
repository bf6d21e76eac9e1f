"""Every draw, view and strategy against the list model, on random histories, under jit and vmap."""

import copy
import functools
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    KEY,
    all_indices,
    assert_drawn_with,
    assert_row,
    assert_uniform,
    distinct_rows,
    eligible,
    name_of,
    random_history,
    rows,
    stack,
)
from model import ends, frames, goal_chances, lives, recorded_under, sequence, transition, until_end

import jaxreplay as jrp
from jaxreplay import goals

VIEWS = {
    "one step": jrp.Transitions(gamma=0.5),
    "three steps": jrp.Transitions(3, 0.5),
    "stack": jrp.Transitions(gamma=0.5, frame_stack=3),
    "everything": jrp.Transitions(4, 0.5, frame_stack=2, padding="edge", complete=True, horizon=2),
    "pad": jrp.Sequences(3, stride=2, frame_stack=2),
    "inside": jrp.Sequences(2, "inside", frame_stack=3, padding="edge"),
    "sparse": jrp.Sequences(2, "inside", stride=3),
    "cross": jrp.Sequences(4, "cross", stride=2, frame_stack=2),
    "episodes": jrp.Episodes(3),
}
MIX = [(0.2, ("Current",)), (0.5, ("clip", 0.5)), (0, ("Final",)), (0.3, ("Random",))]
STRATEGIES = [
    *[(kind,) for kind in ("Future", "Final", "Episode", "Random", "Current")],
    ("Offset", 2),
    ("clip", 0.5),
    ("renormalize", 0.75),
    ("Mix", MIX),
]
EDGE_STRATEGIES = [
    ("Offset", 0),
    *itertools.product(["clip", "renormalize"], [0, 1]),
    ("Mix", [(1, ("Future",)), (3, ("Mix", [(1, ("Episode",)), (1, ("Offset", 1))]))]),
]


def build(kind, setting=None):
    if kind == "Mix":
        return goals.Mix([(weight, build(*option)) for weight, option in setting])
    if kind in ("clip", "renormalize"):
        return goals.Geometric(setting, tail=kind)
    return getattr(goals, kind)(*([] if setting is None else [setting]))


@functools.cache
def snapshots(**options):
    """Buffers of one shape, from barely filled to wrapped many times."""
    histories = [
        itertools.islice(random_history(seed, 18, 3, **options), 3, None, 7) for seed in range(4)
    ]
    return [(state, copy.deepcopy(model)) for state, model in itertools.chain(*histories)]


def on_snapshots(function, **options):
    """Runs `function(state, key)` on all snapshots in one jitted vmap. Yields (result, model)."""
    states, models = zip(*snapshots(**options), strict=True)
    keys = jax.random.split(KEY, len(states))
    results = jax.device_get(jax.jit(jax.vmap(function))(stack(states), keys))
    for i, model in enumerate(models):
        yield jax.tree.map(lambda leaf, i=i: leaf[i], results), model


def assert_reads(row, view, earlier, steps):
    if isinstance(view, jrp.Transitions):
        n_steps = view.horizon or view.n_steps
        assert_row(row, transition(earlier, steps, n_steps, 0.5, view.frame_stack, view.padding))
        return
    if isinstance(view, jrp.Episodes):
        assert row.too_long == (len(steps) > view.max_length)
        view = jrp.Sequences(view.max_length)
    expected = sequence(earlier, steps, view.length, view.frame_stack, view.padding)
    for k in range(view.length):
        fields = {name: getattr(row, name) for name in [*expected[0], "step_index"]}
        step = jax.tree.map(lambda x, k=k: x[k], fields, is_leaf=lambda x: isinstance(x, list))
        if k < len(expected):
            assert name_of(step.pop("step_index")) == (row.index.env, row.index.serial - 1 + k)
            assert step == expected[k]
        else:
            assert not any(jax.tree.leaves(step))


def assert_as_stored(row, model, view):
    env, t = name_of(row.index)
    steps = model.streams[env][t:]
    assert_reads(row, view, model.earlier(env, t), steps if view.starts.cross else until_end(steps))


def assert_holds(state, model, view):
    held = [row for row in rows(jrp.get(state, all_indices(state), view)) if row.valid]
    assert [name_of(row.index) for row in held] == eligible(model, view)
    for row in held:
        assert_as_stored(row, model, view)
    assert jrp.can_sample(state, len(held), view)
    assert not jrp.can_sample(state, len(held) + 1, view)
    assert jrp.size(state) == len(model.held())
    assert state.unflagged_resets == model.unflagged_resets


@pytest.mark.parametrize(
    ("capacity", "envs", "mean_episode_length"),
    [
        (16, 3, None),
        (20, 2, 4),
        *(pytest.param(n, 1, None, marks=pytest.mark.slow) for n in (1, 7)),
    ],
)
def test_after_every_write(capacity, envs, mean_episode_length):
    for seed in range(6):
        history = random_history(seed, capacity, envs, mean_episode_length, lengths=(1, 1, 3, 23))
        for state, model in history:
            assert_holds(state, model, VIEWS["three steps"])
            assert_holds(state, model, VIEWS["everything"])
            assert_holds(state, model, VIEWS["cross" if envs == 3 else "pad"])
            written = sum(min(len(stream), model.slots) for stream in model.streams)
            assert state.early_evictions == written - len(model.held())
        assert f"episodes={model.episodes()}," in repr(state)


@pytest.mark.slow
@pytest.mark.parametrize("n_steps", [8, 9])
def test_long_windows(n_steps):
    for state, model in random_history(0, 30, 2, lengths=(1, 8, 9, 23)):
        assert_holds(state, model, jrp.Transitions(n_steps, 0.5))


@pytest.mark.slow
@pytest.mark.parametrize("mean_episode_length", [None, 4])
@pytest.mark.parametrize("capacity", [6, 40])
def test_resize(capacity, mean_episode_length):
    for seed in range(6):
        history = random_history(seed, 20, 2, mean_episode_length, writes=30)
        *_, (state, model) = itertools.islice(history, 5 + 3 * seed)
        state = jrp.resize(state, capacity)
        model.resize(capacity, mean_episode_length)
        assert_holds(state, model, VIEWS["everything"])
        assert_holds(*history.send(state), VIEWS["everything"])
        for state, model in history:
            assert_holds(state, model, VIEWS["everything"])


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_draws_with_replacement(view):
    for batch, model in on_snapshots(lambda state, key: jrp.sample(state, key, 600, view)):
        names = eligible(model, view)
        assert (batch.valid == bool(names)).all()
        if names:
            assert_uniform(names, [name_of(index) for index in rows(batch.index)])
            for row, _ in distinct_rows(batch):
                assert_as_stored(row, model, view)
                assert row.weight == 1
            if view.starts.cross or view.starts == jrp.Starts():
                assert batch.probability == pytest.approx(1 / len(names))
            else:
                assert batch.probability is None


@pytest.mark.parametrize("name", ["everything", "inside", "cross", "episodes"])
def test_draws_without_replacement(name):
    view = VIEWS[name]

    def draw(state, key):
        return jrp.sample(state, key, 18, view, replace=False)

    for batch, model in on_snapshots(draw):
        drawn = [row for row in rows(batch) if row.valid]
        assert sorted(name_of(row.index) for row in drawn) == eligible(model, view)
        for row in drawn:
            assert_as_stored(row, model, view)


@pytest.mark.parametrize("strategy", STRATEGIES + EDGE_STRATEGIES, ids=str)
def test_goals(strategy):
    def draw(state, key):
        index = all_indices(state, repeats=150)
        return index, jrp.sample_goals(state, key, index, build(*strategy))

    for (index, drawn), model in on_snapshots(draw):
        by_transition = {}
        for (source, goal), count in distinct_rows((index, drawn)):
            assert goal.valid == (source.serial > 0)
            by_transition.setdefault(name_of(source), []).append((goal, count))
        for env, t in model.held():
            outcomes = []
            for goal, count in by_transition[env, t]:
                goal_env, goal_t = name_of(goal.index)
                step = model.streams[goal_env][goal_t]
                field = "next_obs" if goal.obs == step["next_obs"] else "obs"
                same = (goal_env, model.start(goal_env, goal_t)) == (env, model.start(env, t))
                offset = same * (goal_t - t + (field == "next_obs"))
                assert (goal.obs, goal.same_episode, goal.offset) == (step[field], same, offset)
                outcomes += [(goal_env, goal_t, field)] * count
            assert_drawn_with(goal_chances(model, env, t, *strategy), outcomes)


@pytest.mark.slow
@pytest.mark.parametrize("padding", ["zeros", "edge"])
def test_stacked_goals(padding):
    def draw(state, key):
        index, strategy = all_indices(state), build("Mix", MIX)
        return [
            jrp.sample_goals(state, key, index, strategy, frame_stack=k, padding=padding)
            for k in (None, 3)
        ]

    for (single, stacked), model in on_snapshots(draw):
        for goal, row in zip(rows(single), rows(stacked), strict=True):
            if goal.valid:
                env, t = name_of(goal.index)
                seen = [step["obs"] for step in [*model.earlier(env, t), model.streams[env][t]]]
                seen += [goal.obs] * (goal.obs != seen[-1])
                assert row.valid == (
                    model.start(env, t) + max(len(seen) - 3, 0) >= model.oldest[env]
                )
                assert not row.valid or row.obs == frames(seen, 3, padding)


def reached(achieved, goal, step):
    return achieved == goal


def reward(achieved, goal, step):
    return jnp.where(achieved == goal, 8, 0) - step.action


@pytest.mark.slow
@pytest.mark.parametrize(
    ("view", "strategy", "terminated_fn"),
    [
        *((name, ("Future",), reached) for name in VIEWS if name not in ("cross", "sparse")),
        *((name, ("Future",), None) for name in ("three steps", "pad")),
        *(("everything", strategy, reached) for strategy in [("Episode",), ("Mix", MIX)]),
    ],
)
def test_relabeled_rows_are_as_if_recorded_under_the_goal(view, strategy, terminated_fn):
    view, hindsight = VIEWS[view], jrp.Hindsight(reward, terminated_fn, build(*strategy))

    def draw(state, key):
        batch = jrp.get(state, all_indices(state, repeats=5), view)
        return batch, jrp.relabel(state, key, batch, hindsight)

    relabeled = []
    for (stored, batch), model in on_snapshots(draw):
        relabeled += batch.relabeled[batch.valid].tolist()
        for before, row in zip(rows(stored), rows(batch), strict=True):
            if not row.relabeled:
                assert row == before
                continue
            name, goal = name_of(row.index), np.array(row.obs["desired_goal"])
            goal = np.ravel(goal if isinstance(view, jrp.Transitions) else goal[0])[-1]
            assert (*name_of(row.goal_index), goal) in [
                (env, t, model.streams[env][t][field]["achieved_goal"])
                for env, t, field in goal_chances(model, *name, *strategy)
            ]
            earlier, steps = (
                recorded_under(goal, part, ends_on_success=terminated_fn is not None)
                for part in (model.earlier(*name), model.rest_of_episode(*name))
            )
            assert_reads(row, view, earlier, until_end(steps))
    assert_drawn_with({True: 0.8, False: 0.2}, relabeled)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["everything", "episodes"])
def test_hindsight_in_a_draw_equals_relabeling_it(name):
    hindsight = jrp.Hindsight(reward, reached, goals.Offset(jnp.arange(12).reshape(2, 6) % 3))

    def draw(state, key):
        batch = jrp.sample(state, key, (2, 6), VIEWS[name], hindsight=hindsight)
        return batch, jrp.relabel(
            state, key, jrp.sample(state, key, (2, 6), VIEWS[name]), hindsight
        )

    results = [batches for batches, _ in on_snapshots(draw)]
    chex.assert_trees_all_equal(*map(list, zip(*results, strict=True)))
    assert any(batch.relabeled.any() for batch, _ in results)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "priority"),
    [("everything", None), ("sparse", None), ("cross", jrp.Priority(view=VIEWS["cross"]))],
)
def test_draws_among_the_newest(name, priority):
    def draw(state, key):
        newest = 5 + jrp.size(state) % 12
        batch = jrp.sample(state, key, 300, VIEWS[name], newest=newest)
        return newest, batch, jrp.can_sample(state, jnp.arange(1, 19), VIEWS[name], newest=newest)

    for (newest, batch, enough), model in on_snapshots(
        draw, **{"priority": priority} if priority else {}
    ):
        names = model.among_newest(eligible(model, VIEWS[name]), newest)
        assert (enough.sum(), batch.valid.any()) == (len(names), bool(names))
        if names:
            assert_uniform(names, [name_of(index) for index in rows(batch.index)])


def test_each_agent_has_its_own_return():
    def read(state, _):
        index = all_indices(state)
        batches = [jrp.get(state, index, VIEWS[name]) for name in ("three steps", "everything")]
        return batches, jrp.returns_to_go(state, index, 0.5), state.env_sizes

    for (batches, returns, sizes), model in on_snapshots(read, agents=2):
        assert sizes.tolist() == [
            len(s) - t for s, t in zip(model.streams, model.oldest, strict=True)
        ]
        for batch, name in zip(batches, ("three steps", "everything"), strict=True):
            held = [row for row in rows(batch) if row.valid]
            assert [name_of(row.index) for row in held] == eligible(model, VIEWS[name])
            for row in held:
                assert_as_stored(row, model, VIEWS[name])
        expected = [
            [sum(0.5**k * step["reward"] for k, step in enumerate(life)) for life in lives(steps)]
            for steps in (model.rest_of_episode(*name) for name in model.held())
        ]
        assert returns[batches[0].valid].tolist() == expected


def test_windows_follow_new_rewards():
    def rewrite(state, _):
        index = all_indices(state, repeats=2)
        rewards = index.serial.astype(float) + jnp.repeat(jnp.array([99.0, 0.0]), 18)
        state = jrp.update_rewards(state, index, rewards, mask=index.serial % 3 > 0)
        return jrp.get(state, all_indices(state), VIEWS["three steps"])

    for batch, model in on_snapshots(rewrite):
        model = copy.deepcopy(model)
        for env, t in model.held():
            if (t + 1) % 3:
                model.streams[env][t]["reward"] = t + 1
        for row in rows(batch):
            if row.valid:
                assert_as_stored(row, model, VIEWS["three steps"])


def test_returns_to_go():
    def returns(state, _):
        index = all_indices(state)
        return index, jrp.returns_to_go(state, index, 0.5, failure_return=-99, step_reward=1)

    for (index, values), model in on_snapshots(returns):
        for source, value in zip(rows(index), values, strict=True):
            steps = model.rest_of_episode(*name_of(source)) if source.serial else []
            rewards = [step["reward"] for step in steps]
            failed = set(rewards) == {1} and ends(steps[-1])
            assert value == (-99 if failed else sum(0.5**k * r for k, r in enumerate(rewards)))


def test_newest_episode():
    for index, model in on_snapshots(lambda state, _: jrp.newest_episode(state, 3)):
        for env, stream in enumerate(model.streams):
            first = max(model.start(env, len(stream) - 1), len(stream) - 3) if stream else 0
            serials = [t + 1 for t in range(first, len(stream))]
            assert index.serial[:, env].tolist() == [*serials, 0, 0, 0][:3]
