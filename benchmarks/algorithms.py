"""Times the replay of ten algorithms beside the peers that can do it. Prints a table, writes JSON.

On every side, the same learner adds each field of a batch into a total, so it touches every byte.
From Python, a `Buffer` runs it in `apply`, and also takes `batches` where stale ones do no harm;
the faster way counts. flashbax then adds, draws and learns in one jitted call. `published.py` has
the settings, and `chart.py` draws the result. It needs an idle machine with 6 GB.
"""

import functools
import gc
import itertools
import json
import pathlib
from collections.abc import Callable, Iterator
from typing import Any

import command
import jax
import jax.numpy as jnp
import numpy as np
import report
from floor import floor
from goal_draws import numpy_buffer
from host_peers import (
    HostBuffer,
    baselines_buffer,
    baselines_can_do,
    cpprb_buffer,
    cpprb_can_do,
    env_steps,
    fill,
    first_env,
)
from jax import Array
from jax_peers import brax_contenders, flashbax_buffers
from ours import buffer_for, draw_options
from published import ALGORITHMS, Algorithm
from python_loops import cycles_of, training
from timing import (
    Buffer,
    Contender,
    accumulator,
    compiled_loop,
    figures,
    filled,
    host_steps,
    machine,
)
from workloads import Workload

import jaxreplay as jrp

PEERS = ["flashbax", "brax", "cpprb", "stable_baselines3", "numpy"]
# Between them, these have every interface, peer and kind of draw.
TINY = ("brax's SAC", "JaxGCRL", "HER on Fetch", "OGBench", "Rainbow", "DreamerV3")


@functools.partial(jax.jit, donate_argnums=0)
def learn(total: Any, batch: Any) -> tuple[Any, Array | None]:
    errors = None
    if getattr(batch, "weight", None) is not None:
        errors = 1 + batch.reward.reshape(len(batch.reward), -1)[:, 0]
    return jax.tree.map(jnp.add, total, batch), errors


def train_step(buffer: Buffer) -> Callable[[Any, Array, Any], tuple[Any, Any]]:
    def train(state: Any, key: Array, total: Any) -> tuple[Any, Any]:
        batch = buffer.sample(state, key)
        total, errors = learn(total, buffer.used(batch))
        return buffer.update(state, batch, errors) if buffer.update else state, total

    return train


def ours_from_python(work: Workload, method: str) -> Contender:
    core, stream = buffer_for(work), itertools.cycle(host_steps(work))
    state = filled(work, core.state, core.add)
    total, buffer = accumulator(core, state), jrp.Buffer.from_state(state)
    if method == "apply":
        train = functools.partial(buffer.apply, train_step(core), donate=True)
        return cycles_of(work, HostBuffer(buffer.add), stream, train, total)
    batches = buffer.batches(work.batch_size, work.view, **draw_options(work))
    host = HostBuffer(buffer.add, lambda: (work.used(next(batches)), None))
    return training(work, host, stream, learn, total)


def flashbax_from_python(work: Workload, buffer: Buffer) -> Contender:
    state, train_on = filled(work, buffer.state, buffer.add), train_step(buffer)
    waiting: list[jrp.Step] = []
    names = ("obs", "action", "reward", "terminated", "truncated")
    # Where it stores no next observation, none should be copied for it.
    names += ("next_obs",) * (state.experience.next_obs is not None)

    @functools.partial(jax.jit, donate_argnums=0)
    def call(carry: Any, fields: dict[str, Array]) -> Any:
        state, total, count = carry
        state = buffer.add(state, jrp.Step(**{"next_obs": None} | fields))
        return *train_on(state, jax.random.fold_in(jax.random.key(0), count), total), count + 1

    def train(carry: Any) -> Any:
        fields = {name: np.array([getattr(step, name) for step in waiting]) for name in names}
        waiting.clear()
        return call(carry, fields)

    carry, stream = (
        (state, accumulator(buffer, state), jnp.int32(0)),
        itertools.cycle(host_steps(work)),
    )
    return cycles_of(work, HostBuffer(waiting.append), stream, train, carry)


def on_host(work: Workload, build: Callable[[Workload, jrp.Step], HostBuffer]) -> Contender:
    steps = env_steps(work)
    buffer = build(work, first_env(steps[0]))
    stream = fill(work, buffer, steps)
    return training(work, buffer, stream, learn, jax.tree.map(jnp.zeros_like, buffer.sample()[0]))


def peers_of(work: Workload, peers: list[str]) -> Iterator[tuple[str, Contender]]:
    if "flashbax" in peers:
        loop = flashbax_from_python if work.interface == "python" else compiled_loop
        yield from ((name, loop(work, buffer)) for name, buffer in flashbax_buffers(work))
    if "brax" in peers:
        yield from brax_contenders(work)
    if "cpprb" in peers and cpprb_can_do(work):
        yield "cpprb", on_host(work, cpprb_buffer)
    if "stable_baselines3" in peers and baselines_can_do(work):
        yield "Stable-Baselines3", on_host(work, baselines_buffer)
    if "numpy" in peers and work.goals:
        yield "NumPy", on_host(work, numpy_buffer)


def measure(algorithm: Algorithm, peers: list[str], rounds: int) -> dict[str, Any]:
    work = algorithm.work
    if work.interface == "scan":
        ours = {"scan": compiled_loop(work, buffer_for(work))}
    else:
        methods = ["apply"] + ["batches"] * algorithm.tolerates_stale_batches
        ours = {f"Buffer.{method}": ours_from_python(work, method) for method in methods}
    cell = figures(ours | {"floor": floor(work)} | dict(peers_of(work, peers)), rounds)
    ways = {way: cell.pop(way) for way in ours}
    best = min(ways, key=lambda way: np.median(ways[way]["microseconds"]))
    return {
        "group": algorithm.group,
        "interface": best,
        "interfaces": ways,
        "contenders": {"jaxreplay": ways[best]} | cell,
    }


def main() -> None:
    parser = command.parser(__doc__, rounds=21, peers=PEERS)
    parser.add_argument("only", nargs="*", default=[""], help="starts of the names to run")
    parser.add_argument("--output", type=pathlib.Path, default="algorithms", help="without suffix")
    args = command.parse(parser)
    starts = tuple(start.lower() for start in args.only)
    names = [
        name for name in (TINY if args.tiny else ALGORITHMS) if name.lower().startswith(starts)
    ]
    if not names:
        parser.error(f"the workloads are {', '.join(ALGORITHMS)}")

    found: dict[str, Any] = {}
    results = {
        "machine": machine(),
        "jax": jax.__version__,
        "not_installed": args.not_installed,
        "workloads": found,
    }
    print(report.header("Workload", "Interface", "µs", "Fastest peer", "µs", "Speed-up", "Ceiling"))
    for name in names:
        algorithm = ALGORITHMS[name]
        if args.tiny:
            algorithm = algorithm._replace(work=algorithm.work.tiny())
        found[name] = result = measure(algorithm, args.peers, args.rounds)
        gc.collect()
        label = f"{name} (pixels)" if algorithm.work.has_pixels else name
        compared = report.comparison(result["contenders"])
        ceiling = report.ceiling(result["contenders"])
        print(report.line(label, f"`{result['interface']}`", *compared, ceiling), flush=True)
        pathlib.Path(f"{args.output}.json").write_text(json.dumps(results))

    cells = [result["contenders"] for result in found.values()]
    print(f"\n{machine()}. Geometric mean: {report.geometric_mean(cells)}.")
    print(f"The ceiling is the floor's speed-up: {report.geometric_mean(cells, 'floor')}.")
    print("Those marked (pixels) are bound by copying them.")
    for name in names:
        held, published = ALGORITHMS[name].work.capacity, ALGORITHMS[name].published_capacity
        if held < published:
            print(f"{name} holds {held:,} steps, where its settings have {published:,}.")


if __name__ == "__main__":
    main()
