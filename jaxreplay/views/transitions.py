"""One-step and n-step transitions."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay.arguments import fraction, positive_int
from jaxreplay.episodes.reader import Reader
from jaxreplay.pytrees import PyTree, along_leading_axes, record, settings, static, zero_unless
from jaxreplay.storage.gather import take
from jaxreplay.views.base import Batch, View


@record
class TransitionBatch(Batch):
    """Rows of `Transitions`. The TD target is `reward + discount * value(next_obs)`.

    Attributes:
        obs, action, extras: From the window's first step.
        reward: The discounted sum over the window.
        next_obs, terminated, truncated: From the window's last step.
        discount: `gamma**steps * (1 - terminated)` in `reward`'s shape; `None` without `gamma`.
        steps: The window's length.
        next_action: The action taken at `next_obs`, or zeros.
        has_next_action: Whether there is one.
    """

    obs: PyTree
    action: PyTree
    reward: Array
    next_obs: PyTree
    terminated: Array
    truncated: Array
    extras: PyTree
    discount: Any
    steps: Array
    next_action: PyTree
    has_next_action: Array


@settings
class Transitions(View[TransitionBatch]):
    """Reads a window of `n_steps` steps, or as many as the episode has left so far.

    Attributes:
        n_steps: The window's greatest length.
        gamma: The discount factor, which may be traced. Without it `discount` is `None`, so that
            nothing trains undiscounted by accident.
    """

    n_steps: int = static(default=1)
    gamma: Any = None

    def __post_init__(self) -> None:
        positive_int("n_steps", self.n_steps)
        if self.gamma is not None:
            object.__setattr__(self, "gamma", fraction("gamma", self.gamma))
        elif self.n_steps > 1:
            raise ValueError(f"n_steps={self.n_steps} sums rewards, so pass gamma as well.")

    @property
    def span(self) -> int:
        return self.n_steps

    def read(self, reader: Reader) -> TransitionBatch:
        first = reader.step(0)
        steps: Any = 1
        reward, last = first.reward, first
        if self.n_steps > 1:
            steps = jnp.minimum(self.n_steps, reader.steps_after + 1)
            offsets = jnp.arange(self.n_steps, dtype=jnp.int32)
            # Reads are clamped to the episode, so the window ends on its last step.
            window = reader.step(offsets)
            last = jax.tree.map(lambda leaf: leaf[-1], window)
            powers = self._powers(reward)[:-1]
            terms = along_leading_axes(powers, window.reward) * window.reward.astype(powers.dtype)
            reward = zero_unless(offsets < steps, terms).sum(0).astype(reward.dtype)
        discount = None
        if self.gamma is not None:
            discount = jnp.where(last.terminated, 0, take(self._powers(reward), steps))
            discount = jnp.broadcast_to(discount, reward.shape)
        has_next_action = steps <= reader.steps_after
        return TransitionBatch(
            obs=reader.obs(0),
            action=first.action,
            reward=reward,
            next_obs=reader.obs(steps),
            terminated=last.terminated,
            truncated=last.truncated,
            extras=first.extras,
            discount=discount,
            steps=jnp.asarray(steps, jnp.int32),
            next_action=zero_unless(has_next_action, reader.step(steps).action),
            has_next_action=has_next_action,
        )

    def _powers(self, reward: Array) -> Array:
        """`gamma**0..gamma**n_steps`, in at least float32: a 16-bit float cannot hold 0.99."""
        gamma = jnp.asarray(self.gamma, reward.dtype if reward.dtype.itemsize >= 4 else jnp.float32)
        factors = jnp.where(jnp.arange(self.n_steps + 1) == 0, 1, gamma)
        return lax.associative_scan(jnp.multiply, factors)
