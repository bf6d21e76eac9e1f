"""Frame stacks, for any view or goal."""

from typing import Any, Literal

import jax.numpy as jnp
from jax import Array

from jaxreplay._src.base.arguments import one_of, positive_int
from jaxreplay._src.base.pytrees import PyTree, zero_unless
from jaxreplay._src.episodes.reader import Reader

Padding = Literal["zeros", "edge"]


def check_frames(frame_stack: int | None, padding: Padding) -> int | None:
    """Checks both, and gives `frame_stack` as a plain int."""
    one_of("padding", padding, Padding)
    return None if frame_stack is None else positive_int("frame_stack", frame_stack)


def read_frames(reader: Reader, offset: Any, frame_stack: int | None, padding: Padding) -> PyTree:
    """s_t+offset, or with `frame_stack` that many observations up to it, oldest first."""
    if frame_stack is None:
        return reader.obs(offset)
    offsets = offset + jnp.arange(1 - frame_stack, 1, dtype=jnp.int32)
    frames = reader.obs(offsets)
    return frames if padding == "edge" else zero_unless(offsets >= -reader.elapsed, frames)


def frames_are_held(reader: Reader, offset: Any, frame_stack: int | None) -> Array:
    """Whether no frame that `read_frames` needs has been evicted. Padding needs none."""
    return reader.steps_before >= jnp.minimum((frame_stack or 1) - 1 - offset, reader.elapsed)
