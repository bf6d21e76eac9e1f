"""Sweeps sizes and features beside the peers. Prints a table, and writes JSON.

It needs an idle machine with 8 GB.
"""

import itertools
import json
import multiprocessing
import os
import pathlib
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import command
import jax
import report
from cells import CELLS, TINY
from floor import floor
from host_peers import baselines_contenders, cpprb_contenders
from jax_peers import brax_contenders, flashbax_contenders
from ours import jaxreplay
from timing import figures, machine
from workloads import Workload

PEERS = {
    "flashbax": flashbax_contenders,
    "brax": brax_contenders,
    "cpprb": cpprb_contenders,
    "stable_baselines3": baselines_contenders,
}


def measure(work: Workload, peers: list[str], rounds: int) -> dict[str, Any]:
    contenders = {"jaxreplay": jaxreplay(work)}
    if work.interface != "sharded":
        contenders["floor"] = floor(work)
    for peer in peers:
        contenders.update(PEERS[peer](work.for_peers))
    return figures(contenders, rounds)


def setting_of(work: Workload) -> str | None:
    """Cells that agree in this can share a process."""
    return work.interface if work.interface in ("one core", "sharded") else None


def set_up(interface: str | None) -> None:
    """Both must happen before JAX starts its threads."""
    if interface == "one core":
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    if interface == "sharded":
        jax.config.update("jax_num_cpu_devices", 2)


def is_fair(work: Workload) -> bool:
    """Whether it is compiled, and a compiled peer does the same work."""
    return not (
        work.interface == "python" or work.plain_peers or work.whole_batch or work.hindsight
    )


def main() -> None:
    parser = command.parser(__doc__, rounds=21, peers=list(PEERS))
    parser.add_argument("only", nargs="*", default=[""], help="starts of the names of cells to run")
    parser.add_argument("--output", type=pathlib.Path, default="benchmark", help="without suffix")
    args = command.parse(parser)
    names = [name for name in (TINY if args.tiny else CELLS) if name.startswith(tuple(args.only))]

    cells: dict[str, Any] = {}
    results = {"not_installed": args.not_installed, "cells": cells}
    print(report.HEADER)
    for setting, group in itertools.groupby(names, lambda name: setting_of(CELLS[name])):
        # This process leaves the devices alone, so that each group's can have all their memory.
        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(1, context, set_up, (setting,)) as process:
            results["machine"] = process.submit(machine).result()
            for name in group:
                work = CELLS[name].tiny() if args.tiny else CELLS[name]
                # brax's queue is a thousand times slower when full, which one cell shows.
                peers = [peer for peer in args.peers if peer != "brax" or work == Workload()]
                cells[name] = process.submit(measure, work, peers, args.rounds).result()
                print(report.row(name, cells[name]), flush=True)
                pathlib.Path(f"{args.output}.json").write_text(json.dumps(results))
    fair = [cells[name] for name in names if is_fair(CELLS[name])]
    mean = report.geometric_mean(fair)
    print(f"\n{results.get('machine')}. *Peers do a plain add and sample.")
    print(f"Geometric mean of the compiled cells in which peers do the same work: {mean}.")
    print(f"The ceiling is the floor's speed-up: {report.geometric_mean(fair, 'floor')}.")


if __name__ == "__main__":
    main()
