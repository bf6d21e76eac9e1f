"""Independent Q-learning with 3-step returns and a `terminated` flag per agent.

Each of three miners either digs one level deeper, at the risk of dying, or leaves with as much
gold as its depth. The episode goes on until all are gone. With one flag for all, a miner that is
gone still bootstraps from the last thing it saw, so its values are too high.
"""

import argparse
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jaxreplay as jrp
from jaxreplay.examples import mlp
from jaxreplay.examples.mlp import Network, Params

RISKS = np.array([0.05, 0.15, 0.3])  # of each miner, per level
MINERS, LEVELS = len(RISKS), 6
DIG, LEAVE = 0, 1
ENVS, STEPS, CAPACITY = 64, 6000, 100_000
BATCH_SIZE, HIDDEN = 256, 32
GAMMA = 0.95
# Exploring inside a 3-step window lowers its return, so it ends well before the run does.
exploration = optax.linear_schedule(1.0, 0.02, STEPS // 2)


def q_values(params: Params, depth: Array) -> Array:
    """The miners share a network, whose input says who is asking and from how deep."""
    return mlp.apply(params, jax.nn.one_hot(jnp.arange(MINERS) * LEVELS + depth, MINERS * LEVELS))


def exact_values() -> np.ndarray:
    """The optimal value of each level and miner."""
    values = np.zeros((LEVELS + 1, MINERS))
    for depth in reversed(range(LEVELS)):
        values[depth] = np.maximum(depth, GAMMA * (1 - RISKS) * values[depth + 1])
    return values[:-1]


def mine(key: Array, depth: Array, alive: Array, action: Array) -> jrp.Step:
    """Digging at the last level is fatal. A miner's flag stays set once it is gone."""
    is_safe = ~jax.random.bernoulli(key, RISKS, depth.shape) & (depth < LEVELS - 1)
    goes_on = alive & (action == DIG) & is_safe
    reward = jnp.where(alive & (action == LEAVE), depth, 0.0)
    truncated = jnp.zeros(depth.shape[:-1], bool)
    return jrp.Step(depth, action, reward, depth + goes_on, ~goes_on, truncated, {"alive": alive})


def learn(network: Network, batch: jrp.TransitionBatch) -> Network:
    next_value = q_values(network.target_params, batch.next_obs).max(-1)
    target = batch.reward + batch.discount * next_value  # each is [batch, miners]

    def loss(params: Params) -> Array:
        value = jnp.take_along_axis(q_values(params, batch.obs), batch.action[..., None], -1)
        return (batch.extras["alive"] * optax.squared_error(value[..., 0], target)).mean()

    return network.descend(loss).move_target(0.01)


@functools.partial(jax.jit, static_argnames="one_flag")
def train(key: Array, one_flag: bool) -> Array:
    """Gives the learned value of each level and miner."""

    def stored(step: jrp.Step) -> jrp.Step:
        return step.replace(terminated=step.terminated.all(-1)) if one_flag else step

    def act_and_learn(carry: tuple[Network, jrp.State, Array, Array], t: Array) -> tuple[Any, None]:
        network, buffer, depth, alive = carry
        keys = jax.random.split(jax.random.fold_in(loop_key, t), 5)
        explore_key, action_key, env_key, reset_key, sample_key = keys
        action = jnp.where(
            jax.random.bernoulli(explore_key, exploration(t), depth.shape),
            jax.random.randint(action_key, depth.shape, 0, 2),
            q_values(network.params, depth).argmax(-1),
        )
        step = mine(env_key, depth, alive, action)
        buffer = jrp.add(buffer, stored(step))
        batch = jrp.sample(buffer, sample_key, BATCH_SIZE, jrp.Transitions(3, gamma=GAMMA))
        ended = step.terminated.all(-1, keepdims=True)
        start = jax.random.randint(reset_key, depth.shape, 0, LEVELS)
        depth, alive = jnp.where(ended, start, step.next_obs), ended | ~step.terminated
        return (learn(network, batch), buffer, depth, alive), None

    network_key, loop_key = jax.random.split(key)
    depth, alive = jnp.zeros((ENVS, MINERS), int), jnp.ones((ENVS, MINERS), bool)
    example = stored(mine(key, depth[0], alive[0], jnp.full(MINERS, DIG)))
    buffer = jrp.init(example, CAPACITY, num_envs=ENVS)
    start = Network.init(network_key, MINERS * LEVELS, HIDDEN, 2), buffer, depth, alive
    (network, _, _, _), _ = jax.lax.scan(act_and_learn, start, jnp.arange(STEPS))
    return q_values(network.target_params, jnp.arange(LEVELS)[:, None]).max(-1)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument("--one-flag", action="store_true", help="store one flag for all miners")
    args = parser.parse_args(argv)

    learned, exact = np.asarray(train(jax.random.key(args.seed), args.one_flag)), exact_values()
    for miner, risk in enumerate(RISKS):
        print(
            f"risk {risk:.2f}: starts worth {learned[0, miner]:.2f} (exact: {exact[0, miner]:.2f})"
        )
    print(f"largest error of {exact.size} values: {np.abs(learned - exact).max():.2f}")


if __name__ == "__main__":
    main()
