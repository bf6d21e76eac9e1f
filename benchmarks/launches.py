"""Counts what a cycle asks of a GPU: kernel launches, waits for the host, and temporary memory.

These are read off the body of a compiled `scan`, so they are counts and not times. On both sides
they include the few kernels that make the steps and take the batch. Of flashbax's buffers, the
table shows the one with the fewest waits, and then launches.

It compiles for the device that JAX finds. With no GPU, install `jax[cuda13]`, set
`JAX_PLATFORMS=cpu`, and give `--target` a description of one. That of an H100 is
xla/backends/gpu/target_config/specs/h100_sxm.txtpb in https://github.com/openxla/xla.
"""

import pathlib
from collections.abc import Callable, Iterable
from typing import Any

import command
import jax
import jax.numpy as jnp
import kernels
import report
from jax import Array, lax
from jax.experimental import topologies
from jax_peers import flashbax_buffers
from ours import buffer_for
from published import ALGORITHMS
from timing import Buffer, accumulator, cycle_of
from workloads import Workload

CYCLES = 1009  # no loop within a cycle has this length, so it identifies the scan
WORKLOADS = {
    "plain, 64 envs": Workload(),
    "plain, 2048 envs, batch 4096": Workload(envs=2048, batch_size=4096),
    "prioritized, 64 envs": Workload(prioritized=True),
    **{name: algorithm.work for name, algorithm in ALGORITHMS.items()},
}
TINY = ("prioritized, 64 envs",)


def device_for(target: pathlib.Path | None) -> Any:
    # Asking for the devices also loads the CUDA plugin.
    device = jax.devices()[0]
    if target is None or device.platform == "gpu":
        return device
    options = {"target_config": target.read_text(), "topology": "1x1x1"}
    return topologies.get_topology_desc(platform="cuda", **options).devices[0]


def without_memory(build: Callable[[], Iterable[tuple[str, Buffer]]]) -> dict[str, Buffer]:
    """The buffers that `build` gives, with only the shapes of their states."""
    buffers: dict[str, Buffer] = {}

    def states() -> dict[str, Any]:
        buffers.update(build())
        return {name: buffer.state for name, buffer in buffers.items()}

    return {
        name: buffers[name]._replace(state=state) for name, state in jax.eval_shape(states).items()
    }


def compiled(work: Workload, buffer: Buffer, device: Any) -> Any:
    cycle = cycle_of(work, buffer)

    def scan(carry: Any, keys: Array) -> Any:
        return lax.scan(lambda carry, key: (cycle(carry, key), None), carry, keys)[0]

    def arguments(state: Any) -> Any:
        carry = state, accumulator(buffer, state), jnp.int32(0)
        return carry, jax.random.split(jax.random.key(0), CYCLES)

    sharding = jax.sharding.make_single_device_sharding(device)
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        jax.eval_shape(arguments, buffer.state),
    )
    return jax.jit(scan, donate_argnums=0).lower(*shapes).compile()


def columns(work: Workload, device: Any, peers: list[str], dump: str | None) -> list[str]:
    buffers = without_memory(lambda: [("jaxreplay", buffer_for(work))])
    if "flashbax" in peers:
        buffers |= without_memory(lambda: flashbax_buffers(work))
    counts, megabytes = {}, {}
    for name, buffer in buffers.items():
        program = compiled(work, buffer, device)
        counts[name] = kernels.in_scan(program.as_text(), CYCLES)
        megabytes[name] = program.memory_analysis().temp_size_in_bytes / 1e6
        if dump:
            pathlib.Path(f"{dump}, {name}.txt").write_text(program.as_text())

    def show(name: str) -> list[str]:
        launches, waits, behind = counts[name]
        return [
            f"{launches} + {behind}" if waits else str(launches),
            str(waits),
            f"{megabytes[name]:.2f}",
        ]

    peer = min(
        list(counts)[1:], key=lambda name: (counts[name].waits, counts[name].launches), default=None
    )
    pairs = zip(show("jaxreplay"), show(peer) if peer else "---", strict=True)
    return [*map(" / ".join, pairs), peer or "none"]


def main() -> None:
    parser = command.parser(__doc__, peers=["flashbax"])
    parser.add_argument("only", nargs="*", default=[""], help="starts of the names to compile")
    parser.add_argument("--target", type=pathlib.Path, help="XLA's description of a GPU")
    parser.add_argument("--dump", type=pathlib.Path, help="a folder for the programs' text")
    args = command.parse(parser)
    device = device_for(args.target)
    if args.dump:
        args.dump.mkdir(parents=True, exist_ok=True)
    print(report.header("Cycle", "Launches", "Waits for the host", "Temporary MB", "Peer"))
    for name in TINY if args.tiny else WORKLOADS:
        if name.lower().startswith(tuple(start.lower() for start in args.only)):
            work = WORKLOADS[name].tiny() if args.tiny else WORKLOADS[name]
            dump = args.dump and str(args.dump / name)
            print(report.line(name, *columns(work, device, args.peers, dump)), flush=True)
    kind = device.device_kind if device in jax.devices() else args.target.name
    print(f"\nJAX {jax.__version__}, compiled for {kind}. Figures are jaxreplay's / the peer's.")
    print("After a + come the kernels inside the loops and branches that wait, each counted once.")


if __name__ == "__main__":
    main()
