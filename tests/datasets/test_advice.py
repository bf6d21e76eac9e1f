"""Following the advice of an importer's error gives the right steps."""

import numpy as np
import pytest
from helpers import read_all
from test_ends import markers, split, without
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

EPISODES = record(0)
DATA = columns(flatten(EPISODES))
ENDS = DATA["terminals"] | DATA["timeouts"]
NO_TIMEOUTS = {"timeouts": None}


def changed(change):
    return {key: values for key, values in (DATA | change).items() if values is not None}


@pytest.mark.parametrize(
    ("bad", "advice", "followed"),
    [
        ({"actions": None, "a": DATA["actions"]}, "rename it", {}),
        ({"rewards": None, "r": DATA["rewards"]}, "Rename the key", {}),
        ({"terminated": DATA["terminals"]}, "Keep one", {}),
        ({"terminals": None, "dones": ENDS}, "false where it only timed out", {"dones": ENDS}),
        ({"terminals": None, "discount": ~ENDS}, "false where it only timed out", {}),
        ({"discount": ~ENDS}, "remove the key that does not mark terminations", {}),
        ({"masks": np.ones(STEPS)}, "remove the key that does not mark terminations", {}),
        ({"timeouts": np.zeros(STEPS)}, "leave out 'timeouts'", NO_TIMEOUTS),
        ({"first": np.ones(STEPS)}, "remove it", {}),
        ({"dones": np.roll(ENDS, 1)}, "to 'episode_starts'", {"episode_starts": np.roll(ENDS, 1)}),
        ({"episode_ends": np.flatnonzero(ENDS)}, "'episode_index'", markers(EPISODES)[9]),
        ({"terminals": np.stack([DATA["terminals"], ENDS], 1)}, r"reduce it with all\(\)", {}),
        ({"next_observations": DATA["next_observations"] / 2}, "scaled alike", {}),
        ({"episode_index": np.zeros(STEPS + 1)}, "saved together", {}),
    ],
)
def test_advice_on_keys(bad, advice, followed):
    with pytest.raises(ValueError, match=advice):
        datasets.from_d4rl(changed(bad))
    assert_holds(datasets.from_d4rl(changed(followed)), flatten(EPISODES))


@pytest.mark.parametrize("timeouts", [{}, NO_TIMEOUTS])
def test_advice_on_a_time_limit(timeouts):
    with pytest.raises(ValueError, match="eave out max_episode_steps"):
        datasets.from_d4rl(changed(timeouts), max_episode_steps=99)
    assert_holds(datasets.from_d4rl(changed(timeouts)), flatten(EPISODES))


def test_advice_for_an_env_with_no_time_limit():
    logged, expected = without_finals(record(0, termination_rate=1))
    data = columns(flatten(logged), ["timeouts", "next_observations"])
    with pytest.raises(ValueError, match="25 or more if it has none"):
        datasets.from_d4rl(data)
    assert_holds(datasets.from_d4rl(data, max_episode_steps=25), expected)


def test_advice_on_shuffled_rows():
    steps = flatten(EPISODES)[::-1]
    with pytest.raises(ValueError, match="ones for shuffled rows"):
        datasets.from_d4rl(columns(steps, ["timeouts"]))
    state = datasets.from_d4rl(columns(steps) | {"timeouts": np.ones(STEPS)})
    assert held(state) == [step | {"truncated": True} for step in steps]


def test_advice_on_demonstrations_without_rewards():
    for importer, data in [
        (datasets.from_d4rl, without(DATA, "rewards")),
        (datasets.from_episodes, [without(as_dict(steps), "rewards") for steps in EPISODES]),
    ]:
        with pytest.raises(ValueError, match="pass default_reward=0"):
            importer(data)
        assert_holds(importer(data, default_reward=0), unrewarded(EPISODES))
    assert_holds(datasets.from_d4rl(DATA, default_reward=0), flatten(EPISODES))


def test_advice_on_a_varying_discount():
    data = DATA | {"discount": np.linspace(0.5, 1, STEPS, dtype="f") * ~DATA["terminals"]}
    with pytest.raises(ValueError, match=r"extras=\['discount'\]"):
        datasets.from_d4rl(data)
    batch = read_all(datasets.from_d4rl(data, extras=["discount"]))
    np.testing.assert_array_equal(batch.extras["discount"], data["discount"])


def test_advice_on_an_npz(tmp_path):
    np.savez(path := tmp_path / "data.npz", **DATA)
    with pytest.raises(OSError, match=r"pass numpy\.load\(path\)"):
        datasets.from_d4rl(path)
    with np.load(path) as file:
        assert_holds(datasets.from_d4rl(file), flatten(EPISODES))


def test_advice_on_an_episode_that_ends_early():
    with pytest.raises(ValueError, match="the pieces as separate episodes"):
        datasets.from_episodes([DATA])
    with pytest.raises(ValueError, match="only its last piece can terminate"):
        datasets.from_episodes([without(DATA, "timeouts") | {"terminals": False}])
    assert_holds(datasets.from_episodes(split(DATA, EPISODES)), flatten(EPISODES))


def test_advice_between_d4rl_and_ogbench():
    episodes = record(0, termination_rate=0)
    with pytest.raises(ValueError, match="use from_ogbench"):
        datasets.from_d4rl(ogbench_arrays(episodes))
    regular = columns(flatten(episodes))
    regular["terminals"] = regular.pop("timeouts")
    with pytest.raises(ValueError, match="add 'masks' of ones"):
        datasets.from_ogbench(regular)
    regular["masks"] = np.ones(STEPS)
    with pytest.raises(ValueError, match="Use from_ogbench"):
        datasets.from_d4rl(regular)
    with pytest.raises(ValueError, match="Set 'terminals' on each trajectory's last row"):
        datasets.from_ogbench(regular | {"terminals": np.zeros(STEPS)})
    with pytest.raises(ValueError, match="use that key alone"):
        datasets.from_ogbench(regular | {"is_terminal": regular["terminals"]})
    assert_holds(datasets.from_ogbench(regular), flatten(episodes))
