"""d3rlpy's files, written here with its keys and quirks, and its own loader where installed."""

import gymnasium
import h5py
import numpy as np
import pytest
from helpers import read_all
from test_importers import (
    assert_holds,
    columns,
    flatten,
    import_or_skip,
    record,
    save_hdf5,
    small_blocks,  # noqa: F401
    without_finals,
)

from jaxreplay import datasets
from jaxreplay.gymnasium import Recorder

pytestmark = pytest.mark.filterwarnings("ignore::jaxreplay.datasets.SkippedRowsWarning")

LOGGED, EXPECTED = without_finals(record(0))


def save_version_1(path, steps, **changes):
    data = columns(steps, ["next_observations"])
    data["episode_terminals"] = (data["terminals"] | data.pop("timeouts")).astype(np.float32)
    data["terminals"] = data["terminals"].astype(np.float32)
    return save_hdf5(path, data | {"discrete_action": True, "version": "1.0"} | changes)


def test_version_1(tmp_path):
    path = save_version_1(tmp_path / "data.h5", flatten(LOGGED))
    assert_holds(datasets.from_d3rlpy(path), EXPECTED)
    assert_holds(datasets.from_d4rl(path), EXPECTED)


def test_version_1_keeps_the_axis_of_a_continuous_action(tmp_path):
    actions = columns(flatten(LOGGED))["actions"][:, None].astype(np.float32)
    path = save_version_1(
        tmp_path / "a.h5", flatten(LOGGED), actions=actions, discrete_action=False
    )
    assert read_all(datasets.from_d3rlpy(path)).action.tolist() == [[s["action"]] for s in EXPECTED]


def test_version_2(tmp_path):
    with h5py.File(path := tmp_path / "data.h5", "w") as file:
        file["columns"] = ["observations", "actions", "rewards", "terminated"]
        file["num_episodes"], file["version"] = len(LOGGED), "2.1"
        for i, data in enumerate(map(columns, LOGGED)):
            file[f"observations_{i}"] = data["observations"]
            file[f"terminated_{i}"] = data["terminals"][-1]
            for key in ("actions", "rewards"):
                file[f"{key}_{i}"] = data[key][:, None]
    assert_holds(datasets.from_d3rlpy(str(path)), EXPECTED)


def test_another_file_is_sent_to_from_d4rl(tmp_path):
    path = save_hdf5(tmp_path / "data.h5", columns(flatten(LOGGED), ["next_observations"]))
    with pytest.raises(ValueError, match="Use from_d4rl"):
        datasets.from_d3rlpy(path)
    assert_holds(datasets.from_d4rl(path), EXPECTED)


def test_a_recorder_goes_on_from_a_file(tmp_path):
    steps = [dict(step, obs=step["obs"] * 2, action=1) for step in flatten(LOGGED)]
    env = Recorder(gymnasium.make("CartPole-v1"), 8)
    env.state = datasets.from_d3rlpy(save_version_1(tmp_path / "a.h5", steps), spare_capacity=8)
    env.reset(seed=0)
    env.step(0)
    assert len(env.buffer) == len(EXPECTED) + 1


def assert_gives_d3rlpys_transitions(source, episodes):
    picker = import_or_skip("d3rlpy").dataset.BasicTransitionPicker()
    theirs = [picker(episode, t) for episode in episodes for t in range(episode.transition_count)]
    batch = read_all(datasets.from_d3rlpy(source))
    obs, next_obs = np.asarray(batch.obs), np.asarray(batch.next_obs)
    next_obs = next_obs * ~batch.terminated[:, None]
    np.testing.assert_array_equal(obs, np.stack([step.observation for step in theirs], -2))
    np.testing.assert_array_equal(next_obs, np.stack([s.next_observation for s in theirs], -2))
    assert batch.action.ravel().tolist() == [step.action.item() for step in theirs]
    assert batch.reward.tolist() == [step.reward.item() for step in theirs]
    assert batch.terminated.tolist() == [step.terminal for step in theirs]


def test_version_1_as_d3rlpy_loads_it(tmp_path):
    d3rlpy = import_or_skip("d3rlpy")
    steps = flatten([*LOGGED, max(LOGGED, key=len)[:-1]])
    terminals = columns(steps)["terminals"]
    # Its CartPole files flag the last two rows of an episode.
    path = save_version_1(tmp_path / "a.h5", steps, terminals=terminals | np.roll(terminals, -1))
    with path.open("rb") as file:
        assert_gives_d3rlpys_transitions(path, d3rlpy.dataset.load_v1(file))


def test_d3rlpys_own_dataset_and_file_with_tuple_observations(tmp_path):
    d3rlpy = import_or_skip("d3rlpy")
    data = columns(flatten(LOGGED), ["next_observations"])
    data["observations"] = [data["observations"], -data["observations"]]
    dataset = d3rlpy.dataset.MDPDataset(**data)
    with (path := tmp_path / "data.h5").open("w+b") as file:
        dataset.dump(file)
    for source in dataset, path:
        assert_gives_d3rlpys_transitions(source, dataset.episodes)
