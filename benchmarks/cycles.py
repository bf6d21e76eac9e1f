"""Times add + sample beside flashbax. It needs an idle machine with 16 GB."""

import argparse
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flashbax
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from timing import Buffer, Timer, from_python, in_scan, print_table

import jaxreplay as jrp

EPISODE_LENGTH = 200
POOL = 8  # distinct steps an env; each one's next_obs is the obs of the one after it


@dataclasses.dataclass(frozen=True)
class Workload:
    envs: int = 64
    capacity: int = 2**20
    obs_shape: tuple[int, ...] = (17,)
    obs_dtype: str = "float32"
    batch_size: int = 256
    n_steps: int = 1
    uneven: bool = False
    copies: int | None = None
    python: bool = False
    cycles: int = 2000

    def example(self) -> jrp.Step:
        obs = jnp.zeros(self.obs_shape, self.obs_dtype)
        return jrp.Step(obs, jnp.zeros(6), jnp.zeros(()), obs, jnp.bool_(0), jnp.bool_(0))

    def steps(self) -> Callable[[Array], jrp.Step]:
        rng = np.random.default_rng(0)
        obs = rng.uniform(0, 255, (POOL, self.envs, *self.obs_shape)).astype(self.obs_dtype)
        action = rng.random((POOL, self.envs, 6), np.float32)
        pool = jax.device_put((obs, action, action[..., 0], np.roll(obs, -1, 0)))
        phase = jnp.asarray(rng.integers(0, EPISODE_LENGTH, self.envs))

        def step_at(t: Array) -> jrp.Step:
            age = (t + phase) % (2 * EPISODE_LENGTH)
            return jrp.Step(*(x[t % POOL] for x in pool), age == 0, age == EPISODE_LENGTH)

        return step_at

    def filled(self, buffer: Buffer) -> Buffer:
        def fill(state: Any) -> Any:
            adds = POOL * (self.capacity // self.envs // POOL + 1)
            if self.uneven:
                adds //= 2
            return jax.lax.fori_loop(0, adds, lambda t, s: buffer.add(s, buffer.step_at(t)), state)

        return buffer._replace(state=jax.jit(fill, donate_argnums=0)(buffer.state))

    def timer(self, buffer: Buffer) -> Timer:
        full = self.filled(buffer)
        if self.python:
            return from_python(full, self.cycles)
        return in_scan(full, self.cycles, self.copies)


def ours(work: Workload) -> Timer:
    view = jrp.Transitions(work.n_steps, gamma=0.99)
    # One env that never writes keeps the envs unevenly filled.
    mask = np.arange(work.envs) > 0 if work.uneven else None

    sample = functools.partial(jrp.sample, batch_size=work.batch_size, view=view)
    state = jrp.init(work.example(), work.capacity, num_envs=work.envs)
    add = functools.partial(jrp.add, mask=mask, donate=True)
    return work.timer(Buffer(state, add, sample, work.steps()))


def theirs(work: Workload) -> Timer:
    items = flashbax.make_item_buffer(work.capacity, 1, work.batch_size, add_batches=True)
    add, sample = jax.jit(items.add, donate_argnums=0), jax.jit(items.sample)
    state = jax.jit(items.init)(work.example())
    return work.timer(Buffer(state, add, sample, work.steps()))


BESIDE_FLASHBAX = {
    "1 env": Workload(envs=1),
    "64 envs": Workload(),
    "1024 envs": Workload(envs=1024),
    "capacity 1,000,000, 10 envs": Workload(envs=10, capacity=10**6),
    "capacity 3,000,000, 48 envs": Workload(envs=48, capacity=3 * 10**6),
    "capacity 1,000,000, 1000 envs": Workload(envs=1000, capacity=10**6),
    "capacity 10,000, 8 envs": Workload(envs=8, capacity=10**4),
    "envs unevenly filled": Workload(uneven=True),
    "batch 32": Workload(batch_size=32),
    "batch 4096": Workload(batch_size=4096, cycles=200),
    "obs float32[4]": Workload(obs_shape=(4,)),
    "obs float32[376], capacity 200,000": Workload(
        envs=16, capacity=200_000, obs_shape=(376,), cycles=400
    ),
    "obs uint8[84, 84], capacity 50,000, batch 32": Workload(
        envs=8, capacity=50_000, obs_shape=(84, 84), obs_dtype="uint8", batch_size=32, cycles=400
    ),
    "vmap over 16 buffers of 100,000, 4 envs": Workload(
        envs=4, capacity=100_000, copies=16, cycles=200
    ),
    "Python loop, 1 env": Workload(envs=1, python=True, cycles=400),
    "Python loop, 64 envs": Workload(python=True, cycles=400),
}

# Each is a change to a workload, timed beside that workload.
BESIDE_OURSELVES = {
    **{f"3 steps, {n} env(s)": (Workload(envs=n), {"n_steps": 3}) for n in (1, 64, 1024)},
    **{
        f"10x capacity, {n} env(s)": (Workload(envs=n), {"capacity": 10 * 2**20})
        for n in (1, 64, 1024)
    },
    "10x capacity, 3 steps, 64 envs": (Workload(n_steps=3), {"capacity": 10 * 2**20}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run the rows whose name starts with one of these")
    args = parser.parse_args()

    def wanted(rows: dict[str, Any]) -> list[tuple[str, Any]]:
        return [row for row in rows.items() if row[0].startswith(tuple(args.only or [""]))]

    print_table(
        ["Cycle", "flashbax", "jaxreplay", "Speed-up"],
        {name: (theirs(work), ours(work)) for name, work in wanted(BESIDE_FLASHBAX)},
    )
    print_table(
        ["Change", "With", "Without", "Time ratio"],
        {
            name: (ours(dataclasses.replace(work, **change)), ours(work))
            for name, (work, change) in wanted(BESIDE_OURSELVES)
        },
    )


if __name__ == "__main__":
    main()
