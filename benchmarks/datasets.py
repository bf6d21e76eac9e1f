"""Time and memory of importing a million transitions. Each import runs in a fresh process."""

import functools
import multiprocessing
import operator
import os
import pathlib
import resource
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import command
import gymnasium
import h5py
import jax.numpy as jnp
import minari
import numpy as np
from minari.data_collector import EpisodeBuffer

from jaxreplay import State, datasets

EPISODES, LENGTH, OBS, ACTION = 1000, 1000, 17, 6


def episodes(count: int) -> list[dict[str, Any]]:
    rng = np.random.default_rng(0)
    return [
        {
            "observations": rng.random((LENGTH + 1, OBS), np.float32),
            "actions": rng.random((LENGTH, ACTION), np.float32),
            "rewards": rng.random(LENGTH, np.float32),
            "terminations": np.zeros(LENGTH, bool),
            "truncations": np.arange(LENGTH) == LENGTH - 1,
        }
        for _ in range(count)
    ]


def write_files(folder: pathlib.Path, count: int) -> None:
    """Compressed as each library's own datasets are."""
    recorded = episodes(count)
    stacked = {key: np.stack([episode[key] for episode in recorded]) for key in recorded[0]}
    obs = stacked.pop("observations")
    with h5py.File(folder / "d4rl.hdf5", "w") as file:
        flat = {**stacked, "observations": obs[:, :-1], "next_observations": obs[:, 1:]}
        for key, values in flat.items():
            file.create_dataset(key, data=np.concatenate(values), compression="gzip")
    np.savez_compressed(
        folder / "ogbench.npz",
        observations=obs.reshape(-1, OBS),
        actions=np.concatenate(np.pad(stacked["actions"], [(0, 0), (0, 1), (0, 0)])),
        terminals=np.tile(np.arange(LENGTH + 1) == LENGTH, count),
    )
    with warnings.catch_warnings(action="ignore"):
        minari.create_dataset_from_buffers(
            "benchmark-v0",
            [EpisodeBuffer(**episode) for episode in recorded],
            observation_space=gymnasium.spaces.Box(0, 1, (OBS,)),
            action_space=gymnasium.spaces.Box(0, 1, (ACTION,)),
        )


def peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def measure(importer: Callable[[Any], State], source: Any) -> str:
    source = source() if callable(source) else source
    # Starting JAX's compiler is no part of an import.
    jnp.zeros(1).block_until_ready()
    before, start = peak_megabytes(), time.perf_counter()
    state = importer(source)
    seconds, growth = time.perf_counter() - start, peak_megabytes() - before
    return f"{seconds:.1f} | {state.nbytes / 1e6:.0f} | {growth:.0f}"


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    tiny = command.parse(command.parser(__doc__)).tiny
    count = 2 if tiny else EPISODES
    # Starting a process for each import would be most of a tiny run.
    call = operator.call if tiny else in_fresh_process
    with tempfile.TemporaryDirectory() as name:
        os.environ |= {"MINARI_DATASETS_PATH": name, "TQDM_DISABLE": "1"}
        folder = pathlib.Path(name)
        call(write_files, folder, count)
        online = functools.partial(datasets.from_d4rl, num_envs=64, spare_capacity=count * LENGTH)
        print("| Source | Seconds | State, MB | Peak growth, MB |\n|---|---|---|---|")
        for label, importer, source in [
            ("D4RL HDF5", datasets.from_d4rl, folder / "d4rl.hdf5"),
            ("The same, 64 envs and a million spare", online, folder / "d4rl.hdf5"),
            ("OGBench npz", datasets.from_ogbench, folder / "ogbench.npz"),
            ("Minari HDF5", datasets.from_minari, "benchmark-v0"),
            ("Episodes in memory", datasets.from_episodes, functools.partial(episodes, count)),
            ("One episode: compilation", datasets.from_episodes, functools.partial(episodes, 1)),
        ]:
            print(f"| {label} | {call(measure, importer, source)} |", flush=True)


if __name__ == "__main__":
    main()
