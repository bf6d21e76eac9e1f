"""Times jaxreplay beside its peers. Prints a table, and writes JSON and a chart.

It needs an idle machine with 16 GB.
"""

import argparse
import importlib.util
import itertools
import json
import multiprocessing
import os
import pathlib
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import numpy as np
import report
from host_peers import baselines_contenders, cpprb_contenders
from jax_peers import brax_contenders, flashbax_contenders
from ours import floor, jaxreplay
from timing import race
from workloads import CELLS

PEERS = {
    "flashbax": flashbax_contenders,
    "brax": brax_contenders,
    "cpprb": cpprb_contenders,
    "stable_baselines3": baselines_contenders,
}


def measure(name: str, peers: list[str], rounds: int) -> dict[str, Any]:
    work = CELLS[name]
    contenders = {"jaxreplay": jaxreplay(work)}
    if work.interface != "sharded":
        contenders["floor"] = floor(work)
    for peer in peers:
        contenders.update(PEERS[peer](work.for_peers))
    return {
        who: {
            "microseconds": np.round(times, 2).tolist(),
            "compile_seconds": contenders[who].compile_seconds,
            "megabytes": contenders[who].megabytes,
        }
        for who, times in race(contenders, rounds).items()
    }


def set_up(interface: str) -> None:
    """Both must happen before JAX starts its threads."""
    if interface == "one core":
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    if interface == "sharded":
        jax.config.update("jax_num_cpu_devices", 2)


def machine() -> str:
    return f"JAX {jax.__version__} on {jax.devices()[0].device_kind} ({os.cpu_count()} cores)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", default=[""], help="starts of the names of cells to run")
    parser.add_argument("--peers", nargs="*", default=list(PEERS), choices=PEERS)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--output", type=pathlib.Path, default="benchmark", help="without suffix")
    args = parser.parse_args()
    missing = [peer for peer in args.peers if importlib.util.find_spec(peer) is None]
    peers = [peer for peer in args.peers if peer not in missing]
    names = [name for name in CELLS if name.startswith(tuple(args.only))]

    results: dict[str, Any] = {"not_installed": missing, "cells": {}}
    print(*(f"{peer} is not installed." for peer in missing), report.HEADER, sep="\n")
    for interface, group in itertools.groupby(names, lambda name: CELLS[name].interface):
        # This process leaves the devices alone, so that each group's can have all their memory.
        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(1, context, set_up, (interface,)) as process:
            results["machine"] = process.submit(machine).result()
            for name in group:
                results["cells"][name] = process.submit(measure, name, peers, args.rounds).result()
                print(report.row(name, results["cells"][name]), flush=True)
                pathlib.Path(f"{args.output}.json").write_text(json.dumps(results))
    print(f"\n{results['machine']}. *Peers do a plain add and sample.")
    report.draw_chart(results, f"{args.output}.png")


if __name__ == "__main__":
    main()
