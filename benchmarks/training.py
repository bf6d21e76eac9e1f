"""Whole DQN and SAC training loops on flashbax and on jaxreplay, in env steps a second."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import command
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax_peers import flashbax_buffers
from ours import buffer_for
from timing import Buffer, Contender, at_a_time, filled, race, repeat
from workloads import EPISODE_LENGTH, GAMMA, Workload

import jaxreplay as jrp
from jaxreplay.examples import mlp
from jaxreplay.examples.mlp import Network, Params

OBS, ACTIONS, ENTROPY = 17, 6, 0.2


class Agent(NamedTuple):
    networks: Any
    act: Callable[[Any, Array, Array], Array]
    learn: Callable[[Any, Any, Array, Array], tuple[Any, Array]]
    """From the networks, a batch, its weights and a key to new networks and TD errors."""


def dqn(key: Array, hidden: int) -> Agent:
    def act(network: Network, obs: Array, key: Array) -> Array:
        return jax.nn.one_hot(jax.random.categorical(key, mlp.apply(network.params, obs)), ACTIONS)

    def learn(network: Network, batch: Any, weight: Array, _: Array) -> tuple[Network, Array]:
        value = mlp.apply(network.target_params, batch.next_obs).max(-1)
        target = batch.reward + GAMMA * ~batch.terminated * value

        def errors(params: Params) -> Array:
            return (mlp.apply(params, batch.obs) * batch.action).sum(-1) - target

        learned = network.descend(lambda params: (weight * errors(params) ** 2).mean())
        return learned.move_target(0.005), errors(network.params)

    return Agent(Network.init(key, OBS, hidden, hidden, ACTIONS), act, learn)


def sac(key: Array, hidden: int) -> Agent:
    def policy(params: Params, obs: Array, key: Array) -> tuple[Array, Array]:
        mean, log_std = jnp.split(mlp.apply(params, obs), 2, -1)
        log_std, noise = log_std.clip(-5, 2), jax.random.normal(key, mean.shape)
        action = jnp.tanh(mean + jnp.exp(log_std) * noise)
        return action, (-(noise**2) / 2 - log_std - jnp.log(1 + 1e-6 - action**2)).sum(-1)

    def q(params: Params, obs: Array, action: Array) -> Array:
        return mlp.apply(params, jnp.hstack([obs, action]))[:, 0]

    def soft_value(actor: Params, critics: list[Params], obs: Array, key: Array) -> Array:
        action, log_chance = policy(actor, obs, key)
        return jnp.minimum(*(q(critic, obs, action) for critic in critics)) - ENTROPY * log_chance

    def learn(networks: Any, batch: Any, weight: Array, key: Array) -> tuple[Any, Array]:
        (actor, *critics), keys = networks, jax.random.split(key)
        value = soft_value(
            actor.params, [c.target_params for c in critics], batch.next_obs, keys[0]
        )
        target = batch.reward + GAMMA * ~batch.terminated * value

        def loss(params: Params) -> Array:
            return (weight * (q(params, batch.obs, batch.action) - target) ** 2).mean()

        critics = [critic.descend(loss).move_target(0.005) for critic in critics]
        learned = [critic.params for critic in critics]
        actor = actor.descend(lambda p: -soft_value(p, learned, batch.obs, keys[1]).mean())
        return [actor, *critics], target

    sizes = [(OBS, 2 * ACTIONS), (OBS + ACTIONS, 1), (OBS + ACTIONS, 1)]
    keys = jax.random.split(key, 3)
    networks = [
        Network.init(k, a, hidden, hidden, b) for k, (a, b) in zip(keys, sizes, strict=True)
    ]
    return Agent(networks, lambda nets, obs, key: policy(nets[0].params, obs, key)[0], learn)


def training_loop(work: Workload, agent: Agent, buffer: Buffer) -> Contender:
    """One env step and one gradient step a cycle, on a linear system that costs little."""
    push = jnp.asarray(np.random.default_rng(0).normal(0, 0.1, (ACTIONS, OBS)), jnp.float32)

    def cycle(t: Array, carry: Any) -> Any:
        networks, state, obs, key = carry
        key, act_key, sample_key, learn_key = jax.random.split(key, 4)
        action = agent.act(networks, obs, act_key)
        next_obs, done = (
            0.9 * obs + action @ push,
            jnp.full(work.envs, (t + 1) % EPISODE_LENGTH == 0),
        )
        step = jrp.Step(obs, action, -(next_obs**2).mean(-1), next_obs, done, jnp.zeros_like(done))
        state = buffer.add(state, jax.tree.map(lambda leaf: leaf[None], step))
        batch = buffer.sample(state, sample_key)
        weight = getattr(batch, "weight", 1.0)
        if hasattr(batch, "probabilities"):
            weight = (batch.probabilities.min() / batch.probabilities) ** 0.4
        networks, errors = agent.learn(
            networks, getattr(batch, "experience", batch), weight, learn_key
        )
        if buffer.update:
            state = buffer.update(state, batch, jnp.abs(errors) + 1e-6)
        return networks, state, jnp.where(done[:, None], 1.0, next_obs), key

    state, networks = filled(work, buffer.state, buffer.add), jax.tree.map(jnp.copy, agent.networks)
    carry = networks, state, jnp.ones((work.envs, OBS)), jax.random.key(0)
    loop = jax.jit(lambda carry, cycles: repeat(cycle, cycles, carry), donate_argnums=0)

    def run(cycles: int) -> float:
        nonlocal carry
        started = time.perf_counter()
        carry = jax.block_until_ready(loop(carry, cycles))
        return time.perf_counter() - started

    return Contender(run, megabytes=0, at_a_time=at_a_time())


def main() -> None:
    args = command.parse(command.parser(__doc__, rounds=41))
    key, uniform = jax.random.key(0), Workload(envs=16, capacity=10**6)
    print(f"JAX {jax.__version__}\n\n| Loop | flashbax | jaxreplay | Speed-up |\n|---|---|---|---|")
    loops = [
        ("DQN, 2 x 64 units", dqn(key, 64), uniform),
        ("DQN, prioritized", dqn(key, 64), dataclasses.replace(uniform, prioritized=True)),
        ("SAC, 2 x 64 units", sac(key, 64), uniform),
        ("SAC, 2 x 256 units", sac(key, 256), uniform),
    ]
    for name, agent, sizes in loops[1:3] if args.tiny else loops:
        work = sizes.tiny() if args.tiny else sizes
        buffers = {"ours": buffer_for(work), **dict(flashbax_buffers(work))}
        times = race(
            {who: training_loop(work, agent, b) for who, b in buffers.items()}, args.rounds
        )
        ours, theirs = times.pop("ours"), min(times.values(), key=np.median)
        rates = " | ".join(f"{work.envs * 1e6 / np.median(t):,.0f}" for t in (theirs, ours))
        print(f"| {name} | {rates} | {np.median(theirs / ours):.2f} |", flush=True)


if __name__ == "__main__":
    main()
