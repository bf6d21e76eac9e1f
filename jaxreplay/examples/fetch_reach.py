"""DDPG with hindsight replay on Gymnasium-Robotics' FetchReach, recorded by a `Recorder`."""

import argparse
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jaxreplay as jrp
from jaxreplay._src.base.optional import require
from jaxreplay.examples import mlp
from jaxreplay.examples.mlp import Network, Params

UPDATES = 40  # after each episode
HIDDEN = 64
GAMMA = 0.98
RANDOM_ACTIONS = 0.3
NOISE = 0.2
EPISODES_PER_REPORT = 20
REPORTS = 10  # training stops after this many, solved or not
TEST_EPISODES = 100
SOLVED = 0.9
FEATURES, ACTIONS = 13, 4
HOME = np.array([1.34, 0.75, 0.53])  # where the gripper starts

Obs = dict[str, Any]


class Agent(NamedTuple):
    actor: Network
    critic: Network


def features(obs: Obs) -> Array:
    """The gripper, the goal, the fingers and the velocities, scaled from metres to about 1."""
    places = obs["achieved_goal"] - HOME, obs["desired_goal"] - HOME
    return 10 * jnp.concatenate([*places, obs["observation"][..., 3:]], -1)


@jax.jit
def policy(params: Params, obs: Obs) -> Array:
    return jnp.tanh(mlp.apply(params, features(obs)))


def value(params: Params, obs: Obs, action: Array) -> Array:
    return mlp.apply(params, jnp.concatenate([features(obs), action], -1))[:, 0]


@jax.jit
def learn(agent: Agent, batch: jrp.TransitionBatch) -> Agent:
    next_action = policy(agent.actor.target_params, batch.next_obs)
    next_value = value(agent.critic.target_params, batch.next_obs, next_action)
    target = jnp.clip(batch.reward + batch.discount * next_value, -1 / (1 - GAMMA), 0)

    def critic_loss(params: Params) -> Array:
        return optax.squared_error(value(params, batch.obs, batch.action), target).mean()

    def actor_loss(params: Params) -> Array:
        action = policy(params, batch.obs)
        return (action**2).mean() - value(agent.critic.params, batch.obs, action).mean()

    networks = agent.actor.descend(actor_loss), agent.critic.descend(critic_loss)
    return Agent(*(network.move_target(0.05 / UPDATES) for network in networks))


def explore(rng: np.random.Generator, params: Params, obs: Obs) -> np.ndarray:
    if rng.random() < RANDOM_ACTIONS:
        return rng.uniform(-1, 1, ACTIONS)
    return np.clip(rng.normal(policy(params, obs), NOISE), -1, 1)


def play(env: Any, act: Callable[[Obs], Any], seed: int) -> bool:
    """Plays one episode, and says whether it ends at the goal."""
    obs, info = env.reset(seed=seed)
    truncated = False
    while not truncated:
        obs, _, _, truncated, info = env.step(np.asarray(act(obs)))
    return bool(info["is_success"])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument("--no-hindsight", action="store_true", help="train plain DDPG")
    args = parser.parse_args(argv)

    require("gymnasium_robotics", extra="robotics")
    import gymnasium

    from jaxreplay.gymnasium import Recorder

    env = Recorder(gymnasium.make("FetchReach-v4"), capacity=100_000, seed=args.seed)
    test_env = gymnasium.make("FetchReach-v4")
    reward = jrp.goals.DistanceReward(test_env.get_wrapper_attr("distance_threshold"))
    hindsight = jrp.Hindsight(reward, probability=0 if args.no_hindsight else 0.8)
    batches = env.buffer.batches(256, jrp.Transitions(gamma=GAMMA), hindsight=hindsight)

    rng = np.random.default_rng(args.seed)
    actor_key, critic_key = jax.random.split(jax.random.key(args.seed))
    agent = Agent(
        Network.init(actor_key, FEATURES, HIDDEN, HIDDEN, ACTIONS),
        Network.init(critic_key, FEATURES + ACTIONS, HIDDEN, HIDDEN, 1),
    )
    for episode in range(1, REPORTS * EPISODES_PER_REPORT + 1):
        play(env, functools.partial(explore, rng, agent.actor.params), int(rng.integers(2**31)))
        for _ in range(UPDATES):
            agent = learn(agent, next(batches))
        if episode % EPISODES_PER_REPORT == 0:
            greedy = functools.partial(policy, agent.actor.params)
            rate = np.mean([play(test_env, greedy, seed) for seed in range(TEST_EPISODES)])
            print(f"{len(env.buffer):6,} steps  success rate {rate:.2f}", flush=True)
            if rate >= SOLVED:
                break


if __name__ == "__main__":
    main()
