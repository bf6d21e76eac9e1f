"""Double DQN with 3-step returns on gymnax's CartPole: one program, vmapped over seeds."""

import argparse
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

import jaxreplay as jrp
from jaxreplay._src.base.optional import require
from jaxreplay.adapters import from_gymnax
from jaxreplay.examples import mlp
from jaxreplay.examples.mlp import Network, Params

STEPS = 100_000
BATCH_SIZE = 64
HIDDEN = 64
TEST_EPISODES = 100
VIEW = jrp.Transitions(n_steps=3, gamma=0.99)
exploration = optax.linear_schedule(1.0, 0.05, STEPS // 4)


def value_of(params: Params, obs: Array, action: Array) -> Array:
    return jnp.take_along_axis(mlp.apply(params, obs), action[:, None], -1)[:, 0]


def learn(network: Network, batch: jrp.TransitionBatch) -> Network:
    next_action = mlp.apply(network.params, batch.next_obs).argmax(-1)
    next_value = value_of(network.target_params, batch.next_obs, next_action)
    target = batch.reward + batch.discount * next_value

    def loss(params: Params) -> Array:
        return optax.squared_error(value_of(params, batch.obs, batch.action), target).mean()

    return network.descend(loss).move_target(0.005)


def train(env: Any, key: Array) -> Params:
    def act_and_learn(carry: tuple[Network, jrp.State, Array, Any], t: Array) -> tuple[Any, None]:
        network, buffer, obs, env_state = carry
        explore_key, action_key, env_key, sample_key = jax.random.split(
            jax.random.fold_in(loop_key, t), 4
        )
        action = jnp.where(
            jax.random.bernoulli(explore_key, exploration(t)),
            env.action_space().sample(action_key),
            mlp.apply(network.params, obs).argmax(),
        )
        result = env.step(env_key, env_state, action)
        buffer = jrp.add(buffer, from_gymnax(obs, action, result))
        network = learn(network, jrp.sample(buffer, sample_key, BATCH_SIZE, VIEW))
        obs, env_state, *_ = result
        return (network, buffer, obs, env_state), None

    network_key, reset_key, loop_key = jax.random.split(key, 3)
    obs, env_state = env.reset(reset_key)
    network = Network.init(network_key, obs.size, HIDDEN, HIDDEN, env.num_actions)
    buffer = jrp.init(jrp.Step(obs, 0, 0.0, obs, False, False), capacity=STEPS)
    start = network, buffer, obs, env_state
    (network, _, _, _), _ = jax.lax.scan(act_and_learn, start, jnp.arange(STEPS))
    return network.target_params


def greedy_return(env: Any, params: Params, key: Array) -> Array:
    def act(carry: tuple[Array, Any, Array], key: Array) -> tuple[Any, Array]:
        obs, env_state, running = carry
        action = mlp.apply(params, obs).argmax()
        obs, env_state, reward, terminated, _, _ = env.step(key, env_state, action)
        return (obs, env_state, running & ~terminated), jnp.where(running, reward, 0)

    keys = jax.random.split(key, 1 + env.default_params.max_steps_in_episode)
    obs, env_state = env.reset(keys[0])
    return jax.lax.scan(act, (obs, env_state, jnp.bool_(True)), keys[1:])[1].sum()


def run(env: Any, seed: Array) -> Array:
    """Trains one agent, and gives its mean return."""
    train_key, test_key = jax.random.split(jax.random.key(seed))
    test = functools.partial(greedy_return, env, train(env, train_key))
    return jax.vmap(test)(jax.random.split(test_key, TEST_EPISODES)).mean()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=8, help="default: %(default)s")
    args = parser.parse_args(argv)
    if args.seeds < 1:
        parser.error(f"--seeds must be at least 1, got {args.seeds}")

    env, _ = require("gymnax", extra="gymnax").make("CartPole-v1")
    print(f"Training {args.seeds} agents for {STEPS:,} steps each", flush=True)
    returns = jax.jit(jax.vmap(functools.partial(run, env)))(jnp.arange(args.seeds))
    for seed, mean_return in enumerate(returns):
        print(f"seed {seed}: return {mean_return:.0f}")
    print(f"mean return {returns.mean():.0f}, median {jnp.median(returns):.0f}")


if __name__ == "__main__":
    main()
