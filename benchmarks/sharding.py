"""Memory a device and bytes exchanged a step, read off the compiled programs."""

import math
import re

import command
import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from workloads import Workload

import jaxreplay as jrp


def measure(work: Workload, devices: int, priority: jrp.Priority | None) -> str:
    mesh = jax.make_mesh((devices,), ("data",), (AxisType.Auto,))
    sharding = NamedSharding(mesh, PartitionSpec("data"))
    options = {"num_envs": work.envs, "priority": priority, "sharding": sharding}
    state = jrp.init(work.example(), work.capacity, **options)
    step = jax.device_put(jax.tree.map(lambda leaf: leaf[0], work.steps()(0)), sharding)

    def cycle(state: jrp.State, step: jrp.Step, key: jax.Array) -> tuple[jrp.State, jrp.Batch]:
        state = jrp.add(state, step)
        batch = jrp.sample(state, key, work.batch_size, work.view)
        return jrp.update_priorities(state, batch.index, batch.reward), batch

    program = jax.jit(cycle, donate_argnums=0).lower(state, step, jax.random.key(0)).compile()
    results = re.findall(r"= (.*) (?:all-|collective-|reduce-scatter)\S*\(", program.as_text())
    exchanged = sum(
        int(bits) // 8 * math.prod(map(int, re.findall(r"\d+", shape)))
        for bits, shape in re.findall(r"[a-z](\d+)\[(.*?)\]", " ".join(results))
    )
    memory = program.memory_analysis()
    return f"{(memory.output_size_in_bytes + memory.temp_size_in_bytes) / 1e6:.1f} | {exchanged}"


def main() -> None:
    tiny = command.parse(command.parser(__doc__)).tiny
    work, counts = (Workload().tiny(), (2,)) if tiny else (Workload(), (1, 2, 4, 8))
    jax.config.update("jax_num_cpu_devices", 8)
    print(
        "| Devices | MB per device | Bytes per step | With priorities: MB | Bytes |\n"
        + "|---" * 5
        + "|"
    )
    for devices in (n for n in counts if n <= jax.device_count()):
        plain, prioritized = (measure(work, devices, rule) for rule in (None, jrp.Priority()))
        print(f"| {devices} | {plain} | {prioritized} |")


if __name__ == "__main__":
    main()
