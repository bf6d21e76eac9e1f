"""Q-learning on a corridor, with the envs, the buffer and each batch split over all devices."""

import argparse
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxreplay as jrp

CELLS, ENVS_PER_DEVICE, BATCH_PER_DEVICE, GAMMA = 8, 8, 32, 0.9


class Training(NamedTuple):
    q_values: Array
    buffer: jrp.State
    cell: Array


def walk(cell: Array, action: Array) -> jrp.Step:
    """Action 1 moves right and 0 left. Reaching the last cell pays 1 and ends the episode."""
    next_cell = jnp.maximum(cell + 2 * action - 1, 0)
    arrived = next_cell == CELLS - 1
    return jrp.Step(cell, action, arrived, next_cell, arrived, jnp.zeros_like(arrived))


def start(sharding: NamedSharding) -> Training:
    envs = ENVS_PER_DEVICE * sharding.num_devices
    example = walk(jnp.int32(0), jnp.int32(0))
    buffer = jrp.init(
        example, 1000 * envs, num_envs=envs, priority=jrp.Priority(), sharding=sharding
    )
    return Training(jnp.zeros((CELLS, 2)), buffer, jnp.zeros(envs, jnp.int32, device=sharding))


def train_step(training: Training, key: Array) -> tuple[Training, None]:
    """Nothing here mentions devices: JAX sums the gradient over the sharded batch."""
    q_values, buffer, cell = training
    act_key, sample_key = jax.random.split(key)
    step = walk(cell, jax.random.randint(act_key, cell.shape, 0, 2, jnp.int32))
    buffer = jrp.add(buffer, step)
    batch_size = BATCH_PER_DEVICE * len(cell) // ENVS_PER_DEVICE
    batch = jrp.sample(buffer, sample_key, batch_size, jrp.Transitions(gamma=GAMMA))
    target = batch.reward + batch.discount * q_values[batch.next_obs].max(-1)

    def loss(q_values: Array) -> tuple[Array, Array]:
        errors = q_values[batch.obs, batch.action] - target
        return (batch.weight * errors**2).sum() / batch.weight.sum(), errors

    gradient, errors = jax.grad(loss, has_aux=True)(q_values)
    buffer = jrp.update_priorities(buffer, batch.index, errors)
    return Training(
        q_values - gradient / 2, buffer, jnp.where(step.terminated, 0, step.next_obs)
    ), None


def train(training: Training, key: Array, steps: int) -> Training:
    def run(training: Training, key: Array) -> Training:
        return jax.lax.scan(train_step, training, jax.random.split(key, steps))[0]

    return jax.jit(run, donate_argnums=0)(training, key)


def over_all_devices() -> NamedSharding:
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Auto,))
    return NamedSharding(mesh, PartitionSpec("data"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--cpu-devices", type=int, default=4, help="used if there is no accelerator"
    )
    jax.config.update("jax_num_cpu_devices", parser.parse_args().cpu_devices)
    training = train(start(over_all_devices()), jax.random.key(0), steps=2000)
    print(training.buffer)
    value, exact = training.q_values[0].max(), GAMMA ** (CELLS - 2)
    print(f"value of the first cell: {value:.3f} (exact: {exact:.3f})")


if __name__ == "__main__":
    main()
