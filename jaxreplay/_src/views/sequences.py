"""Runs of consecutive steps, and whole episodes."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._src.base.arguments import one_of, positive_int
from jaxreplay._src.base.pytrees import (
    PyTree,
    Replaceable,
    record,
    settings,
    static,
    store,
    zero_unless,
)
from jaxreplay._src.draws.starts import Starts
from jaxreplay._src.episodes.index import Index
from jaxreplay._src.episodes.reader import Reader
from jaxreplay._src.views.base import Batch, View
from jaxreplay._src.views.frames import Padding, check_frames, read_frames

Boundary = Literal["pad", "inside", "cross"]


@record
class Timesteps(Replaceable):
    """The fields of a `SequenceBatch` that have a time axis, and no others.

    Attributes:
        obs, action, reward, next_obs, terminated, truncated, extras: As in `Step`.
        mask, is_first, step_index: As in `SequenceBatch`.

    Examples:
        >>> import jax, jaxreplay as jrp
        >>> step = jrp.Step(0.0, 1, 1.0, 0.5, False, False)
        >>> state = jrp.add(jrp.init(step, capacity=10), step)
        >>> batch = jrp.get(state, jrp.locate(state, [0]), jrp.Sequences(2))
        >>> jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), batch.timesteps).reward.shape
        (2, 1)
    """

    obs: PyTree
    action: PyTree
    reward: Array
    next_obs: PyTree
    terminated: Array
    truncated: Array
    extras: PyTree
    mask: Array
    is_first: Array
    step_index: Index


@record
class SequenceBatch(Batch, Timesteps):
    """Rows of `Sequences`: the fields of `Step`, with a time axis after the batch axes.

    Attributes:
        obs, action, reward, next_obs, terminated, truncated, extras: As in `Step`.
        mask: False for padding, which holds zeros.
        is_first: Marks an episode's true first step.
        step_index: The index of each step. That of padding names nothing.

    Examples:
        >>> import jaxreplay as jrp
        >>> step = jrp.Step(0.0, 1, 1.0, 0.5, False, False)
        >>> state = jrp.add(jrp.init(step, capacity=10), step)
        >>> batch = jrp.get(state, jrp.locate(state, [0]), jrp.Sequences(2))
        >>> batch.mask.tolist(), batch.is_first.tolist()
        ([[True, False]], [[True, False]])
    """

    @property
    def timesteps(self) -> Timesteps:
        """Just the fields with a time axis, so that `jax.tree.map` can swap or slice that axis."""
        return Timesteps(*(getattr(self, field.name) for field in dataclasses.fields(Timesteps)))


@record
class EpisodeBatch(SequenceBatch):
    """Rows of `Episodes`: the fields of a `SequenceBatch`, and one more.

    Attributes:
        too_long: Whether the episode goes on past the row, which holds its first steps.

    Examples:
        >>> import jaxreplay as jrp
        >>> step = jrp.Step(0.0, 1, 1.0, 0.5, False, False)
        >>> state = jrp.add(jrp.init(step, capacity=10), step)
        >>> batch = jrp.get(jrp.end_episode(state), jrp.locate(state, 0), jrp.Episodes(2))
        >>> bool(batch.too_long)
        False
    """

    too_long: Array


@settings
class Sequences(View[SequenceBatch]):
    """Reads `length` consecutive steps of one env, from the drawn one on.

    Attributes:
        length: The length of the time axis.
        boundary: At an episode's end or the newest step, `"pad"` fills up with zeros. `"inside"`
            draws only full windows within one episode. `"cross"` draws only full windows, which
            run on into the next episodes.
        stride: Makes every so many steps a start, counted from the episode's first step, or under
            `"cross"` from the env's.
        frame_stack, padding: As in `Transitions`. The frame axis follows the time axis.

    Examples:
        >>> import jaxreplay as jrp
        >>> step = jrp.Step(0.0, 1, 1.0, 0.5, False, False)
        >>> state = jrp.add(jrp.init(step, capacity=10), step)
        >>> batch = jrp.get(state, jrp.locate(state, [0]), jrp.Sequences(2))
        >>> batch.next_obs.tolist()
        [[0.5, 0.0]]
    """

    length: int = static()
    boundary: Boundary = static(default="pad")
    stride: int = static(default=1)
    frame_stack: int | None = static(default=None)
    padding: Padding = static(default="zeros")

    def __post_init__(self) -> None:
        one_of("boundary", self.boundary, Boundary)
        checked = Starts(self.length, self.stride)
        store(self, length=checked.length, stride=checked.stride)
        store(self, frame_stack=check_frames(self.frame_stack, self.padding))

    @property
    def history(self) -> int:
        return (self.frame_stack or 1) - 1

    @property
    def span(self) -> int:
        return self.length

    @property
    def starts(self) -> Starts:
        length = 1 if self.boundary == "pad" else self.length
        return Starts(length, self.stride, cross=self.boundary == "cross")

    def read(self, reader: Reader) -> SequenceBatch:
        def at(offset: Array) -> SequenceBatch:
            if self.boundary == "cross":
                return self._step(reader.later(offset), 0)
            return zero_unless(offset <= reader.steps_after, self._step(reader, offset))

        return jax.vmap(at)(jnp.arange(self.length, dtype=jnp.int32))

    def _step(self, reader: Reader, offset: Any) -> SequenceBatch:
        frames = {
            "obs": read_frames(reader, offset, self.frame_stack, self.padding),
            "next_obs": read_frames(reader, offset + 1, self.frame_stack, self.padding),
        }
        return SequenceBatch(
            **vars(reader.step(offset)) | frames,
            mask=jnp.bool_(True),
            is_first=reader.elapsed + offset == 0,
            step_index=reader.index(offset),
        )


@settings
class Episodes(View[EpisodeBatch]):
    """Reads finished episodes that are held whole, each equally likely.

    Attributes:
        max_length: The length of the time axis. Shorter episodes are padded, and longer ones cut.

    Examples:
        >>> import jaxreplay as jrp
        >>> step = jrp.Step(0.0, 1, 1.0, 0.5, False, False)
        >>> state = jrp.add(jrp.init(step, capacity=10), step)
        >>> batch = jrp.get(jrp.end_episode(state), jrp.locate(state, 0), jrp.Episodes(2))
        >>> batch.mask.tolist()
        [True, False]
    """

    max_length: int = static()

    def __post_init__(self) -> None:
        store(self, max_length=positive_int("max_length", self.max_length))

    @property
    def span(self) -> int:
        return self.max_length

    @property
    def starts(self) -> Starts:
        return Starts(whole_episodes=True)

    def read(self, reader: Reader) -> EpisodeBatch:
        steps = Sequences(self.max_length).read(reader)
        return EpisodeBatch(**vars(steps), too_long=reader.steps_after >= self.max_length)
