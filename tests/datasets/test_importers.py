"""Every importer is given the same recorded episodes, and checked against a list of their steps.

The recordings all have the same counts, so that most imports share their compiled code.
"""

import dataclasses
import itertools
import os
import random
import subprocess
import sys
import warnings

import gymnasium
import h5py
import jax
import minari
import numpy as np
import pytest
from helpers import read_all
from minari.data_collector import EpisodeBuffer

import jaxreplay as jrp
from jaxreplay import datasets
from jaxreplay._src.datasets import blocks
from jaxreplay._src.datasets.filling import StateOptions

STEPS, EPISODES = 24, 6
FIELDS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
KEYS = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
SEEDS = range(12)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """Blocks of five steps, so that episodes straddle them and the last is partial."""
    for module in ("filling", "jumps", "rows"):
        monkeypatch.setattr(f"jaxreplay._src.datasets.{module}.block_rows", lambda tree: 5)


def record(seed, termination_rate=0.5):
    """Episodes as lists of steps. Observations are unique, and exact in float32."""
    rng, ids = random.Random(seed), itertools.count(1)
    cuts = [0, *sorted(rng.sample(range(1, STEPS), EPISODES - 1)), STEPS]
    episodes = []
    for start, stop in itertools.pairwise(cuts):
        obs = [[float(next(ids)), rng.randrange(8) / 4] for _ in range(stop - start + 1)]
        steps = [
            dict(zip(FIELDS, (a, rng.randrange(9), rng.randrange(9), b, False, False), strict=True))
            for a, b in itertools.pairwise(obs)
        ]
        steps[-1]["terminated" if rng.random() < termination_rate else "truncated"] = True
        episodes.append(steps)
    return episodes


def flatten(episodes):
    return [step for steps in episodes for step in steps]


def columns(steps, without=()):
    pairs = zip(KEYS, FIELDS, strict=True)
    return {key: np.array([s[field] for s in steps]) for key, field in pairs if key not in without}


def as_dict(steps):
    """An episode with one more observation than actions."""
    observations = [step["obs"] for step in steps] + [steps[-1]["next_obs"]]
    return {**columns(steps, ["next_observations"]), "observations": np.array(observations)}


def without_finals(episodes):
    """What a logger that loses final observations writes, and the steps that it can give back."""
    logged, expected = [], []
    for *earlier, last in episodes:
        if last["terminated"]:
            logged.append([*earlier, last])
            expected += [*earlier, {**last, "next_obs": last["obs"]}]
        else:
            lost = {**last, "obs": last["next_obs"], "action": -1, "reward": -1}
            logged.append([*earlier, {**last, "truncated": False}, lost])
            expected += [*earlier, last]
    return logged, expected


def held(state, env=0):
    batch = read_all(state, env=env)
    values = [getattr(batch, field).tolist() for field in FIELDS]
    return [dict(zip(FIELDS, row, strict=True)) for row in zip(*values, strict=True)]


def assert_holds(state, steps):
    assert held(state) == steps
    assert state.capacity == len(steps)
    assert state.unflagged_resets == 0


def save_hdf5(path, data):
    with h5py.File(path, "w") as file:
        for key, values in data.items():
            file.create_dataset(key, data=values, compression="gzip" if np.ndim(values) else None)
    return path


# Flat arrays


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("without", [(), ("timeouts",)])
def test_flat_arrays_give_every_step(seed, without):
    steps = flatten(record(seed))
    assert_holds(datasets.from_d4rl(columns(steps, without)), steps)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_time_out_without_successor_is_reported_and_ends_the_step_before(seed):
    logged, expected = without_finals(record(seed, termination_rate=0.3))
    data = columns(flatten(logged), ["next_observations"])
    data["timeouts"][-1] = False
    with pytest.warns(datasets.SkippedRowsWarning, match="next_observations") as caught:
        assert_holds(datasets.from_d4rl(data), expected)
    assert caught[0].message.rows == np.flatnonzero(data["actions"] == -1).tolist()
    assert caught[0].filename == __file__


def test_an_episode_that_is_only_a_time_out_changes_no_other():
    logged, expected = without_finals(record(0, termination_rate=1))
    alone = [{**logged[0][0], "obs": [-1, -1], "terminated": False, "truncated": True}]
    data = columns(flatten([alone, logged[0], alone * 11, *logged[1:]]), ["next_observations"])
    with pytest.warns(datasets.SkippedRowsWarning, match="^12 row"):
        assert_holds(datasets.from_d4rl(data), expected)


@pytest.mark.parametrize(
    "change",
    [
        lambda data: {key: values.astype(np.float64) for key, values in data.items()},
        lambda data: {key: values.astype(">f4") for key, values in data.items()},
        lambda data: {key: data[key][:, None] for key in ("rewards", "terminals", "timeouts")},
        lambda data: {"terminals": data["terminals"].astype(np.uint8), "masks": ~data["terminals"]},
        lambda data: {"metadata/algorithm": "SAC", "metadata/policy/weight": np.eye(3)},
    ],
    ids=["float64", "big-endian", "columns", "integer-flags", "metadata"],
)
def test_files_as_people_save_them_give_the_same_steps(change, tmp_path):
    steps = flatten(record(0))
    data = columns(steps)
    data = {**data, **change(data), "actions": data["actions"]}
    assert_holds(datasets.from_d4rl(data), steps)
    assert_holds(datasets.from_d4rl(save_hdf5(tmp_path / "data.hdf5", data)), steps)


@pytest.mark.parametrize("convert", [np.ndarray.tolist, jax.device_put])
def test_lists_and_jax_arrays_serve_as_arrays(convert):
    steps = flatten(record(0))
    assert_holds(datasets.from_d4rl(jax.tree.map(convert, columns(steps))), steps)


def test_rounding_between_observations_and_their_successors_cuts_nothing():
    steps = flatten(record(0))
    data = columns(steps, ["timeouts"])
    data["next_observations"] *= 1 + 2e-7
    ends = [step["truncated"] for step in held(datasets.from_d4rl(data))]
    assert ends == [step["truncated"] for step in steps]


def test_an_unfinished_last_episode_is_kept_and_closed():
    steps = flatten(record(0, termination_rate=0))
    data = columns(steps)
    data["timeouts"][-1] = False
    state = datasets.from_d4rl(data)
    assert_holds(state, steps)
    assert not data["timeouts"][-1]
    last = jrp.Step(*(np.array([steps[-1][field]] * 5) for field in FIELDS))
    state = jrp.extend(jrp.resize(state, STEPS), dataclasses.replace(last, obs=last.next_obs))
    assert not jrp.get(state, jrp.locate(state, np.arange(STEPS))).has_next_action[-6]


def test_a_time_limit_counts_from_each_episode_start():
    lengths, terminated = [4, 2, 4, 3, 3, 8], [False, True, False, True, True, True]
    steps = [dict(step, terminated=False, truncated=False) for step in flatten(record(0))]
    for stop, flag in zip(itertools.accumulate(lengths), terminated, strict=True):
        steps[stop - 1]["terminated"] = flag
    data = columns(steps, ["timeouts", "next_observations"])
    with pytest.warns(datasets.SkippedRowsWarning) as caught:
        state = datasets.from_d4rl(data, max_episode_steps=4)
    assert caught[0].message.rows == [3, 9, 19]
    assert jrp.size(state) == STEPS - 3


def test_nested_observations_vector_rewards_and_extras(tmp_path):
    data = columns(flatten(record(0)))
    nested = {"rewards": np.ones((STEPS, 2)), "infos/qpos": np.arange(STEPS)}
    for key in ("observations", "next_observations"):
        nested |= {f"{key}/id": data[key][:, 0], f"{key}/rest": data[key][:, 1:]}
    flat = {key: data[key] for key in ("actions", "terminals")}
    path = save_hdf5(tmp_path / "data.hdf5", flat | nested)
    batch = read_all(datasets.from_d4rl(str(path), extras=["infos/qpos"]))
    np.testing.assert_array_equal(batch.next_obs["id"], data["next_observations"][:, 0])
    np.testing.assert_array_equal(batch.truncated, data["timeouts"])
    np.testing.assert_array_equal(batch.extras["infos/qpos"], np.arange(STEPS))
    assert batch.reward.shape == (STEPS, 2)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"rewards": None}, {}, "no key 'rewards', only .'observations'"),
        ({"terminals": None, "dones": np.zeros(STEPS)}, {}, "no key 'terminals', only.*'dones'"),
        ({"terminated": np.zeros(STEPS)}, {}, "'terminals', 'terminated'.*Keep one"),
        ({"timeouts": None, "next_observations": None}, {}, "neither.*max_episode_steps"),
        ({"rewards": np.zeros(STEPS - 1)}, {}, r"data\['rewards'\] has 23 rows.* has 24"),
        ({"rewards": 0.0}, {}, r"data\['rewards'\] must be an array"),
        ({"rewards": {"a": np.zeros(STEPS)}}, {}, r"data\['rewards'\] must be one array"),
        ({"terminals": np.full(STEPS, 0.99)}, {}, r"\['terminals'\] must be 0 or 1, got 0.99"),
        ({"timeouts": np.full(STEPS, np.nan)}, {}, r"\['timeouts'\] must be 0 or 1, got nan"),
        ({"terminals": np.zeros((STEPS, 4))}, {}, "one flag per row"),
        ({"actions": np.array(["up"] * STEPS)}, {}, r"\['actions'\] must hold numbers"),
        ({"actions": np.full(STEPS, 2**40)}, {}, "action.*cannot hold 1099511627776"),
        ({"observations": [[0], [0, 1]]}, {}, r"\['observations'\] must be a rectangular"),
        ({"next_observations": np.zeros((STEPS, 3))}, {}, r"shape \[3\], but .* has \[2\]"),
        ({"timeouts": np.zeros(STEPS)}, {}, r"Row \d+ of .*next_obs.*leave out 'timeouts'"),
        ({"timeouts": None}, {"max_episode_steps": 99}, "leave out max_episode_steps to"),
        (
            {"timeouts": None, "next_observations": np.zeros((STEPS, 2))},
            {},
            r"of 24 rows of .*next_obs.*scaled alike.*shuffled",
        ),
        ({"masks": np.ones(STEPS)}, {}, "disagree.*from_ogbench"),
        (
            {"next_observations": None, "timeouts": [1] * STEPS, "terminals": [0] * STEPS},
            {},
            "no t",
        ),
        (dict.fromkeys(KEYS, np.zeros(0)), {}, "holds no transition"),
        ({}, {"max_episode_steps": 5}, "already marks time-outs"),
        ({}, {"extras": "infos/qpos"}, "no key 'infos/qpos'"),
        ({}, {"capacity": 100}, "Pass spare_capacity"),
        ({}, {"spare_capacity": -1}, "spare_capacity must be finite and at least 0"),
        ({}, {"spare_capacity": 0.5}, "spare_capacity must be a number of transitions"),
        ({}, {"mean_episode_length": 0}, "mean_episode_length must be at least 1"),
        ({}, {"no_such_option": 1}, "init.*no_such_option"),
    ],
)
@pytest.mark.filterwarnings("ignore::jaxreplay.datasets.SkippedRowsWarning")
def test_bad_flat_arrays_are_refused_by_name(change, options, message):
    data = {k: v for k, v in (columns(flatten(record(0))) | change).items() if v is not None}
    with pytest.raises((TypeError, ValueError), match=message):
        datasets.from_d4rl(data, **options)


def test_damaged_and_foreign_files_are_named(tmp_path):
    np.savez_compressed(path := tmp_path / "data.npz", **ogbench_arrays(record(0)))
    with pytest.raises(OSError, match=r"data\.npz must be a whole HDF5 file"):
        datasets.from_d4rl(path)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(ValueError, match=r"data\.npz is not a whole npz"):
        datasets.from_ogbench(path)


@pytest.mark.parametrize("importer", ["from_d4rl", "from_d3rlpy", "from_ogbench"])
def test_only_regular_local_files_are_opened(importer, tmp_path):
    importer = getattr(datasets, importer)
    with pytest.raises(ValueError, match="is a URL"):
        importer(f"file://{tmp_path}/data")
    with pytest.raises(IsADirectoryError, match="a folder's path"):
        importer(tmp_path)
    with pytest.raises(OSError, match="pipe, socket or device"):
        importer(os.devnull)


# Room for online steps


@pytest.mark.slow
@pytest.mark.parametrize("envs", [None, 3])
def test_spare_capacity_fills_up_before_any_imported_step_leaves(envs):
    episodes = record(1)
    state = datasets.from_d4rl(columns(flatten(episodes)), spare_capacity=15, num_envs=envs)
    imported = [held(state, env) for env in range(envs or 1)]
    assert flatten(imported) == flatten(episodes)
    assert all(steps[-1] in [episode[-1] for episode in episodes] for steps in imported)
    assert max(map(len, imported)) <= STEPS / (envs or 1) + max(map(len, episodes))

    # Episodes of one step need the most observations.
    online = dict(zip(FIELDS, ([0.0, 0.0], 0, 0.0, [1.0, 1.0], True, False), strict=True))
    axes = (5, envs) if envs else (5,)
    block = jrp.Step(*(np.broadcast_to(x, axes + np.shape(x)) for x in online.values()))
    for _ in range(1 if envs else 3):
        state = jrp.extend(state, block, mask=np.ones(axes, bool), donate=True)
    for env, steps in enumerate(imported):
        assert held(state, env) == steps + [online] * (15 // (envs or 1))


def test_shuffled_rows_with_every_timeout_set_are_episodes_of_one_step():
    steps = [step | {"truncated": True} for step in random.Random(0).sample(flatten(record(0)), 24)]
    assert held(datasets.from_d4rl(columns(steps))) == steps


@pytest.mark.slow
def test_envs_may_outnumber_episodes():
    steps = flatten(record(0))
    state = datasets.from_d4rl(columns(steps), num_envs=EPISODES + 2)
    assert flatten(held(state, env) for env in range(EPISODES + 2)) == steps


@pytest.mark.slow
def test_capacity_stays_exact_after_an_import(tmp_path):
    data = {"obs": np.arange(41.0), "action": np.zeros(40), "reward": np.zeros(40), "terminal": 1}
    fitted = datasets.from_episodes([data])
    jrp.save(tmp_path / "fitted.npz", fitted)
    loaded = jrp.load(tmp_path / "fitted.npz")
    assert loaded.nbytes == fitted.nbytes < jrp.resize(fitted, 40).nbytes

    t = np.arange(40.0)
    one_step_episodes = jrp.Step(t, t, t, t, t >= 0, t < 0)
    for state in fitted, loaded:
        with pytest.raises(ValueError, match=r"spare_capacity, or call resize"):
            jrp.extend(state, one_step_episodes, donate=True)
        with pytest.raises(ValueError, match=r"spare_capacity, or call resize"):
            jax.jit(jrp.add)(state, jrp.Step(0.0, 0.0, 0.0, 0.0, True, False))
        assert jrp.size(state) == 40
    for state in jrp.resize(loaded, 80), datasets.from_episodes([data], spare_capacity=40):
        for _ in range(2):
            state = jrp.extend(state, one_step_episodes)
            assert jrp.size(state) == 80


def test_the_names_of_a_step_are_read_as_keys():
    episode = {"obs": [0.0, 1.0], "next_obs": [1.0, 2.0], "action": [0, 1], "reward": [0, 5]}
    steps = held(datasets.from_episodes([episode | {"terminated": True}]))
    assert [(step["next_obs"], step["reward"]) for step in steps] == [(1, 0), (2, 5)]


def test_a_declared_episode_length_leaves_room_for_the_dataset():
    data = columns(flatten(record(0)))
    assert datasets.from_d4rl(data, mean_episode_length=100).mean_episode_length == 4
    assert datasets.from_d4rl(data, mean_episode_length=1).mean_episode_length == 1


# Lists of episodes


def test_episodes_of_one_and_three_actions_give_four_transitions():
    empty = {"observations": [9], "actions": [], "rewards": [], "terminals": False}
    short = {"observations": [0, 1], "actions": [5], "rewards": [1], "terminals": True}
    long = {"observations": [2, 3, 4, 5], "actions": [6, 7, 8], "rewards": [0] * 3, "terminals": 0}
    assert [tuple(s.values()) for s in held(datasets.from_episodes([short, empty, long]))] == [
        (0, 5, 1, 1, True, False),
        (2, 6, 0, 3, False, False),
        (3, 7, 0, 4, False, False),
        (4, 8, 0, 5, False, True),
    ]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("form", [as_dict, columns])
def test_episodes_give_every_step(seed, form):
    episodes = record(seed)
    assert_holds(datasets.from_episodes(map(form, episodes)), flatten(episodes))


@pytest.mark.parametrize("form", [as_dict, columns])
def test_a_generator_may_refill_its_arrays(form):
    def refilled():
        arrays = {key: np.resize(x, (STEPS, *x.shape[1:])) for key, x in form(record(0)[0]).items()}
        for episode in map(form, record(0)):
            for key, values in episode.items():
                arrays[key][: len(values)] = values
            yield {key: arrays[key][: len(values)] for key, values in episode.items()}

    assert_holds(datasets.from_episodes(refilled()), flatten(record(0)))


def test_episodes_that_lack_a_final_observation_are_reported():
    logged, expected = without_finals(record(0))
    with pytest.warns(datasets.SkippedRowsWarning) as caught:
        state = datasets.from_episodes([columns(s, ["next_observations"]) for s in logged])
    assert_holds(state, expected)
    lost = [(i, len(steps) - 1) for i, steps in enumerate(logged) if steps[-1]["truncated"]]
    assert caught[0].message.rows == lost
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"observations": np.zeros((5, 2))}, r"episodes\[1\]\['observations'\] has 5 rows"),
        ({"observations": np.zeros((4, 3))}, r"shape \[3\], but earlier episodes have \[2\]"),
        ({"terminals": [0, 1, 0]}, r"episodes\[1\]\['terminals'\] marks an end in row 1"),
        ({"truncations": [1, 0, 0]}, r"\['truncations'\] marks an end in row 0"),
        ({"observations": np.zeros((3, 2)), "next_observations": np.ones((3, 2))}, "Split"),
        ({"actions": []}, r"\['observations'\] has 4 rows"),
    ],
)
def test_bad_episodes_are_refused_by_name(change, message):
    good = {"observations": np.zeros((4, 2)), "actions": [0] * 3, "rewards": [0] * 3}
    good["terminals"] = True
    with pytest.raises(ValueError, match=message):
        datasets.from_episodes([good, good | change])


@pytest.mark.parametrize(
    ("importer", "data", "message"),
    [
        (datasets.from_episodes, {"actions": [0]}, "a dict for each episode"),
        (datasets.from_d4rl, [[0]], "a dict of arrays"),
        (datasets.from_ogbench, [[0]], "a dict of arrays"),
        (datasets.from_ogbench, columns(record(0)[0]), "Use from_d4rl"),
        (datasets.from_d3rlpy, [{}], "Use from_episodes"),
        (datasets.from_minari, [{}], "MinariDataset"),
    ],
)
def test_another_format_is_refused(importer, data, message):
    with pytest.raises((TypeError, ValueError), match=message):
        importer(data)


def import_or_skip(module):
    with warnings.catch_warnings(action="ignore"):
        return pytest.importorskip(module)


# Minari


@pytest.fixture
def save_minari(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def save(episodes, observation_space=None):
        buffers = [
            EpisodeBuffer(
                observations=episode["observations"],
                actions=episode["actions"],
                rewards=episode["rewards"],
                terminations=episode["terminals"],
                truncations=episode["timeouts"],
                infos={"t": np.arange(len(episode["actions"]) + 1)},
            )
            for episode in episodes
        ]
        # Minari asks for an author, a description and more.
        with warnings.catch_warnings(action="ignore"):
            return minari.create_dataset_from_buffers(
                "recorded-v0",
                buffers,
                observation_space=observation_space or gymnasium.spaces.Box(0, 99, (2,), float),
                action_space=gymnasium.spaces.Discrete(9),
            )

    return save


def test_minari_by_id_and_filtered(save_minari):
    episodes = record(0)
    save_minari(map(as_dict, episodes))
    assert_holds(datasets.from_minari("recorded-v0"), flatten(episodes))
    dataset = minari.load_dataset("recorded-v0")
    dataset.episode_indices = dataset.episode_indices[::-1]
    assert_holds(datasets.from_minari(dataset), flatten(episodes[::-1]))


def test_minaris_episodes_go_to_from_episodes(save_minari):
    dataset = save_minari(map(as_dict, record(0)))
    with pytest.raises(TypeError, match="Use from_episodes"):
        datasets.from_minari(list(dataset))
    for episodes in dataset, list(dataset):
        assert_holds(datasets.from_episodes(episodes), flatten(record(0)))


def test_minari_images_and_infos(save_minari):
    episode = as_dict(max(record(0), key=len))
    length = len(episode["actions"])
    images = np.random.default_rng(0).integers(256, size=(length + 1, 32, 32, 3), dtype=np.uint8)
    space = gymnasium.spaces.Dict(image=gymnasium.spaces.Box(0, 255, (32, 32, 3), np.uint8))
    dataset = save_minari([episode | {"observations": {"image": images}}], space)
    batch = read_all(datasets.from_minari(dataset, extras=["infos/t"]))
    np.testing.assert_array_equal(batch.next_obs["image"], dataset[0].observations["image"][1:])
    assert batch.extras["infos/t"].tolist() == list(range(1, length + 1))


def test_a_minari_episode_that_lacks_an_observation_is_named(save_minari):
    episodes = [as_dict(steps) for steps in record(0)]
    episodes.insert(4, columns(record(0)[4], ["next_observations"]))
    dataset = save_minari(episodes)
    with pytest.raises(ValueError, match=r"dataset\[4\].*filter_episodes"):
        datasets.from_minari(dataset)
    filtered = dataset.filter_episodes(lambda episode: episode.id != 4)
    assert_holds(datasets.from_minari(filtered), flatten(record(0)))


# OGBench


def ogbench_arrays(episodes):
    """The raw layout: a row for every observation, and `terminals` on an episode's last."""
    rows = flatten(
        [*(dict(s, terminated=False) for s in steps), dict(steps[-1], obs=steps[-1]["next_obs"])]
        for steps in episodes
    )
    data = columns(rows, ["rewards", "next_observations", "timeouts"])
    data["terminals"][np.cumsum([len(steps) + 1 for steps in episodes]) - 1] = True
    return data


def unrewarded(episodes):
    return [dict(step, reward=0) for step in flatten(episodes)]


@pytest.mark.parametrize("seed", SEEDS[:4])
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_ogbench_terminals_mark_final_observations(seed, save, tmp_path):
    episodes = record(seed, termination_rate=0)
    save(tmp_path / "data.npz", **ogbench_arrays(episodes), notes={"never": "unpickled"})
    assert_holds(datasets.from_ogbench(tmp_path / "data.npz"), unrewarded(episodes))


def test_ogbench_reports_a_last_row_that_is_not_marked():
    episodes = record(0, termination_rate=0)
    data = ogbench_arrays(episodes)
    data["terminals"][-1] = False
    with pytest.warns(datasets.SkippedRowsWarning, match=f": {STEPS + EPISODES - 1}\\."):
        assert_holds(datasets.from_ogbench(data), unrewarded(episodes))


def test_an_npz_stored_by_column_is_not_misread(tmp_path):
    episodes = record(0, termination_rate=0)
    np.savez(tmp_path / "data.npz", **jax.tree.map(np.asfortranarray, ogbench_arrays(episodes)))
    assert_holds(datasets.from_ogbench(tmp_path / "data.npz"), unrewarded(episodes))


@pytest.mark.parametrize("compact", [False, True])
def test_ogbenchs_own_loader_gives_the_same_steps(compact, tmp_path):
    ogbench = import_or_skip("ogbench")
    episodes = record(0, termination_rate=0)
    np.savez(path := tmp_path / "data.npz", **ogbench_arrays(episodes))
    data = ogbench.load_dataset(path, action_dtype=np.int32, compact_dataset=compact)
    assert_holds(datasets.from_ogbench(data), unrewarded(episodes))

    # A single-task dataset marks successes, wherever they are, with a mask of zero.
    data["masks"] = (data["observations"][:, 0] % 7 != 0).astype(np.float32)
    data["rewards"] = -data["masks"]
    expected = [
        dict(s, reward=0, terminated=True, truncated=False) if s["obs"][0] % 7 == 0 else s
        for s in (dict(step, reward=-1) for step in flatten(episodes))
    ]
    assert_holds(datasets.from_ogbench(data), expected)


# Plumbing


def test_only_a_long_import_of_a_file_shows_progress(monkeypatch, capsys, tmp_path):
    path = save_hdf5(tmp_path / "data.hdf5", columns(flatten(record(0))))
    datasets.from_d4rl(path)
    assert not capsys.readouterr().err
    monkeypatch.setattr(blocks, "_SECONDS_BEFORE_PROGRESS", 0)
    datasets.from_d4rl(path)
    assert "Importing: 100%" in capsys.readouterr().err


def test_arrays_in_memory_need_no_extra(monkeypatch):
    for module in ("tqdm", "h5py"):
        monkeypatch.setitem(sys.modules, module, None)
    episodes = record(0, termination_rate=0)
    assert_holds(datasets.from_d4rl(columns(flatten(episodes))), flatten(episodes))
    assert_holds(datasets.from_episodes(map(columns, episodes)), flatten(episodes))
    assert_holds(datasets.from_ogbench(ogbench_arrays(episodes)), unrewarded(episodes))


def test_every_option_of_init_is_typed_for_the_importers():
    assert set(StateOptions.__annotations__) == {"spare_capacity", *jrp.init.__kwdefaults__}


@pytest.mark.slow
def test_importing_loads_no_optional_library():
    code = "import sys, jaxreplay.adapters; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    optional = "brax d3rlpy dm_env gymnasium gymnax h5py jumanji matplotlib minari orbax tqdm"
    assert not set(optional.split()) & set(loaded)
