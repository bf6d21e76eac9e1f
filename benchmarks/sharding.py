"""Memory a device and bytes exchanged a step, read off the compiled programs."""

import math
import re

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from workloads import Workload

import jaxreplay as jrp

WORK = Workload()


def measure(devices: int, priority: jrp.Priority | None) -> str:
    mesh = jax.make_mesh((devices,), ("data",), (AxisType.Auto,))
    sharding = NamedSharding(mesh, PartitionSpec("data"))
    options = {"num_envs": WORK.envs, "priority": priority, "sharding": sharding}
    state = jrp.init(WORK.example(), WORK.capacity, **options)
    step = jax.device_put(jax.tree.map(lambda leaf: leaf[0], WORK.steps()(0)), sharding)

    def cycle(state: jrp.State, step: jrp.Step, key: jax.Array) -> tuple[jrp.State, jrp.Batch]:
        state = jrp.add(state, step)
        batch = jrp.sample(state, key, WORK.batch_size, WORK.view)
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
    jax.config.update("jax_num_cpu_devices", 8)
    print(
        "| Devices | MB a device | Bytes a step | With priorities: MB | Bytes |\n"
        + "|---" * 5
        + "|"
    )
    for devices in (n for n in (1, 2, 4, 8) if n <= jax.device_count()):
        print(f"| {devices} | {measure(devices, None)} | {measure(devices, jrp.Priority())} |")


if __name__ == "__main__":
    main()
