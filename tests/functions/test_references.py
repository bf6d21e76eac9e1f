"""Against recorded outputs of other systems. Each file's `layout` says how to read it."""

import json
import pathlib

import jax
import numpy as np
import pytest
from helpers import KEY, filled, read_all, scalar_step, stack

import jaxreplay as jrp
from jaxreplay import goals


def load(name):
    return json.loads((pathlib.Path(__file__).parent / "reference" / f"{name}.json").read_text())


D3RLPY, HER = load("d3rlpy_pickers"), load("her_goals")
NNABLA, TIANSHOU = load("nnabla_buffer"), load("tianshou_vanilla")


def d3rlpy_steps(data, episode):
    """A terminated episode has no final observation there, so it gets d3rlpy's zeros."""
    leaves = episode["observations"] if data["tuple_observation"] else [episode["observations"]]
    leaves = [np.array(x, d) for x, d in zip(leaves, data["observation_dtypes"], strict=True)]
    obs = list(zip(*(np.concatenate([x, 0 * x[:1]]) for x in leaves), strict=True))
    action, reward = np.float32(episode["actions"]), np.float32(episode["rewards"])
    last, terminated = episode["transition_count"] - 1, episode["terminated"]
    return [
        jrp.Step(obs[t], action[t], reward[t], obs[t + 1], t == last and terminated, t == last)
        for t in range(last + 1)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("data", D3RLPY["sets"], ids=lambda data: data["name"])
def test_d3rlpy_pickers(data):
    steps = [step for episode in data["episodes"] for step in d3rlpy_steps(data, episode)]
    state = filled(steps, 128)
    for case in data["cases"]:
        args = case["args"]
        view = jrp.Transitions(args.get("n_steps", 1), args.get("gamma"), args.get("n_frames"))
        batch = read_all(state, view)

        def column(name, case=case):
            return [value for output in case["outputs"] for value in output[name]]

        terminal = np.array(column("terminal"), bool)
        for name, leaves in {"observation": batch.obs, "next_observation": batch.next_obs}.items():
            for i, leaf in enumerate(leaves):
                theirs = np.array([x[i] if data["tuple_observation"] else x for x in column(name)])
                # At a terminal step, d3rlpy zeroes a whole stack of next frames.
                same = ~terminal if name == "next_observation" and view.frame_stack else ...
                np.testing.assert_array_equal(leaf.reshape(theirs.shape)[same], theirs[same])
        np.testing.assert_array_equal(batch.action, column("action"))
        np.testing.assert_array_equal(batch.terminated, terminal)
        np.testing.assert_array_equal(batch.steps, column("interval"))
        np.testing.assert_allclose(batch.reward, column("reward"), atol=1e-5)
        # After a time-out, d3rlpy gives the action of a row that is no transition.
        same = batch.has_next_action | terminal
        np.testing.assert_array_equal(
            batch.next_action[same], np.array(column("next_action"))[same]
        )


@pytest.mark.parametrize("data", D3RLPY["sets"], ids=lambda data: data["name"])
def test_d3rlpy_returns(data):
    """d3rlpy's return counts a timed-out episode's last row, so here that row is a step too."""
    episodes = [np.float32(episode["rewards"]) for episode in data["episodes"]]
    steps = [
        scalar_step(t, reward=reward, truncated=t == len(rewards) - 1)
        for rewards in episodes
        for t, reward in enumerate(rewards)
    ]
    state = filled(steps, 128)
    everything = jrp.locate(state, np.arange(128))
    firsts = np.cumsum([0, *map(len, episodes)])
    for case in data["cases"]:
        if case["picker"] in ("Basic", "SparseReward"):
            expected = [output["return_to_go"] for output in case["outputs"]]
            positions = [firsts[e] + t for e, part in enumerate(expected) for t in range(len(part))]
            returns = jrp.returns_to_go(
                state, everything, D3RLPY["return_to_go_gamma"], **case["args"]
            )
            returns = np.asarray(returns)[positions]
            np.testing.assert_allclose(returns, [x for part in expected for x in part], atol=1e-5)


def nnabla_step(position):
    obs, action, reward, non_terminal, next_obs = NNABLA["stream"][position]
    return jrp.Step(obs, action, reward, next_obs, not non_terminal, False)


def nnabla_row(row):
    return [float(x) for x in (row.obs, row.action, row.reward, not row.terminated, row.next_obs)]


@pytest.mark.slow
@pytest.mark.parametrize("scenario", NNABLA["scenarios"], ids=lambda s: str(s["capacity"]))
def test_nnabla_order_and_reads_by_position(scenario):
    state = jrp.init(nnabla_step(0), scenario["capacity"] or 4)
    for op in scenario["ops"]:
        for position in op["stream_positions"]:
            if scenario["capacity"] is None and jrp.size(state) == state.capacity:
                state = jrp.resize(state, 2 * state.capacity)
            state = jrp.add(state, nnabla_step(position))
        assert (jrp.size(state), read_all(state).obs.tolist()) == (op["len"], op["states"])
        for call in op["sample_indices"]:
            rows = [
                [nnabla_row(jrp.get(state, jrp.locate(state, i + k))) for i in call["indices"]]
                for k in range(call["num_steps"])
            ]
            assert (rows if call["num_steps"] > 1 else rows[0]) == call["experiences"]


@pytest.mark.slow
def test_nnabla_draws_without_replacement():
    support = NNABLA["sample_support"][0]
    state = filled([nnabla_step(t) for t in range(support["appended"])], support["capacity"])
    drawn = jax.vmap(lambda key: jrp.sample(state, key, support["num_samples"], replace=False).obs)(
        jax.random.split(KEY, support["batches"])
    )
    assert np.unique(drawn).tolist() == support["start_states_seen"]
    assert {len(set(batch)) for batch in drawn.tolist()} == {support["num_samples"]}

    state = filled([nnabla_step(t) for t in range(7)], 5)
    setup = {"capacity": 5, "appended": 7, "call": "sample"}
    for call in NNABLA["calls"]:
        if setup.items() <= call.items() and call["args"]["num_steps"] == 1:
            count = call["args"]["num_samples"]
            if "error" in call:
                with pytest.raises(ValueError, match=r"batch_size|needs"):
                    jrp.sample(state, KEY, count, replace=False)
            else:
                assert sorted(jrp.sample(state, KEY, count, replace=False).obs) == call["result"]


@pytest.mark.parametrize("case", TIANSHOU["cases"], ids=lambda c: f"{c['capacity']}-{c['nstep']}")
@pytest.mark.slow
def test_tianshou_complete_windows(case):
    """A frame there is a step here once its successor has come, or at once if it is the last."""
    frames, view = case["frames"], jrp.Transitions(case["nstep"], 0.5, complete=True)
    steps = [
        jrp.Step(obs, action, reward, obs + 1, done, False) for obs, action, reward, done in frames
    ]
    state, added = jrp.init(steps[0], 128), 0
    for k, valid in enumerate(case["valid"]):
        for step in steps[added : k + frames[k][3]]:
            state, added = jrp.add(state, step), added + 1
        ready = read_all(state, view).obs.tolist()
        # Tianshou's capacity counts only the frames that are ready.
        assert ready[-case["capacity"] :] == valid
    if not case["evicted"] and "sampled" in case:
        assert np.unique(jrp.sample(state, KEY, 4000, view).obs).tolist() == case["sampled"]


def her_steps(scenario):
    """With nnabla-rl's (observation, desired, achieved) tuples."""
    steps = []
    for episode in scenario["episodes"]:
        pairs = zip(episode["observations"], episode["achieved_goals"], strict=True)
        obs = [(seen, episode["desired_goal"], achieved) for seen, achieved in pairs]
        for t in range(episode["length"]):
            end = episode["end"] if t == episode["length"] - 1 else None
            steps.append(
                jrp.Step(obs[t], 0, -1, obs[t + 1], end == "terminated", end == "timed_out")
            )
    return steps


TUPLES = {
    "achieved_goal": lambda obs: obs[2],
    "desired_goal": lambda obs: obs[1],
    "with_goal": lambda obs, goal: (obs[0], goal, obs[2]),
}
STRATEGIES = {
    "future": goals.Future(),
    "final": goals.Final(),
    "episode": goals.Episode(),
    "random": goals.Random(),
}


def outcomes(state, strategy, terminated_fn=None):
    """For each held (episode, step): every goal drawn, with its reward and termination."""
    hindsight = jrp.Hindsight(goals.DistanceReward(0), terminated_fn, strategy, 1, **TUPLES)
    index = jrp.locate(state, np.tile(np.arange(16), 400))
    batch = jax.device_get(jrp.relabel(state, KEY, jrp.get(state, index), hindsight))
    result = {}
    for i in np.flatnonzero(batch.valid):
        name = divmod(batch.obs[0][i] - 100, 100)
        result.setdefault(name, set()).add((batch.obs[1][i], batch.reward[i], batch.terminated[i]))
    return result


def recorded(row):
    return set(zip(row["goals"], row["rewards"], row["dones"], strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("scenario", HER["scenarios"], ids=lambda scenario: scenario["name"])
@pytest.mark.parametrize("system", ["nnabla_rl", "stable_baselines3"])
def test_hindsight_goals(scenario, system):
    state = filled(her_steps(scenario), scenario["capacity"])
    for strategy, results in scenario["results"][system].items():
        ours = outcomes(state, STRATEGIES[strategy])
        for row in filter(recorded, results):
            theirs, end = recorded(row), scenario["episodes"][row["episode"]]["end"]
            if (system, end) == ("nnabla_rl", "timed_out"):
                # There, goals leak from later episodes.
                theirs = {x for x in theirs if x[0] // 100 == row["episode"] + 1}
            assert ours[row["episode"], row["step"]] == theirs


@pytest.mark.parametrize("scenario", HER["scenarios"][:4], ids=lambda scenario: scenario["name"])
@pytest.mark.slow
def test_coach_goals(scenario):
    """Coach draws from s_0..s_T-1 and we from s_1..s_T, so goals are compared where both can be."""
    state = filled(her_steps(scenario), scenario["capacity"])
    episodes = scenario["episodes"]
    inner = {goal for episode in episodes for goal in episode["achieved_goals"][1:-1]}
    for strategy, results in scenario["results"]["coach"].items():
        # Its final goal, s_T-1, is among the goals of our Episode.
        ours = STRATEGIES["episode" if strategy == "final" else strategy]
        ours = outcomes(state, ours, goals.WithinDistance(0))
        for row in (row for row in results if row.get("goals")):
            episode = episodes[row["episode"]]
            # Coach also drops a real termination, which we keep.
            kept = episode["end"] == "terminated" and row["step"] == episode["length"] - 1
            theirs = {(g, r, done or kept) for g, r, done in recorded(row) if g in inner}
            mine = {x for x in ours[row["episode"], row["step"]] if x[0] in inner}
            assert theirs == mine if strategy == "episode" else theirs <= mine


@pytest.mark.slow
def test_coach_copies_at_store_time():
    scenario = HER["scenarios"][0]
    steps = her_steps(scenario)
    recent, replay, sizes = jrp.init(steps[0], 5), jrp.init(steps[0], 100), []
    hindsight = jrp.Hindsight(
        goals.DistanceReward(0), goals.WithinDistance(0), goals.Final(), **TUPLES
    )
    for episode in scenario["episodes"]:
        length = episode["length"]
        recent, steps = jrp.extend(recent, stack(steps[:length])), steps[length:]
        index = jrp.newest_episode(recent, max_length=5)
        copies, mask = jrp.with_relabeled_copies(recent, KEY, index, hindsight, copies=4)
        replay = jrp.extend(replay, copies, mask=mask)
        sizes.append(jrp.size(replay))
    assert sizes == HER["coach_num_transitions_k4"]["final"]
    assert replay.unflagged_resets == 0
    first = jax.tree.map(lambda leaf: leaf[:15], read_all(replay))
    assert first.obs[0].tolist() == [100] * 5 + [101] * 5 + [102] * 5
    assert first.obs[1].tolist() == [900, 103, 103, 103, 103] * 3
    assert first.reward.tolist() == [-1] * 11 + [0] * 4
