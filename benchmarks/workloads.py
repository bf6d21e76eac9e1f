"""What is timed: one cell for each feature, interface and size."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxreplay as jrp

EPISODE_LENGTH, GAMMA, BETA, THRESHOLD, COPIES = 200, 0.99, 0.4, 0.05, 16
_POOL = 8  # distinct steps an env; each one's next_obs is the obs of the one after it

OBSERVATIONS = {
    "17 floats": np.zeros(17, np.float32),
    "4 floats": np.zeros(4, np.float32),
    "376 floats": np.zeros(376, np.float32),
    "20 leaves": {f"sensor_{i}": np.zeros(1 + i % 4, np.float32) for i in range(20)},
    "84x84": np.zeros((84, 84), np.uint8),
    "64x64x3": np.zeros((64, 64, 3), np.uint8),
    "goals": {
        "observation": np.zeros(11, np.float32),
        "achieved_goal": np.zeros(3, np.float32),
        "desired_goal": np.zeros(3, np.float32),
    },
}


@dataclasses.dataclass(frozen=True)
class Workload:
    """A cycle adds `time` steps of each env to a full buffer, and draws one batch."""

    interface: Literal["scan", "vmap", "sharded", "one core", "python"] = "scan"
    envs: int = 64
    capacity: int = 2**20
    batch_size: int = 256
    obs: str = "17 floats"
    time: int = 1
    uneven: bool = False
    view: Any = dataclasses.field(default_factory=lambda: jrp.Transitions(gamma=GAMMA))
    prioritized: bool = False
    hindsight: bool = False
    returns: bool = False
    replace: bool = True
    whole_batch: bool = False
    """The learner takes all 21 leaves of our batch, and not only the six that peers give."""
    plain_peers: bool = False
    """Peers do only their plain add and sample, for features that they lack."""

    @property
    def for_peers(self) -> "Workload":
        if not self.plain_peers:
            return self
        return Workload(self.interface, self.envs, self.capacity, self.batch_size, self.obs)

    def example(self) -> jrp.Step:
        obs, false = OBSERVATIONS[self.obs], np.bool_(False)
        step = jrp.Step(obs, np.zeros(6, np.float32), np.float32(0), obs, false, false)
        return jax.tree.map(jnp.asarray, step)

    def steps(self) -> Callable[[Array], jrp.Step]:
        """Gives the `[time, envs]` steps of each cycle."""
        rng, example = np.random.default_rng(0), self.example()
        obs, action, reward = jax.tree.map(
            lambda x: rng.uniform(0, 255, (_POOL, self.envs, *x.shape)).astype(x.dtype),
            (example.obs, example.action, example.reward),
        )
        pool = obs, action, reward, jax.tree.map(lambda x: np.roll(x, -1, 0), obs)
        phase = rng.integers(0, EPISODE_LENGTH, self.envs, np.int32)

        def step_at(cycle: Array) -> jrp.Step:
            t = cycle * self.time + jnp.arange(self.time)
            age = (t[:, None] + phase) % (2 * EPISODE_LENGTH)
            fields = jax.tree.map(lambda x: jnp.asarray(x)[t % _POOL], pool)
            return jrp.Step(*fields, terminated=age == 0, truncated=age == EPISODE_LENGTH)

        return step_at


def _for_envs(name: str, *counts: int, **options: Any) -> dict[str, Workload]:
    return {f"{name}, {n} env{'s' * (n > 1)}": Workload(envs=n, **options) for n in counts}


_THREE_STEPS = jrp.Transitions(3, GAMMA)
_IMAGES: dict[str, Any] = {"envs": 8, "capacity": 50_000, "batch_size": 32}
_EVERYTHING: dict[str, Any] = {"prioritized": True, "hindsight": True, "plain_peers": True}

CELLS = {
    **_for_envs("plain", 1, 64, 1024, 4096),
    "plain, 10 envs, capacity 10^6": Workload(envs=10, capacity=10**6),
    "plain, 1000 envs, capacity 10^6": Workload(envs=1000, capacity=10**6),
    "plain, 8 envs, capacity 10^4": Workload(envs=8, capacity=10**4),
    "plain, capacity 10^7": Workload(capacity=10**7),
    "plain, uneven envs": Workload(uneven=True),
    "plain, whole batch": Workload(whole_batch=True),
    "plain, 4096 envs, batch 8192": Workload(envs=4096, batch_size=8192),
    **{f"batch {n}": Workload(batch_size=n) for n in (32, 4096, 32768)},
    "obs of 4 floats": Workload(obs="4 floats"),
    "obs of 376 floats": Workload(envs=16, capacity=200_000, obs="376 floats"),
    "obs of 20 leaves": Workload(obs="20 leaves"),
    **{f"obs of {size} pixels": Workload(obs=size, **_IMAGES) for size in ("84x84", "64x64x3")},
    **{f"extend by {n}": Workload(time=n) for n in (2, 100)},
    "items": Workload(view=jrp.Items()),
    "3 steps": Workload(view=_THREE_STEPS),
    "30 steps": Workload(view=jrp.Transitions(30, GAMMA)),
    "frame stacks": Workload(obs="84x84", view=jrp.Transitions(1, GAMMA, 4), **_IMAGES),
    "hindsight": Workload(obs="goals", hindsight=True),
    **_for_envs("prioritized", 1, 64, 1024, prioritized=True),
    "prioritized, capacity 10^7": Workload(prioritized=True, capacity=10**7),
    **_for_envs("sequences", 1, 64, 1024, batch_size=32, view=jrp.Sequences(64, "cross")),
    "sequences of 512, batch 4": Workload(batch_size=4, view=jrp.Sequences(512, "cross")),
    "sequences, pad": Workload(batch_size=32, view=jrp.Sequences(64)),
    "sequences, inside, stride 16": Workload(batch_size=32, view=jrp.Sequences(64, "inside", 16)),
    "sequences, prioritized": Workload(
        batch_size=32, view=jrp.Sequences(64, "cross"), prioritized=True
    ),
    "returns to go*": Workload(returns=True, plain_peers=True),
    "without replacement*": Workload(replace=False, plain_peers=True),
    "prioritized 3-step hindsight*": Workload(obs="goals", view=_THREE_STEPS, **_EVERYTHING),
    "the same with frame stacks*": Workload(
        obs="goals", view=jrp.Transitions(3, GAMMA, 4), **_EVERYTHING
    ),
    "vmap over 16 buffers": Workload("vmap", envs=4, capacity=100_000),
    "vmap, prioritized": Workload("vmap", envs=4, capacity=100_000, prioritized=True),
    "sharded": Workload("sharded"),
    **_for_envs("one core", 1, 64, 1024, interface="one core"),
    **_for_envs("pure calls from Python", 1, 64, interface="python"),
    "pure calls from Python, prioritized": Workload("python", prioritized=True),
}
