"""The recipes of docs/datasets.md, on data laid out as each project writes it."""

import pathlib
import re

import jax
import numpy as np
import pandas
import pytest
from test_ends import as_dm_env, as_rlds
from test_importers import (
    assert_holds,
    columns,
    flatten,
    import_or_skip,
    record,
    save_hdf5,
    small_blocks,  # noqa: F401
    unrewarded,
    without_finals,
)

from jaxreplay import datasets

PAGE = (pathlib.Path(__file__).parents[2] / "docs" / "datasets.md").read_text("utf-8")


def recipe(name):
    names = {"datasets": datasets, "jax": jax, "np": np}
    blocks = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    exec(next(block for block in blocks if f"def {name}(" in block), names)
    return names[name]


def test_exorl(tmp_path):
    for i, steps in enumerate(record(0)):
        np.savez_compressed(tmp_path / f"{i}.npz", **as_dm_env(steps))
    assert_holds(recipe("from_exorl")(sorted(tmp_path.glob("*.npz"))), flatten(record(0)))


def test_rlds():
    def steps(episode):
        for row in zip(*episode.values(), strict=True):
            yield dict(zip(episode, row, strict=True), language_instruction=b"push")

    dataset = [{"steps": steps(as_rlds(episode)), "episode_id": b"a"} for episode in record(0)]
    assert_holds(recipe("from_rlds")(dataset), flatten(record(0)))


def test_dreamer():
    episodes = [as_rlds(steps) | as_dm_env(steps) for steps in record(0)]
    assert_holds(recipe("from_dreamer")(episodes), flatten(record(0)))


def test_robomimic(tmp_path):
    episodes, arrays = record(0, termination_rate=0), {}
    for i, data in enumerate(map(columns, episodes)):
        demo = {key: data[key] for key in ("actions", "rewards")}
        demo |= {"obs": data["observations"], "next_obs": data["next_observations"]}
        demo["dones"] = np.arange(len(data["actions"]))[::-1] < 3
        arrays |= {f"data/demo_{i}/{key}": values for key, values in demo.items()}
    state = recipe("from_robomimic")(save_hdf5(tmp_path / "low_dim.hdf5", arrays))
    assert_holds(state, flatten(episodes))


def test_lerobot(tmp_path):
    import_or_skip("pyarrow")
    logged, expected = without_finals(record(0, termination_rate=0))
    table = pandas.DataFrame(
        {"observation.state": step["obs"], "action": step["action"], "episode_index": i}
        for i, steps in enumerate(logged)
        for step in steps
    ).reset_index()
    (folder := tmp_path / "data" / "chunk-000").mkdir(parents=True)
    for i, frames in table.groupby(table["episode_index"] // 4):
        frames.to_parquet(folder / f"file-{i:03d}.parquet", index=False)
    with pytest.warns(datasets.SkippedRowsWarning):
        assert_holds(recipe("from_lerobot")(tmp_path), unrewarded([expected]))


def test_vault(tmp_path):
    vaults = import_or_skip("flashbax.vault")
    from flashbax.buffers.trajectory_buffer import TrajectoryBufferState

    steps = flatten(record(0))
    data = jax.tree.map(lambda x: jax.device_put(x.reshape(2, 12, *x.shape[1:])), columns(steps))
    vault = vaults.Vault("recorded", data, rel_dir=str(tmp_path), vault_uid="a")
    vault.write(TrajectoryBufferState(experience=data, current_index=12, is_full=True))
    steps[11]["truncated"] = not steps[11]["terminated"]
    vault = vaults.Vault("recorded", rel_dir=str(tmp_path), vault_uid="a")
    assert_holds(recipe("from_vault")(vault), steps)
