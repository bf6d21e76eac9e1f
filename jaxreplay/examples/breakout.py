"""Records ALE's Breakout one frame per step, and checks drawn stacks against what the actor saw."""

import argparse
import hashlib

import jax
import numpy as np

import jaxreplay as jrp
from jaxreplay._src.base.optional import require

ENVS = 4
STEPS = 10_000  # per env: more than fit, so that old steps are evicted
CAPACITY = 25_000
BATCHES, BATCH_SIZE = 40, 256
VIEW = jrp.Transitions(frame_stack=4, padding="zeros")


def digest(obs: np.ndarray, next_obs: np.ndarray) -> bytes:
    return hashlib.sha256(obs.tobytes() + next_obs.tobytes()).digest()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    args = parser.parse_args(argv)

    atari = require("ale_py.vector_env", extra="atari").AtariVectorEnv("breakout", ENVS)
    from jaxreplay.gymnasium import Recorder

    # Random episodes average over 100 steps, so declaring 100 saves memory and evicts none early.
    env = Recorder(atari, CAPACITY, frame_axis=0, mean_episode_length=100, seed=args.seed)
    atari.action_space.seed(args.seed)
    seen: list[list[bytes]] = [[] for _ in range(ENVS)]
    obs, ended = env.reset(seed=args.seed)[0], np.zeros(ENVS, bool)
    for _ in range(STEPS):
        next_obs, _, terminated, truncated, _ = env.step(atari.action_space.sample())
        for i in np.flatnonzero(~ended):
            seen[i].append(digest(obs[i], next_obs[i]))
        obs, ended = next_obs, terminated | truncated
    atari.close()

    equal = 0
    for _ in range(BATCHES):
        batch = jax.device_get(env.buffer.sample(BATCH_SIZE, VIEW))
        rows = zip(batch.index.env, batch.index.serial, batch.obs, batch.next_obs, strict=True)
        equal += sum(seen[i][serial - 1] == digest(*stacks) for i, serial, *stacks in rows)

    held, drawn, megabytes = len(env.buffer), BATCHES * BATCH_SIZE, env.buffer.nbytes / 1e6
    print(f"{held:,} of {sum(map(len, seen)):,} transitions held in {megabytes:,.0f} MB")
    print(f"as pairs of stacks they would take {held * 2 * obs[0].nbytes / 1e6:,.0f} MB")
    print(f"{equal:,} of {drawn:,} drawn pairs of stacks equal what the actor saw")
    if equal < drawn:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
