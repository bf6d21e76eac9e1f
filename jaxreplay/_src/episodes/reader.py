"""What views and goal strategies see of the store: one transition and the episode around it."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxreplay._src.base import randomness
from jaxreplay._src.base.arguments import integers
from jaxreplay._src.base.compiler import computed_once
from jaxreplay._src.base.pytrees import PyTree
from jaxreplay._src.episodes.index import Index
from jaxreplay._src.episodes.position import Position, split_rank
from jaxreplay._src.episodes.records import MAX_EPISODE_LENGTH, flags_of
from jaxreplay._src.episodes.state import State, check_has_episodes, episodes_since
from jaxreplay._src.inputs.step import Step


class Reader:
    """Reads around transition t, which goes from s_t to s_t+1.

    Offsets count from t and may be arrays. They are clamped to what is held of t's episode, so
    no read can return another episode's data. Whatever goes unused is never read from memory.

    Attributes:
        elapsed: The number of steps before t in its episode, evicted ones included.
        steps_before: How many of those are still held.
        steps_after: The number of steps after t in its episode, so far.
        finished: Whether the episode has ended.
        valid: Whether t is held. If not, reads give arbitrary values, and the row is discarded.

    Examples:
        >>> import jaxreplay as jrp
        >>> @jrp.settings
        ... class Progress(jrp.View):
        ...     def read(self, reader):
        ...         return reader.elapsed, reader.obs(1) - reader.obs(0)
        >>> step = jrp.Step(0.0, 1, 1.0, 0.5, False, False)
        >>> state = jrp.add(jrp.init(step, capacity=10), step)
        >>> [value.item() for value in jrp.get(state, jrp.locate(state, 0), Progress()).data]
        [0, 0.5]
    """

    def __init__(self, state: State, position: Position, episodes_ago: Array | None = None) -> None:
        self._state, self._position, self.valid = state, position, position.valid
        self._cursor = cursor = state.cursor.of(position.env)
        held_before = cursor.size - 1 - position.ago
        if state.holds_items:
            self.steps_after, self.finished = position.ago, jnp.bool_(False)
            self.steps_before = jnp.maximum(held_before, 0)
            self.elapsed = jnp.maximum(cursor.written(MAX_EPISODE_LENGTH) - 1 - position.ago, 0)
            return
        if episodes_ago is None:
            episodes_ago = episodes_since(state, position.env, position.ago, cursor)
        episode_slot = state.episodes.behind(cursor.episode_slot, episodes_ago)
        episode = state.episodes.read(position.env, episode_slot)
        steps_after = position.ago - (cursor.serial - episode.last_serial).astype(jnp.int32)
        finished = (episodes_ago > 0) | (cursor.open_length == 0)

        self._episodes_ago, self.steps_after, self.finished = computed_once(
            (episodes_ago, steps_after, finished)
        )
        self.elapsed = jnp.maximum(episode.length - 1 - self.steps_after, 0)
        self.steps_before = jnp.clip(held_before, 0, self.elapsed)

    def obs(self, offset: Any = 0) -> PyTree:
        """s_t+offset, for offsets from `-steps_before` to `steps_after + 1`."""
        check_has_episodes(self._state)
        ring = self._state.observations
        # Each later step has added one observation, and each later episode its first one too.
        ago = self._position.ago + self._episodes_ago + 1 - self._clamp(offset, beyond=1)
        env, offload = self._position.env, self._state.offload
        stored = ring.read_at_random(env, ring.behind(self._cursor.next_obs_slot, ago))
        return offload.with_frames(stored, env, self.valid) if offload else stored

    def step(self, offset: Any = 0) -> Step:
        """Step t + offset, for offsets from `-steps_before` to `steps_after`."""
        check_has_episodes(self._state)
        offset = self._clamp(offset)
        stored = self._record(offset)
        terminal, truncated = flags_of(stored.tag)
        # An episode that was closed without a flag ends in a truncation. On a CPU, `where` below
        # compiles to quicker code than the same logic in `&` and `|`.
        is_last = self.finished & (offset == self.steps_after)
        return Step(
            obs=self.obs(offset),
            action=stored.action,
            reward=stored.reward,
            next_obs=self.obs(offset + 1),
            terminated=terminal if stored.agents_terminated is None else stored.agents_terminated,
            truncated=jnp.where(is_last, truncated | ~terminal, truncated),
            extras=stored.extras,
        )

    def is_flagged(self) -> Array:
        """Whether step t was added with a flag that ends its episode, and not cut off later."""
        check_has_episodes(self._state)
        terminal, truncated = flags_of(self._record(0).tag)
        return terminal | truncated

    def item(self, offset: Any = 0) -> PyTree:
        """Item t + offset of a buffer of plain items, where each env is one open episode."""
        if not self._state.holds_items:
            raise ValueError(
                "This buffer holds steps, so read it with Transitions, Sequences or Episodes. "
                "Items reads a buffer made by init_items."
            )
        return self._record(self._clamp(offset))

    def index(self, offset: Any = 0) -> Index:
        """The index of step t + offset."""
        position = self._position
        env, ago, valid = jnp.broadcast_arrays(
            position.env, position.ago - self._clamp(offset), position.valid
        )
        return Position(env, ago, valid).index(self._state)

    def at(self, index: Index) -> Reader:
        """A reader around another transition, as it is stored."""
        return Reader(self._state, Position.find(self._state, index))

    def later(self, steps: Any) -> Reader:
        """A reader that many steps on in the same env, whichever episode that is in."""
        position = self._position
        ago = position.ago - integers("steps", steps)
        valid = position.valid & (ago >= 0) & (ago < self._cursor.size)
        return Reader(self._state, Position(position.env, jnp.where(valid, ago, 0), valid))

    def random_index(self, key: Array) -> Index:
        """A uniform transition of the whole buffer."""
        sizes = self._state.cursor.size
        total = sizes.sum(dtype=jnp.int32)
        env, ago = split_rank(sizes, randomness.below(randomness.split(key, ()), total))
        return Position(env, ago, total > 0).index(self._state)

    def _record(self, offset: Any) -> Any:
        ring = self._state.steps
        slot = ring.behind(self._cursor.step_slot, self._position.ago - offset)
        # Looking up a step's episode has brought its record into cache. Items have no such lookup.
        return ring.read_at_random(self._position.env, slot, prefetch=self._state.holds_items)

    def _clamp(self, offset: Any, beyond: int = 0) -> Any:
        """`offset` within the held steps of the episode, or up to `beyond` past its last."""
        if isinstance(offset, int) and 0 <= offset <= beyond:
            return offset
        return jnp.clip(integers("offset", offset), -self.steps_before, self.steps_after + beyond)
