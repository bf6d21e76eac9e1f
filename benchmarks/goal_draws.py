"""JaxGCRL's and OGBench's goal draws, in jaxreplay and in NumPy."""

from typing import Any

import jax
import numpy as np
from host_peers import HostBuffer
from jax import Array
from workloads import GAMMA, Workload

import jaxreplay as jrp
from jaxreplay import goals

_POSITION = 2  # JaxGCRL's goal is the first floats of an observation
_CURRENT, _AHEAD, _RANDOM = 0.2, 0.5, 0.3  # the shares of OGBench's value goals
_VALUE_GOALS = goals.Mix(
    [(_CURRENT, goals.Current()), (_AHEAD, goals.Geometric(GAMMA)), (_RANDOM, goals.Random())]
)


def with_goals(work: Workload, state: jrp.State, key: Array) -> tuple[Array, ...]:
    """The arrays that the algorithm's losses take."""
    keys = jax.random.split(key, 3)
    batch = jrp.sample(state, keys[0], work.batch_size)
    if work.goals == "contrastive":
        future = jrp.sample_goals(
            state, keys[1], batch.index, goals.Geometric(GAMMA, "renormalize")
        )
        return batch.obs, batch.action, future.obs[:, :_POSITION]
    value = jrp.sample_goals(state, keys[1], batch.index, _VALUE_GOALS)
    actor = jrp.sample_goals(state, keys[2], batch.index, goals.Future())
    success = value.same_episode & (value.offset == 0)
    return batch.obs, batch.action, batch.next_obs, value.obs, actor.obs, success - 1.0, ~success


class _Ring:
    """A full ring of `[time, envs]` steps, flattened, that knows how far each episode goes."""

    def __init__(self, work: Workload, example: jrp.Step, next_floats: int) -> None:
        self.envs, self.size = work.envs, work.capacity // work.envs * work.envs
        self.obs, self.action, self.next_obs = (
            np.zeros((self.size, width), np.float32)
            for width in (len(example.obs), len(example.action), next_floats)
        )
        self.episode = np.zeros(self.size, np.int32)
        # For each episode, the row of its newest step. No env holds more episodes than steps.
        self.last_row = np.zeros(self.size, np.int32)
        self.open_episode = np.arange(self.envs, dtype=np.int32)
        self.head, self.rng = 0, np.random.default_rng(0)

    def extend(self, steps: jrp.Step) -> None:
        ends = steps.terminated | steps.truncated
        episode = (self.open_episode + (ends.cumsum(0) - ends) * self.envs) % self.size
        self.open_episode = (episode[-1] + ends[-1] * self.envs) % self.size
        rows = np.arange(self.head, self.head + ends.size).reshape(ends.shape) % self.size
        self.head = (self.head + ends.size) % self.size
        self.obs[rows], self.action[rows], self.episode[rows] = steps.obs, steps.action, episode
        self.next_obs[rows] = steps.next_obs[..., : self.next_obs.shape[1]]
        ends[-1] = True
        self.last_row[episode[ends]] = rows[ends]

    def draw(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Uniform rows, and how many observations follow each in its episode."""
        rows = self.rng.integers(self.size, size=count, dtype=np.int32)
        distance = self.last_row.take(self.episode.take(rows)) - rows
        return rows, (distance + (distance < 0) * np.int32(self.size)) // self.envs + 1

    def ahead(self, rows: np.ndarray, skipped: np.ndarray) -> np.ndarray:
        rows = rows + skipped.astype(np.int32) * self.envs
        return rows - (rows >= self.size) * np.int32(self.size)

    def contrastive(self, count: int) -> tuple[np.ndarray, ...]:
        (rows, left), rate = self.draw(count), np.float32(np.log(GAMMA))
        # The inverse of the distribution function of a geometric that stops at the episode's end.
        mass = self.rng.random(count, np.float32) * np.expm1(rate * left.astype(np.float32))
        skipped = np.minimum((np.log1p(mass) / rate).astype(np.int32), left - 1)
        goal = self.next_obs.take(self.ahead(rows, skipped), 0)
        return self.obs.take(rows, 0), self.action.take(rows, 0), goal

    def value_and_actor(self, count: int) -> tuple[np.ndarray, ...]:
        rows, left = self.draw(count)
        kind, delay, share, anywhere = self.rng.random((4, count))
        near = self.ahead(rows, np.minimum(np.log1p(-delay) / np.log(GAMMA), left - 1))
        far = (anywhere * self.size).astype(np.int32)
        obs, success = self.obs.take(rows, 0), kind < _CURRENT
        value = self.next_obs.take(np.where(kind < _CURRENT + _AHEAD, near, far), 0)
        value[success] = obs[success]
        actor = self.next_obs.take(self.ahead(rows, share * left), 0)
        action, next_obs = self.action.take(rows, 0), self.next_obs.take(rows, 0)
        return obs, action, next_obs, value, actor, success - np.float32(1), ~success


def numpy_buffer(work: Workload, example: jrp.Step) -> HostBuffer:
    is_contrastive = work.goals == "contrastive"
    ring = _Ring(work, example, _POSITION if is_contrastive else len(example.obs))
    draw = ring.contrastive if is_contrastive else ring.value_and_actor

    def add(step: jrp.Step) -> None:
        ring.extend(jax.tree.map(lambda leaf: leaf[None], step))

    def sample() -> tuple[Any, Any]:
        return draw(work.batch_size), None

    return HostBuffer(add, sample, extend=ring.extend)
