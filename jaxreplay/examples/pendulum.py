"""SAC on Gymnasium's Pendulum, from a Python loop. Acting can have a thread of its own."""

import argparse
import collections
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxreplay as jrp
from jaxreplay._src.base.optional import require
from jaxreplay.examples import mlp
from jaxreplay.examples.mlp import Network, Params

STEPS, WARM_UP = 10_000, 1000
MAX_LAG = 50  # how many steps an actor thread may fall behind the learner
HIDDEN, ENTROPY, TORQUE = 64, 0.2, 2.0
TEST_EPISODES = 50


class Agent(NamedTuple):
    actor: Network
    critics: list[Network]


@jax.jit
def policy(params: Params, obs: Array, noise: Array) -> tuple[Array, Array]:
    """The action for standard normal `noise`, and its log density up to a constant."""
    mean, log_std = jnp.split(mlp.apply(params, obs), 2, -1)
    log_std = log_std.clip(-5, 2)
    action = jnp.tanh(mean + jnp.exp(log_std) * noise)
    return TORQUE * action, (-(noise**2) / 2 - log_std - jnp.log(1 + 1e-6 - action**2)).sum(-1)


def value(params: Params, obs: Array, action: Array) -> Array:
    return mlp.apply(params, jnp.hstack([obs, action]))[:, 0]


def soft_value(actor: Params, critics: list[Params], obs: Array, noise: Array) -> Array:
    action, log_density = policy(actor, obs, noise)
    return jnp.minimum(*(value(critic, obs, action) for critic in critics)) - ENTROPY * log_density


@jax.jit
def learn(agent: Agent, batch: jrp.TransitionBatch, key: Array, update: int) -> Agent:
    noise = jax.random.normal(jax.random.fold_in(key, update), (2, *batch.action.shape))
    targets = [critic.target_params for critic in agent.critics]
    future = soft_value(agent.actor.params, targets, batch.next_obs, noise[0])
    target = batch.reward + batch.discount * future

    def critic_loss(params: Params) -> Array:
        return ((value(params, batch.obs, batch.action) - target) ** 2).mean()

    def actor_loss(params: Params) -> Array:
        return -soft_value(params, [c.params for c in critics], batch.obs, noise[1]).mean()

    critics = [critic.descend(critic_loss).move_target(0.01) for critic in agent.critics]
    return Agent(agent.actor.descend(actor_loss), critics)


def greedy_return(env: Any, params: Params, seed: int) -> float:
    (obs, _), total, truncated = env.reset(seed=seed), 0.0, False
    while not truncated:
        obs, reward, _, truncated, _ = env.step(np.asarray(policy(params, obs, 0.0)[0]))
        total += reward
    return total


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument("--actor-thread", action="store_true", help="act while the learner works")
    args = parser.parse_args(argv)

    gymnasium = require("gymnasium", extra="gymnasium")
    from jaxreplay.gymnasium import Recorder

    env = Recorder(gymnasium.make("Pendulum-v1"), capacity=100_000, seed=args.seed)
    key, actor_key, *critic_keys = jax.random.split(jax.random.key(args.seed), 4)
    critics = [Network.init(k, 4, HIDDEN, HIDDEN, 1) for k in critic_keys]
    agent = Agent(Network.init(actor_key, 3, HIDDEN, HIDDEN, 2), critics)
    rng, (obs, _) = np.random.default_rng(args.seed), env.reset(seed=args.seed)

    def act() -> None:
        nonlocal obs
        action, _ = policy(agent.actor.params, obs, rng.normal(size=1))
        obs, _, _, truncated, _ = env.step(np.asarray(action))
        if truncated:
            obs, _ = env.reset()

    for _ in range(WARM_UP):
        act()
    batches = env.buffer.batches(256, jrp.Transitions(gamma=0.99))
    acting: collections.deque[Future[None]] = collections.deque()
    with ThreadPoolExecutor(1) as thread:
        for update in range(STEPS):
            if args.actor_thread:
                acting.append(thread.submit(act))
                if len(acting) > MAX_LAG:
                    acting.popleft().result()
            else:
                act()
            agent = learn(agent, next(batches), key, update)

    test_env = gymnasium.make("Pendulum-v1")
    returns = [greedy_return(test_env, agent.actor.params, seed) for seed in range(TEST_EPISODES)]
    print(f"{len(env.buffer):,} steps  mean return {np.mean(returns):.0f}")


if __name__ == "__main__":
    main()
