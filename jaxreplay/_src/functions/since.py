"""Reading each env's steps in order, from a bookmark on."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay._src.base.arguments import check_type, positive_int
from jaxreplay._src.base.pytrees import is_concrete, map_rows, record, select, zero_unless
from jaxreplay._src.episodes.index import Index, check_index
from jaxreplay._src.episodes.position import Position
from jaxreplay._src.episodes.reader import Reader
from jaxreplay._src.episodes.records import Cursor
from jaxreplay._src.episodes.state import State
from jaxreplay._src.functions.calls import check_state, jit_on_state

_MAX_COUNT = 2**31 - 1


@record
class NewSteps:
    """What `since` read. It unpacks as `steps, mask, bookmark, missed`.

    Attributes:
        steps: Steps or items with leaves of `[length, num_envs, ...]`, as `extend` takes them.
        mask: Which of them were read. The others hold zeros.
        bookmark: Names each env's last step that has been read, for the next call.
        missed: How many steps of each env were evicted before they were read. Under `jit`, it is
            -1 for a bookmark that lies ahead of the buffer or names another env.
        index: The index of each step, in the shape of `mask`.
        unread: How many held steps of each env lie after the new bookmark.
        closed: Whether the episode of the given bookmark has ended, or has lost steps. A buffer
            that is fed these steps notices that by itself, unless `end_episode` ended an episode
            whose observations ran on. `end_episode(other, closed)` before `extend` covers that.

    Examples:
        >>> import jaxreplay as jrp
        >>> state = jrp.extend(jrp.init_items(0, capacity=10), [7, 8])
        >>> new = jrp.since(state, None, 3)
        >>> new.steps.tolist(), new.mask.tolist(), int(new.missed)
        ([7, 8, 0], [True, True, False], 0)
    """

    steps: Any
    mask: Array
    bookmark: Index
    missed: Array
    index: Index
    unread: Array
    closed: Array

    def __iter__(self) -> Iterator[Any]:
        return iter((self.steps, self.mask, self.bookmark, self.missed))


def since(state: State, bookmark: Index | None, length: int) -> NewSteps:
    """Reads each env's next `length` steps after `bookmark`, in order, or as many as there are.

    Args:
        state: The buffer.
        bookmark: One entry per env: that of the previous call, or from `locate(state, -1, envs)`
            for all that is added from now on. `None` starts at the oldest held step.
        length: The most steps to read per env.

    Returns:
        A `NewSteps`, which unpacks as `steps, mask, bookmark, missed`.

    Examples:
        >>> import jaxreplay as jrp
        >>> state = jrp.extend(jrp.init_items(0, capacity=10), [7, 8])
        >>> items, mask, bookmark, missed = jrp.since(state, None, 3)
        >>> items.tolist(), mask.tolist()
        ([7, 8, 0], [True, True, False])
        >>> jrp.since(jrp.extend(state, [9, 10]), bookmark, 3).steps.tolist()
        [9, 10, 0]
    """
    check_state(state)
    envs = tuple(state.schema.axes.values())
    if bookmark is not None:
        check_type("bookmark", bookmark, Index, "Pass the last result's .bookmark, or None.")
        check_index(bookmark)
        if np.shape(bookmark.env) != envs:
            raise ValueError(
                f"bookmark must have one entry per env, shape {envs}, got "
                f"{np.shape(bookmark.env)}. Take it from the previous call, or pass None."
            )
    new = _since(state, bookmark, length=positive_int("length", length))
    if bookmark is not None and is_concrete(new.missed) and (new.missed < 0).any():
        raise ValueError(
            "bookmark names a step that its env has not written. It belongs to another buffer or "
            "to a later state of this one, or its envs are out of order. Pass None to start at "
            "the oldest held step."
        )
    return new


@jit_on_state(static_argnames="length")
def _since(state: State, bookmark: Index | None, length: int) -> NewSteps:
    # Shards split and join every array along one axis, and the steps have their envs second. So
    # values that are one per env get a leading axis of length 1 on the way.
    if bookmark is not None:
        parts = zip(vars(bookmark).values(), ("int32", "uint32", "uint32"), strict=True)
        bookmark = Index(*(jnp.asarray(part, dtype).reshape(1, -1) for part, dtype in parts))
    in_all_envs = functools.partial(_in_all_envs, length=length)
    new = state.shards.read(in_all_envs, state, axis=1, split=(bookmark,))
    if state.num_envs is None:
        new = jax.tree.map(lambda leaf: leaf[:, 0], new)
    per_env = {name: getattr(new, name) for name in ("bookmark", "missed", "unread", "closed")}
    return NewSteps(**vars(new) | jax.tree.map(lambda leaf: leaf[0], per_env))


def _in_all_envs(state: State, bookmark: Index | None, length: int) -> NewSteps:
    cursor = jax.tree.map(lambda leaf: leaf[None], state.cursor)
    time, env = jnp.indices((length, state.envs), jnp.int32)
    own_env = env[:1] + state.first_env
    newer = cursor.size if bookmark is None else _written_since(bookmark, own_env, cursor)
    held = jnp.clip(newer, 0, cursor.size)
    position = Position.of(state, env, held - 1 - time, time < held)

    def read(position: Position) -> tuple[Any, Array]:
        reader = Reader(state, position)
        return reader.item() if state.holds_items else reader.step(), reader.elapsed == 0

    steps, is_first = map_rows(read, position.shape, position)
    unread = jnp.maximum(held - length, 0)
    serial = cursor.serial - unread.astype(jnp.uint32)
    last_read = Index(own_env, serial, cursor.era_of(serial))
    closed = (newer > held) | jnp.where(held > 0, is_first[:1], cursor.open_length == 0)
    if bookmark is None:
        closed = jnp.ones_like(closed)
    else:
        last_read = select(newer < 0, bookmark, last_read)
    steps, index = zero_unless(position.valid, steps), position.index(state)
    return NewSteps(steps, position.valid, last_read, newer - held, index, unread, closed)


def _written_since(bookmark: Index, env: Array, cursor: Cursor) -> Array:
    """How many steps each `env` has written after `bookmark`; -1 if it has not written that one.

    Step counts have 64 bits, as an era and a serial. Their difference is capped to fit int32.
    """
    low = jnp.minimum(cursor.serial - bookmark.serial, _MAX_COUNT).astype(jnp.int32)
    high = (cursor.era_of(bookmark.serial) - bookmark.era).astype(jnp.int32)
    # An index of zeros is a bookmark for any env: it stands before the first step.
    is_own = (bookmark.env == env) | (bookmark.serial | bookmark.era == 0)
    return jnp.where(is_own & (high >= 0), jnp.where(high == 0, low, _MAX_COUNT), -1)
