"""DQN with hindsight replay on bit flipping (Andrychowicz et al., 2017).

The agent flips one of n bits per step, and has n steps to match a random goal. Each step that does
not reach it costs 1, so beyond a dozen bits all rewards are alike unless goals are relabeled.
"""

import argparse
import functools
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

import jaxreplay as jrp
from jaxreplay.examples import mlp
from jaxreplay.examples.mlp import Network, Params

ENVS = 64
UPDATES = 40  # after each round, which is one episode per env
BATCH_SIZE = 128
HIDDEN = 256
EXPLORATION = 0.2
GAMMA = 0.98
TARGET_RATE = 0.2  # how far the target network moves after each round
VIEW = jrp.Transitions(gamma=GAMMA)
ROUNDS_PER_REPORT = 25
REPORTS_PER_BIT = 2  # training stops after this many, solved or not
TEST_EPISODES = 1024
SOLVED = 0.97

Obs = dict[str, Array]


class Training(NamedTuple):
    network: Network
    buffer: jrp.State


def reached(achieved: Array, goal: Array, step: jrp.Step | None = None) -> Array:
    return (achieved == goal).all(-1)


def reward(achieved: Array, goal: Array, step: jrp.Step | None = None) -> Array:
    return jnp.where(reached(achieved, goal), 0.0, -1.0)


def q_values(params: Params, obs: Obs) -> Array:
    inputs = jnp.concatenate([obs["achieved_goal"], obs["desired_goal"]], -1)
    return mlp.apply(params, jnp.where(inputs, 1.0, -1.0))


def reset(key: Array, shape: tuple[int, ...]) -> Obs:
    state, goal = jax.random.bernoulli(key, 0.5, (2, *shape))
    return {"achieved_goal": state, "desired_goal": goal}


def flip(obs: Obs, action: Array, timed_out: Array) -> jrp.Step:
    goal = obs["desired_goal"]
    state = obs["achieved_goal"] ^ jax.nn.one_hot(action, goal.shape[-1], dtype=bool)
    next_obs = {"achieved_goal": state, "desired_goal": goal}
    truncated = jnp.broadcast_to(timed_out, action.shape)
    return jrp.Step(obs, action, reward(state, goal), next_obs, reached(state, goal), truncated)


def collect(buffer: jrp.State, params: Params, key: Array, bits: int) -> jrp.State:
    """Plays one episode in each env. An env that finishes early is masked out."""

    def act(carry: tuple[jrp.State, Obs, Array], t: Array) -> tuple[Any, None]:
        buffer, obs, running = carry
        explore_key, action_key = jax.random.split(jax.random.fold_in(act_key, t))
        action = jnp.where(
            jax.random.bernoulli(explore_key, EXPLORATION, (ENVS,)),
            jax.random.randint(action_key, (ENVS,), 0, bits),
            q_values(params, obs).argmax(-1),
        )
        step = flip(obs, action, timed_out=t == bits - 1)
        return (
            jrp.add(buffer, step, mask=running),
            step.next_obs,
            running & ~step.terminated,
        ), None

    reset_key, act_key = jax.random.split(key)
    start = buffer, reset(reset_key, (ENVS, bits)), jnp.ones(ENVS, bool)
    (buffer, _, _), _ = jax.lax.scan(act, start, jnp.arange(bits))
    return buffer


def learn(network: Network, batch: jrp.TransitionBatch) -> tuple[Network, None]:
    next_value = q_values(network.target_params, batch.next_obs).max(-1)
    target = jnp.clip(batch.reward + batch.discount * next_value, -1 / (1 - GAMMA), 0)

    def loss(params: Params) -> Array:
        value = jnp.take_along_axis(q_values(params, batch.obs), batch.action[:, None], -1)
        return optax.squared_error(value[:, 0], target).mean()

    return network.descend(loss), None


@functools.partial(jax.jit, static_argnames=("bits", "hindsight"), donate_argnames="training")
def train(training: Training, key: Array, bits: int, hindsight: bool) -> Training:
    new_goals = jrp.Hindsight(reward, reached) if hindsight else None

    def one_round(training: Training, key: Array) -> tuple[Training, None]:
        play_key, sample_key = jax.random.split(key)
        buffer = collect(training.buffer, training.network.params, play_key, bits)
        batches = jrp.sample(buffer, sample_key, (UPDATES, BATCH_SIZE), VIEW, hindsight=new_goals)
        network, _ = jax.lax.scan(learn, training.network, batches)
        return Training(network.move_target(TARGET_RATE), buffer), None

    return jax.lax.scan(one_round, training, jax.random.split(key, ROUNDS_PER_REPORT))[0]


@functools.partial(jax.jit, static_argnames="bits")
def success_rate(params: Params, key: Array, bits: int) -> Array:
    """The share of fresh episodes that the greedy policy solves."""

    def act(obs: Obs, _: None) -> tuple[Obs, Array]:
        step = flip(obs, q_values(params, obs).argmax(-1), timed_out=jnp.bool_(False))
        return step.next_obs, step.terminated

    _, solved = jax.lax.scan(act, reset(key, (TEST_EPISODES, bits)), length=bits)
    return solved.any(0).mean()


def start(key: Array, bits: int) -> Training:
    example = flip(reset(key, (bits,)), jnp.asarray(0), timed_out=jnp.bool_(False))
    buffer = jrp.init(example, capacity=1_000_000, num_envs=ENVS)
    return Training(Network.init(key, 2 * bits, HIDDEN, bits), buffer)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bits", type=int, default=20, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument("--no-hindsight", action="store_true", help="train plain DQN")
    args = parser.parse_args(argv)
    if args.bits < 2:
        parser.error(f"--bits must be at least 2, got {args.bits}")

    started = time.perf_counter()
    start_key, key = jax.random.split(jax.random.key(args.seed))
    training = start(start_key, args.bits)
    for report in range(1, REPORTS_PER_BIT * args.bits + 1):
        train_key, test_key, key = jax.random.split(key, 3)
        training = train(training, train_key, args.bits, not args.no_hindsight)
        rate = float(success_rate(training.network.params, test_key, args.bits))
        episodes, seconds = report * ROUNDS_PER_REPORT * ENVS, time.perf_counter() - started
        print(f"{episodes:7,} episodes {seconds:6.1f} s  solves {rate:4.0%}", flush=True)
        if rate >= SOLVED:
            break
    print(
        f"{args.bits} bits: success rate {rate:.2f} after {episodes:,} episodes in {seconds:.1f} s"
    )


if __name__ == "__main__":
    main()
