"""One-step and n-step transitions."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._src.base.arguments import Scalar, fraction, integers, positive_int, scalar
from jaxreplay._src.base.compiler import FEW_TERMS
from jaxreplay._src.base.pytrees import (
    PyTree,
    is_concrete,
    record,
    settings,
    static,
    store,
    zero_unless,
)
from jaxreplay._src.episodes.reader import Reader
from jaxreplay._src.inputs.step import Step
from jaxreplay._src.views.base import Batch, View
from jaxreplay._src.views.discounting import DiscountNeedsGamma, discounted_sum, powers, while_alive
from jaxreplay._src.views.frames import Padding, check_frames, read_frames


@record
class TransitionBatch(Batch):
    """Rows of `Transitions`. The TD target is `reward + discount * value(next_obs)`.

    Attributes:
        obs, action, extras: From the window's first step.
        reward: The discounted sum over the window; for `n_steps > 1` at least float32.
        next_obs, truncated: From the window's last step.
        terminated: Whether the window terminates. With a flag per agent, whether that agent does
            at any of its steps, after which its rewards do not count.
        discount: `gamma**steps * (1 - terminated)` in `reward`'s shape. Without `gamma`, using
            it raises.
        steps: The window's length.
        next_action: The action taken at `next_obs`, or zeros.
        has_next_action: Whether there is one.

    Examples:
        >>> import jaxreplay as jrp
        >>> step = jrp.Step(0.0, 1, 1.0, 0.5, False, False)
        >>> state = jrp.add(jrp.init(step, capacity=10), step)
        >>> state = jrp.add(state, step.replace(obs=0.5, next_obs=2.0))
        >>> batch = jrp.get(state, jrp.locate(state, 0), jrp.Transitions(n_steps=3, gamma=0.5))
        >>> int(batch.steps), float(batch.discount)
        (2, 0.25)
    """

    obs: PyTree
    action: PyTree
    reward: Array
    next_obs: PyTree
    terminated: Array
    truncated: Array
    extras: PyTree
    discount: Array
    steps: Array
    next_action: PyTree
    has_next_action: Array


@settings
class Transitions(View[TransitionBatch]):
    """Reads a window of `n_steps` steps, or as many as the episode has left so far.

    Attributes:
        n_steps: The window's greatest length.
        gamma: The discount factor, which may be traced. Without it there is no `discount`, so that
            nothing trains undiscounted by accident.
        frame_stack: Gives every leaf of `obs` and `next_obs` an axis of that many frames, oldest
            first. A transition whose earlier frames were evicted is not drawn.
        padding: The frames before an episode's start: `"zeros"`, or its first with `"edge"`.
        complete: Draws only windows that have their full length or reach their episode's end.
        horizon: Shortens `n_steps`. It may be traced, and is then clipped to `1..n_steps`.

    Examples:
        >>> import jaxreplay as jrp
        >>> step = jrp.Step(0.0, 1, 1.0, 0.5, False, False)
        >>> state = jrp.add(jrp.init(step, capacity=10), step)
        >>> state = jrp.add(state, step.replace(obs=0.5, next_obs=2.0))
        >>> batch = jrp.get(state, jrp.locate(state, 0), jrp.Transitions(n_steps=3, gamma=0.5))
        >>> float(batch.reward), float(batch.next_obs)
        (1.5, 2.0)
    """

    n_steps: int = static(default=1)
    gamma: Scalar | None = None
    frame_stack: int | None = static(default=None)
    padding: Padding = static(default="zeros")
    complete: bool = static(default=False)
    horizon: Scalar | None = None

    def __post_init__(self) -> None:
        store(self, n_steps=positive_int("n_steps", self.n_steps))
        store(self, frame_stack=check_frames(self.frame_stack, self.padding))
        if self.gamma is not None:
            store(self, gamma=fraction("gamma", self.gamma))
        elif self.n_steps > 1:
            raise ValueError(f"n_steps={self.n_steps} sums rewards, so pass gamma as well.")
        if self.horizon is not None:
            horizon = scalar("horizon", integers("horizon", self.horizon))
            if is_concrete(horizon) and not 1 <= horizon <= self.n_steps:
                raise ValueError(
                    f"horizon must be between 1 and n_steps={self.n_steps}, got {self.horizon}."
                )
            store(self, horizon=int(horizon) if is_concrete(horizon) else horizon)

    @property
    def history(self) -> int:
        return (self.frame_stack or 1) - 1

    @property
    def lookahead(self) -> Any:
        return self._length - 1 if self.complete else None

    @property
    def span(self) -> int:
        return self.n_steps

    @property
    def _length(self) -> Any:
        if self.horizon is None:
            return self.n_steps
        return jnp.clip(self.horizon, 1, self.n_steps).astype(jnp.int32)

    def read(self, reader: Reader) -> TransitionBatch:
        steps: Any = 1 if self.n_steps == 1 else jnp.minimum(self._length, reader.steps_after + 1)
        has_next_action = steps <= reader.steps_after
        first = last = reader.step(0)
        if self.n_steps > 1:
            # Only the last step's flags are needed, and they are set only where the episode ends.
            # Later offsets are clamped to that step, so the window's own read of its end serves.
            last = zero_unless(~has_next_action, reader.step(self.n_steps - 1))
        reward, terminated = first.reward, last.terminated
        discount: Any = DiscountNeedsGamma()
        if self.gamma is not None:
            discounts = powers(self.gamma, self.n_steps, reward.dtype)
            if self.n_steps > 1:
                offsets = jnp.arange(self.n_steps, dtype=jnp.int32)
                window = _window(reader, self.n_steps)
                rewards = window.reward
                if terminated.ndim:  # An agent may terminate while the episode goes on.
                    rewards = zero_unless(while_alive(window.terminated), rewards)
                    terminated = zero_unless(offsets < steps, window.terminated).any(0)
                reward = discounted_sum(rewards, discounts, steps)
            discount = jnp.broadcast_to(jnp.where(terminated, 0, discounts[steps]), reward.shape)
        return TransitionBatch(
            obs=read_frames(reader, 0, self.frame_stack, self.padding),
            action=first.action,
            reward=reward,
            next_obs=read_frames(reader, steps, self.frame_stack, self.padding),
            terminated=terminated,
            truncated=last.truncated,
            extras=first.extras,
            discount=discount,
            steps=jnp.asarray(steps, jnp.int32),
            next_action=zero_unless(has_next_action, reader.step(steps).action),
            has_next_action=has_next_action,
        )


def _window(reader: Reader, length: int) -> Step:
    """Steps t to t + length - 1. A few are read one by one, so that other uses share each read."""
    if length > FEW_TERMS:
        return reader.step(jnp.arange(length, dtype=jnp.int32))
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *map(reader.step, range(length)))
