"""Recurrent Q-learning from stored states (Kapturowski et al., 2019) on a memory task.

An episode's first observation shows a cue. Its last action earns 1 if it repeats the cue, and -1
if not. Training sequences are shorter than an episode, so none holds both the cue and the reward:
the cue reaches the learner only through the recurrent state that is stored with each step.
"""

import argparse
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

import jaxreplay as jrp
from jaxreplay.examples import mlp
from jaxreplay.examples.mlp import Network, Params

EPISODE_LENGTH = 12
VIEW = jrp.Sequences(8)
ENVS, STEPS, CAPACITY = 16, 4000, 10_000
BATCH_SIZE, HIDDEN, MEMORY = 32, 64, 16
FEATURES, ACTIONS = 3, 2
EXPLORATION, GAMMA = 0.2, 0.95
TEST_EPISODES = 1024


class Actor(NamedTuple):
    time: Array
    cue: Array
    memory: Array


def reset(key: Array, envs: int) -> Actor:
    cue = jax.random.randint(key, (envs,), 0, ACTIONS)
    return Actor(jnp.zeros(envs, int), cue, jnp.zeros((envs, MEMORY)))


def observe(time: Array, cue: Array) -> Array:
    shown = jnp.where(time == 0, 2 * cue - 1, 0)
    return jnp.stack([shown, time / EPISODE_LENGTH, time == EPISODE_LENGTH - 1], -1)


def cell(params: Params, memory: Array, obs: Array, recurrent: bool) -> tuple[Array, Array]:
    """One step of a gated recurrent network: the next memory, and the Q-values."""
    outputs = mlp.apply(params, jnp.concatenate([obs, recurrent * memory], -1))
    gate, candidate, q_values = jnp.split(outputs, [MEMORY, 2 * MEMORY], -1)
    # The offset starts the gates nearly shut, so that an untrained network forgets slowly.
    return memory + jax.nn.sigmoid(gate - 2) * (jnp.tanh(candidate) - memory), q_values


def act(
    params: Params, actor: Actor, key: Array, exploration: float, recurrent: bool
) -> tuple[Actor, jrp.Step]:
    """One step of each env, with the memory from before it in `extras`."""
    explore_key, action_key, reset_key = jax.random.split(key, 3)
    time, cue, memory = actor
    obs = observe(time, cue)
    next_memory, q_values = cell(params, memory, obs, recurrent)
    action = jnp.where(
        jax.random.bernoulli(explore_key, exploration, cue.shape),
        jax.random.randint(action_key, cue.shape, 0, ACTIONS),
        q_values.argmax(-1),
    )
    ended = time == EPISODE_LENGTH - 1
    reward = ended * jnp.where(action == cue, 1.0, -1.0)
    next_obs, truncated = observe(time + 1, cue), jnp.zeros_like(ended)
    step = jrp.Step(obs, action, reward, next_obs, ended, truncated, {"memory": memory})
    going_on = Actor(time + 1, cue, next_memory)
    # All envs end together.
    return jax.lax.cond(ended[0], lambda: reset(reset_key, len(cue)), lambda: going_on), step


def learn(
    network: Network, buffer: jrp.State, key: Array, recurrent: bool
) -> tuple[Network, jrp.State]:
    batch = jrp.sample(buffer, key, BATCH_SIZE, VIEW)
    steps = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), batch.timesteps)  # time first, for scan

    def unroll(params: Params) -> tuple[Array, Array]:
        """The memory after each step, and each step's Q-values."""

        def advance(memory: Array, obs: Array) -> tuple[Array, tuple[Array, Array]]:
            memory, q_values = cell(params, memory, obs, recurrent)
            return memory, (memory, q_values)

        return jax.lax.scan(advance, steps.extras["memory"][0], steps.obs)[1]

    memories, _ = unroll(network.params)
    _, next_q_values = cell(network.target_params, memories, steps.next_obs, recurrent)
    target = steps.reward + GAMMA * ~steps.terminated * next_q_values.max(-1)

    def loss(params: Params) -> Array:
        value = jnp.take_along_axis(unroll(params)[1], steps.action[..., None], -1)
        return optax.squared_error(value[..., 0], target).mean(where=steps.mask)

    # The memory after one step replaces the one stored with the next, which older weights made.
    buffer = jrp.update_extras(buffer, steps.step_index[1:], {"memory": memories[:-1]})
    return network.descend(loss).move_target(0.02), buffer


@functools.partial(jax.jit, static_argnames="recurrent")
def train(key: Array, recurrent: bool) -> Params:
    def act_and_learn(carry: tuple[Network, jrp.State, Actor], key: Array) -> tuple[Any, None]:
        network, buffer, actor = carry
        act_key, sample_key = jax.random.split(key)
        actor, step = act(network.params, actor, act_key, EXPLORATION, recurrent)
        network, buffer = learn(network, jrp.add(buffer, step), sample_key, recurrent)
        return (network, buffer, actor), None

    network_key, reset_key, loop_key = jax.random.split(key, 3)
    network = Network.init(network_key, FEATURES + MEMORY, HIDDEN, 2 * MEMORY + ACTIONS)
    obs = jnp.zeros(FEATURES)
    example = jrp.Step(obs, 0, 0.0, obs, False, False, {"memory": jnp.zeros(MEMORY)})
    start = network, jrp.init(example, CAPACITY, num_envs=ENVS), reset(reset_key, ENVS)
    (network, _, _), _ = jax.lax.scan(act_and_learn, start, jax.random.split(loop_key, STEPS))
    return network.params


@functools.partial(jax.jit, static_argnames="recurrent")
def success_rate(params: Params, key: Array, recurrent: bool) -> Array:
    """The share of fresh episodes in which the greedy policy repeats the cue."""
    greedy = functools.partial(act, params, exploration=0.0, recurrent=recurrent)
    keys = jax.random.split(key, 1 + EPISODE_LENGTH)
    _, steps = jax.lax.scan(greedy, reset(keys[0], TEST_EPISODES), keys[1:])
    return (steps.reward[-1] > 0).mean()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument("--no-memory", action="store_true", help="hide the recurrent state")
    args = parser.parse_args(argv)

    train_key, test_key = jax.random.split(jax.random.key(args.seed))
    params = train(train_key, not args.no_memory)
    rate = success_rate(params, test_key, not args.no_memory)
    print(f"recalls the cue in {rate:.0%} of {TEST_EPISODES:,} episodes")


if __name__ == "__main__":
    main()
