"""A workload: the sizes and features of a cycle, and the steps that it adds."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxreplay as jrp

EPISODE_LENGTH, GAMMA, BETA, THRESHOLD, COPIES = 200, 0.99, 0.4, 0.05, 16
POOL = 8  # distinct steps an env; each one's next_obs is the obs of the one after it


def floats(count: int) -> np.ndarray:
    return np.zeros(count, np.float32)


OBSERVATIONS = {
    **{f"{count} floats": floats(count) for count in (11, 17, 29, 31, 67, 376)},
    "20 leaves": {f"sensor_{i}": floats(1 + i % 4) for i in range(20)},
    "84x84": np.zeros((84, 84), np.uint8),
    "64x64x3": np.zeros((64, 64, 3), np.uint8),
    "84x84x3": np.zeros((84, 84, 3), np.uint8),
    "3x84x84": np.zeros((3, 84, 84), np.uint8),
    "goals": {"observation": floats(11), "achieved_goal": floats(3), "desired_goal": floats(3)},
    "Fetch": {"observation": floats(25), "achieved_goal": floats(3), "desired_goal": floats(3)},
}


class Fields(NamedTuple):
    """What a learner takes from a batch. The rest is None."""

    obs: Any = None
    action: Any = None
    reward: Any = None
    next_obs: Any = None
    terminated: Any = None
    truncated: Any = None
    discount: Any = None
    weight: Any = None


STEP_FIELDS = Fields._fields[:6]


@dataclasses.dataclass(frozen=True)
class Workload:
    """A cycle adds `time` steps of each env to a full buffer, and draws one batch."""

    interface: Literal["scan", "vmap", "sharded", "one core", "python"] = "scan"
    envs: int = 64
    capacity: int = 2**20
    batch_size: int = 256
    obs: str = "17 floats"
    actions: int | None = 6
    """The floats of an action, or None for one integer."""
    time: int = 1
    episode_length: int = EPISODE_LENGTH
    view: Any = dataclasses.field(default_factory=lambda: jrp.Transitions(gamma=GAMMA))
    prioritized: bool = False
    alpha: float = 0.6
    hindsight: bool = False
    goals: Literal["contrastive", "value and actor"] | None = None
    returns: bool = False
    fields: tuple[str, ...] = STEP_FIELDS
    """The fields of a step that the learner takes."""
    whole_batch: bool = False
    """The learner takes all the leaves of our batch, and not only those that peers give."""
    plain_peers: bool = False
    """Peers do only their plain add and sample, for features that they lack."""

    @property
    def for_peers(self) -> Workload:
        if not self.plain_peers:
            return self
        return Workload(self.interface, self.envs, self.capacity, self.batch_size, self.obs)

    @property
    def n_steps(self) -> int:
        return getattr(self.view, "n_steps", 1)

    @property
    def frame_stack(self) -> int | None:
        return getattr(self.view, "frame_stack", None)

    @property
    def has_pixels(self) -> bool:
        return jax.tree.leaves(OBSERVATIONS[self.obs])[0].dtype == np.uint8

    @functools.cached_property
    def used_names(self) -> tuple[str, ...]:
        return self.fields + ("discount",) * (self.n_steps > 1) + ("weight",) * self.prioritized

    def used(self, batch: Any) -> Fields:
        """The part of any library's batch that the learner takes."""
        return Fields(**{name: getattr(batch, name) for name in self.used_names})

    def tiny(self) -> Workload:
        """The same features, at a size that only shows that they run."""
        envs, view = min(self.envs, 2), self.view
        if isinstance(view, jrp.Sequences):
            view = dataclasses.replace(view, length=5, stride=min(view.stride, 2))
        sizes = {"capacity": 64 * envs, "batch_size": 4, "episode_length": 8}
        return dataclasses.replace(self, envs=envs, time=min(self.time, 2), view=view, **sizes)

    def example(self) -> jrp.Step:
        obs, false = OBSERVATIONS[self.obs], np.bool_(False)
        action = np.int32(0) if self.actions is None else floats(self.actions)
        return jax.tree.map(jnp.asarray, jrp.Step(obs, action, np.float32(0), obs, false, false))

    def pool(self) -> tuple[Any, ...]:
        """The `[POOL, envs]` obs, action, reward and next_obs that the steps go through."""
        rng, example = np.random.default_rng(0), self.example()
        obs, action, reward = jax.tree.map(
            lambda x: rng.uniform(0, 255, (POOL, self.envs, *x.shape)).astype(x.dtype),
            (example.obs, example.action, example.reward),
        )
        return obs, action, reward, jax.tree.map(lambda x: np.roll(x, -1, 0), obs)

    def flags(self, t: Any) -> tuple[Any, Any]:
        """Episodes end terminated and truncated in turn, at other times in each env."""
        phase = np.random.default_rng(1).integers(0, self.episode_length, self.envs, np.int32)
        age = (t[:, None] + phase) % (2 * self.episode_length)
        return age == 0, age == self.episode_length

    def steps(self) -> Callable[[Array], jrp.Step]:
        """Gives the `[time, envs]` steps of each cycle."""
        pool = self.pool()

        def step_at(cycle: Array) -> jrp.Step:
            t = cycle * self.time + jnp.arange(self.time)
            fields = jax.tree.map(lambda x: jnp.asarray(x)[t % POOL], pool)
            return jrp.Step(*fields, *self.flags(t))

        return step_at
