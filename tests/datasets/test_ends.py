"""Wherever a dataset tells where its episodes end, the import follows it or is refused."""

import numpy as np
import pytest
from test_importers import (
    STEPS,
    as_dict,
    assert_holds,
    columns,
    flatten,
    held,
    ogbench_arrays,
    record,
    small_blocks,  # noqa: F401
    unrewarded,
    without_finals,
)

from jaxreplay import datasets

pytestmark = pytest.mark.filterwarnings("ignore::jaxreplay.datasets.SkippedRowsWarning")


def without(data, *keys):
    return {key: values for key, values in data.items() if key not in keys}


def markers(episodes):
    lengths = np.array([len(steps) for steps in episodes])
    ids = np.repeat(np.arange(len(lengths)), lengths)
    first = np.diff(ids, prepend=-1) > 0
    last = np.roll(first, -1)
    return [
        *(
            {key: last.astype(np.float32)}
            for key in ("episode_terminals", "dones", "done", "next.done", "episode_ends")
        ),
        {"dones": np.stack([last, last | first], 1)},
        {"not_done": ~last[:, None]},
        {"episode_starts": first},
        {"is_first": first},
        {"episode_index": ids},
        {"traj_id": ids.astype(str)},
        {"frame_index": np.concatenate([np.arange(length) for length in lengths])},
        {"episode_ends": lengths.cumsum()},
        {"episode_starts": np.flatnonzero(first)},
        {"traj_lengths": lengths},
        {"step_type": 1 + last},
    ]


each_marker = pytest.mark.parametrize("i", range(len(markers(record(0)))))


@each_marker
def test_a_marker_stands_for_timeouts(i):
    logged, expected = without_finals(record(0))
    data = columns(flatten(logged), ["next_observations", "timeouts"]) | markers(logged)[i]
    with pytest.raises(ValueError, match="If it is right, leave out max_episode_steps"):
        datasets.from_d4rl(data, max_episode_steps=200)
    with pytest.raises(ValueError, match="If it is right, leave out 'timeouts'"):
        datasets.from_d4rl(data | {"timeouts": np.zeros(len(data["actions"]))})
    assert_holds(datasets.from_d4rl(data), expected)


@each_marker
def test_a_marker_that_agrees_changes_nothing(i):
    episodes = record(0)
    data = columns(flatten(episodes)) | markers(episodes)[i]
    assert_holds(datasets.from_d4rl(data), flatten(episodes))
    assert_holds(datasets.from_d4rl(without(data, "timeouts")), flatten(episodes))
    marked = [as_dict(steps) | markers([steps])[i] for steps in episodes]
    assert_holds(datasets.from_episodes(marked), flatten(episodes))


@each_marker
def test_a_marker_within_an_episode_or_trajectory_is_refused(i):
    episodes = record(0, termination_rate=0)
    data = columns(flatten(episodes), ["next_observations", "timeouts"]) | markers(episodes)[i]
    with pytest.raises(ValueError, match="marks an end in row"):
        datasets.from_episodes([data])

    data = ogbench_arrays(episodes) | markers([[*steps, None] for steps in episodes])[i]
    with pytest.raises(ValueError, match="set 'terminals' there"):
        datasets.from_ogbench(data | {"terminals": np.zeros_like(data["terminals"])})
    assert_holds(datasets.from_ogbench(data), unrewarded(episodes))


def test_dones_that_only_repeat_terminals_vouch_for_no_time_out():
    steps = flatten(record(0))
    data = columns(steps, ["timeouts"])
    data["dones"] = data["terminals"]
    assert_holds(datasets.from_d4rl(data), steps)
    with pytest.raises(ValueError, match="neither 'timeouts'"):
        datasets.from_d4rl(without(data, "next_observations"))


@pytest.mark.parametrize("key", ["step_type", "episode_id", "frame_index", "not_done"])
def test_a_marker_that_shows_no_end_does_not_stand_for_timeouts(key):
    data = columns(flatten(record(0)), ["timeouts", "next_observations"])
    with pytest.raises(ValueError, match=f"neither 'timeouts'.*{key}.* show no time-out"):
        datasets.from_d4rl(data | {key: np.ones(STEPS), "terminals": np.zeros(STEPS)})


def test_a_marker_may_show_its_only_end_in_the_last_row():
    last = np.arange(STEPS) == STEPS - 1
    data = columns(flatten(record(0)), ["timeouts", "next_observations"]) | {"terminals": last}
    for marker in {"step_type": 1 + last}, {"traj_lengths": [STEPS]}, {"episode_ends": last}:
        assert datasets.from_d4rl(data | marker, mean_episode_length=4).capacity == STEPS


def test_a_discount_or_mask_that_is_never_zero_says_nothing_of_terminations():
    steps = flatten(record(0))
    assert_holds(datasets.from_d4rl(columns(steps) | {"discount": np.full(STEPS, 0.99)}), steps)
    logged, expected = without_finals(record(0))
    data = columns(flatten(logged), ["next_observations"])
    assert_holds(
        datasets.from_d4rl(data | {"discount": np.full(len(data["actions"]), 0.99)}), expected
    )

    episodes = list(map(as_dict, record(0)))
    padded = [e | {"masks": np.ones(len(e["actions"]))} for e in episodes]
    assert_holds(datasets.from_episodes(padded), steps)
    weighted = [e | {"discount": 0.9 ** np.arange(len(e["actions"]))} for e in episodes]
    assert_holds(datasets.from_episodes(weighted, extras=["discount"]), steps)
    # A zero in any episode shows that the key does mark terminations.
    with pytest.raises(ValueError, match="disagree"):
        datasets.from_episodes(
            [e | {"masks": ~e["terminals"], "terminals": True} for e in episodes]
        )


@pytest.mark.parametrize(
    "redundant",
    [
        lambda data: {"discount": 0.99 * ~data["terminals"], "masks": ~data["terminals"]},
        lambda data: {"is_terminal": data["terminals"], "is_last": data["terminals"]},
        lambda data: {"discount": 0.99, "episode_id": "a", "masks": data["observations"]},
    ],
)
def test_other_keys_that_agree_change_nothing(redundant):
    steps = flatten(record(0))
    assert_holds(datasets.from_d4rl(columns(steps) | redundant(columns(steps))), steps)
    episodes = [episode | redundant(episode) for episode in map(as_dict, record(0))]
    assert_holds(datasets.from_episodes(episodes), steps)


# Observations from a reset


def shifted(steps):
    data = columns(steps)
    return data | {"next_observations": np.roll(data["observations"], -1, 0)}


def split(data, episodes):
    cuts = np.cumsum([len(steps) for steps in episodes])[:-1]
    parts = zip(*(np.split(values, cuts) for values in data.values()), strict=True)
    return [dict(zip(data, part, strict=True)) for part in parts]


def one_more_observation(episode):
    observations = np.concatenate([episode["observations"], episode["next_observations"][-1:]])
    return without(episode, "next_observations") | {"observations": observations}


def test_no_episode_ends_on_the_next_ones_first_observation():
    data = {"obs": [0, 1, 2, 100, 101], "next_obs": [1, 2, 100, 101, 102], "action": [0] * 5}
    state = datasets.from_d4rl(data | {"terminals": [0, 0, 1, 0, 0]}, default_reward=0)
    assert [step["next_obs"] for step in held(state)] == [1, 2, 2, 101, 102]


def test_shifted_terminations_lack_their_final_observation():
    logged, expected = without_finals(record(0, termination_rate=1))
    data = shifted(flatten(logged))
    assert_holds(datasets.from_d4rl(without(data, "timeouts")), expected)
    assert_holds(datasets.from_episodes(split(data, logged)), expected)
    assert_holds(datasets.from_episodes(map(one_more_observation, split(data, logged))), expected)
    assert_holds(
        datasets.from_ogbench(without(data, "timeouts") | {"masks": ~data["terminals"]}), expected
    )
    trusted = held(datasets.from_d4rl(data, trust_final_observations=True))
    assert [step["next_obs"] for step in trusted] == data["next_observations"].tolist()


def test_shifted_time_outs_are_refused_with_a_remedy_for_each_reading():
    logged, expected = without_finals(record(0, termination_rate=0))
    data = shifted(flatten(logged))
    ogbench = without(data, "timeouts", "rewards") | {"terminals": data["timeouts"]}
    for importer, form, rewards in [
        (datasets.from_d4rl, lambda keys: without(data, *keys), True),
        (datasets.from_episodes, lambda keys: split(without(data, *keys), logged), True),
        (datasets.from_ogbench, lambda keys: without(ogbench, *keys), False),
    ]:
        with pytest.raises(ValueError, match=r"5 of 5.*remove 'next_obs.*trust_final_obs"):
            importer(form([]))
        after_resets = importer(form(["next_observations"]))
        assert_holds(after_resets, expected if rewards else unrewarded([expected]))

    went_on = shifted(expected)
    for importer, form in [
        (datasets.from_d4rl, went_on),
        (datasets.from_episodes, list(map(one_more_observation, split(went_on, record(0, 0))))),
    ]:
        with pytest.raises(ValueError, match="trust_final_observations"):
            importer(form)
        steps = held(importer(form, trust_final_observations=True))
        np.testing.assert_equal(columns(steps), went_on)


def test_chance_and_constant_observations_are_no_sign_of_a_reset():
    for termination_rate in 0, 1:
        episodes = record(0, termination_rate)
        episodes[0][-1]["next_obs"] = episodes[1][0]["obs"]
        assert_holds(datasets.from_episodes(map(as_dict, episodes)), flatten(episodes))
    episodes = record(0, termination_rate=0)
    episodes[0][-1]["next_obs"] = episodes[1][0]["obs"]
    assert_holds(datasets.from_d4rl(columns(flatten(episodes))), flatten(episodes))
    steps = [dict(step, obs=[1.0, 1.0], next_obs=[1.0, 1.0]) for step in flatten(episodes)]
    assert_holds(datasets.from_d4rl(columns(steps)), steps)


def test_one_time_out_may_end_on_a_start_state_by_chance():
    data = {"obs": [8, 4, 0, 1, 2], "next_obs": [4, 0, 1, 2, 5], "action": [0] * 5}
    data |= {"terminals": [0, 0, 0, 0, 1], "timeouts": [0, 1, 0, 0, 0]}
    state = datasets.from_d4rl(data, default_reward=0)
    assert [step["next_obs"] for step in held(state)] == data["next_obs"]

    # Among floats, only a fixed start state is reached by chance.
    episodes = record(0, termination_rate=1)
    episodes[0][-1] |= {"terminated": False, "truncated": True, "next_obs": episodes[1][0]["obs"]}
    with pytest.raises(ValueError, match="1 of 1"):
        datasets.from_d4rl(columns(flatten(episodes)))
    episodes[0][0]["obs"] = episodes[1][0]["obs"]
    assert_holds(datasets.from_d4rl(columns(flatten(episodes))), flatten(episodes))


def test_rows_in_order_may_all_be_episodes_of_one_step():
    steps = [step | {"truncated": True} for step in flatten(record(0))]
    went_on = shifted([step | {"terminated": False} for step in steps])
    np.testing.assert_equal(columns(held(datasets.from_d4rl(went_on))), went_on)


def test_each_part_is_compared_with_the_next():
    logged, expected = without_finals(record(0, termination_rate=1))
    parts = split(shifted(flatten(logged)), logged)
    assert_holds(datasets.from_d4rl(parts), expected)
    ogbench = [without(part, "timeouts") | {"masks": ~part["terminals"]} for part in parts]
    assert_holds(datasets.from_ogbench(ogbench), expected)

    logged, _ = without_finals(record(0, termination_rate=0))
    parts = split(shifted(flatten(logged)), logged)
    with pytest.raises(ValueError, match="5 of 5"):
        datasets.from_d4rl(parts)
    # Where no flag ends a part, the next one just goes on from it.
    datasets.from_d4rl([without(part, "timeouts") for part in parts])
    with pytest.raises(ValueError, match=r"data\[1\]\['actions'\] has rows of shape"):
        datasets.from_d4rl([parts[0], parts[1] | {"actions": parts[1]["observations"]}])


def test_a_compact_ogbench_dict_never_joins_trajectories():
    episodes = record(0, termination_rate=0)
    data = ogbench_arrays(episodes)
    data |= {"valids": ~data["terminals"], "next_obs": np.roll(data["observations"], -1, 0)}
    with pytest.raises(ValueError, match="Use from_ogbench"):
        datasets.from_d4rl(data, default_reward=0)
    assert_holds(datasets.from_ogbench(data), unrewarded(episodes))


# Rows that are no steps


def as_dm_env(steps):
    """As DrQ-v2 saves an episode: a dummy row, and then actions that lead into their row."""
    data = as_dict(steps)
    return {
        "observation": data["observations"],
        "action": np.append(0, data["actions"]),
        "reward": np.append(0, data["rewards"])[:, None],
        "discount": np.append(1.0, ~data["terminals"])[:, None],
    }


def as_rlds(steps):
    data, row = as_dict(steps), np.arange(len(steps) + 1)
    return {
        "observation": data["observations"],
        "action": np.append(data["actions"], 0),
        "reward": np.append(data["rewards"], 0),
        "discount": np.append(~data["terminals"], 0.0),
        "is_first": row == 0,
        "is_last": row == len(steps),
        "is_terminal": np.append(False, data["terminals"]),
    }


def end_to_end(episodes):
    return {key: np.concatenate([episode[key] for episode in episodes]) for key in episodes[0]}


@pytest.mark.parametrize(
    "added",
    [lambda e: {}, lambda e: {"terminals": e["discount"] == 0}, lambda e: {"terminals": True}],
)
def test_a_dummy_first_row_is_refused_whatever_terminals_come_with_it(added):
    episodes = [episode | added(episode) for episode in map(as_dm_env, record(0))]
    with pytest.raises(ValueError, match="row 0 dropped from every key but the observations"):
        datasets.from_episodes(episodes)


def test_both_remedies_for_a_discount_without_final_observations():
    episodes = [as_dm_env(steps) for steps in record(0, termination_rate=1)]
    flat = end_to_end(episodes)
    with pytest.raises(ValueError, match="row 0 dropped"):
        datasets.from_d4rl(flat | {"terminals": flat["discount"] == 0}, max_episode_steps=99)
    dropped = [{k: v if k == "observation" else v[1:] for k, v in e.items()} for e in episodes]
    assert_holds(datasets.from_episodes(dropped), flatten(record(0, termination_rate=1)))

    logged, expected = without_finals(record(0))
    data = columns(flatten(logged), ["next_observations"])
    discount = {"discount": 1.0 - data["terminals"]}
    with pytest.raises(ValueError, match="replace these keys by 'terminals'"):
        datasets.from_d4rl(without(data, "terminals") | discount)
    assert_holds(datasets.from_d4rl(data | discount), expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dropped", ["nothing", "discount", "is_terminal", "is_first"])
def test_rlds_flags_the_row_of_the_final_observation(dropped):
    episodes = [without(as_rlds(steps), dropped) for steps in record(0)]
    assert_holds(datasets.from_episodes(episodes), flatten(record(0)))
    assert_holds(datasets.from_d4rl(end_to_end(episodes)), flatten(record(0)))


def test_a_time_limit_leaves_room_for_the_final_row_of_rlds():
    steps = [dict(step, terminated=False) for step in flatten(record(0))]
    data = without(end_to_end([as_rlds(steps[:4])] * 6), "is_first", "is_last", "discount")
    ends = [step["truncated"] for step in held(datasets.from_d4rl(data, max_episode_steps=4))]
    assert ends == [False, False, False, True] * 6


def test_terminals_next_to_rlds_flags_are_refused():
    episodes = [e | {"terminals": e["is_terminal"]} for e in map(as_rlds, record(0))]
    with pytest.raises(ValueError, match="'is_terminal' alone"):
        datasets.from_episodes([without(episode, "discount") for episode in episodes])
    with pytest.raises(ValueError, match="'is_terminal' alone"):
        datasets.from_episodes(episodes)


def test_rewards_that_come_a_row_late_are_not_dropped():
    late = [as_rlds(steps) | without(as_dm_env(steps), "discount") for steps in record(0)]
    with pytest.raises(ValueError, match=r"numpy\.roll\(rewards, -1, 0\)"):
        datasets.from_episodes(late)
    rolled = [e | {key: np.roll(e[key], -1, 0) for key in ("reward", "action")} for e in late]
    assert_holds(datasets.from_episodes(rolled), flatten(record(0)))


@pytest.mark.parametrize(
    "importer",
    [datasets.from_episodes, datasets.from_d4rl, lambda e: datasets.from_d4rl(end_to_end(e))],
)
def test_dreamers_dummy_row_is_refused_with_a_remedy_for_each_reading(importer):
    episodes = [[*steps[:-1], steps[-1] | {"reward": 0}] for steps in record(0)]
    dreamer = [as_rlds(steps) | as_dm_env(steps) for steps in episodes]
    with pytest.raises(ValueError, match=r"Dreamer, shift both with numpy\.roll\(x, -1, 0\)"):
        importer(dreamer)
    rolled = [e | {key: np.roll(e[key], -1, 0) for key in ("reward", "action")} for e in dreamer]
    assert_holds(importer(rolled), flatten(episodes))

    def with_last_action(action):
        return [e | {"action": np.append(e["action"][:-1], action)} for e in map(as_rlds, episodes)]

    for steps in episodes[1:]:
        steps[0] |= {"action": 0, "reward": 0}
    assert_holds(importer(with_last_action(7)), flatten(episodes))
    episodes[0][0] |= {"action": 0, "reward": 0}
    with pytest.raises(ValueError, match="last row to 0"):
        importer(with_last_action(7))
    assert_holds(importer(with_last_action(0)), flatten(episodes))


# Several envs


@pytest.mark.parametrize("importer", [datasets.from_d4rl, datasets.from_episodes])
def test_no_transition_joins_two_envs(importer):
    obs = np.arange(52.0).reshape(2, 13, 2)
    data = {"obs": obs, "action": np.zeros((2, 13), int)}
    data |= dict.fromkeys(["reward", "terminals", "timeouts"], data["action"])
    with pytest.raises(ValueError, match="a list with a dict per env"):
        importer(data if importer is datasets.from_d4rl else [data])
    with pytest.warns(datasets.SkippedRowsWarning) as caught:
        state = datasets.from_d4rl([{k: v[env] for k, v in data.items()} for env in range(2)])
    assert caught[0].message.rows == [(0, 12), (1, 12)]
    assert [step["next_obs"][0] - step["obs"][0] for step in held(state)] == [2] * STEPS


def test_ogbench_takes_a_list_of_files(tmp_path):
    episodes = record(0, termination_rate=0)
    np.savez(tmp_path / "a.npz", **ogbench_arrays(episodes[:2]))
    state = datasets.from_ogbench([tmp_path / "a.npz", ogbench_arrays(episodes[2:])])
    assert_holds(state, unrewarded(episodes))
