"""What views and goal strategies see of the store: one transition and the episode around it."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxreplay._src.base.arguments import integers
from jaxreplay._src.base.gather import computed_once
from jaxreplay._src.base.pytrees import PyTree
from jaxreplay._src.draws.strided import Stretch
from jaxreplay._src.episodes.index import Index, Place, cursor_of
from jaxreplay._src.episodes.records import MAX_EPISODE_LENGTH, flags_of
from jaxreplay._src.episodes.state import State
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
    """

    def __init__(self, state: State, place: Place, episodes_ago: Array | None = None) -> None:
        self._state, self._place, self.valid = state, place, place.valid
        self._cursor = cursor = cursor_of(state, place.env)
        if state.holds_items:
            self.steps_after, self.finished = place.ago, jnp.bool_(False)
            self.steps_before = jnp.maximum(cursor.size - 1 - place.ago, 0)
            self.elapsed = jnp.maximum(cursor.written(MAX_EPISODE_LENGTH) - 1 - place.ago, 0)
            return
        if episodes_ago is None:
            episodes_ago = state.episodes_ago(place.env, place.ago, cursor)
        episode_slot = state.episodes.behind(cursor.episode_slot, episodes_ago)
        extent = state.episodes.read(place.env, episode_slot)
        steps_after = place.ago - (cursor.serial - extent.last_serial).astype(jnp.int32)
        finished = (episodes_ago > 0) | (cursor.open_length == 0)

        self._episodes_ago, self.steps_after, self.finished = computed_once(
            (episodes_ago, steps_after, finished)
        )
        self.elapsed = jnp.maximum(extent.length - 1 - self.steps_after, 0)
        self.steps_before = jnp.clip(cursor.size - 1 - place.ago, 0, self.elapsed)

    def obs(self, offset: Any = 0) -> PyTree:
        """s_t+offset, for offsets from `-steps_before` to `steps_after + 1`."""
        self._state.check_has_episodes()
        ring = self._state.observations
        ago = self._place.ago + self._episodes_ago + 1 - self._clamp(offset, beyond=1)
        return ring.read_prefetched(self._place.env, ring.behind(self._cursor.next_obs_slot, ago))

    def step(self, offset: Any = 0) -> Step:
        """Step t + offset, for offsets from `-steps_before` to `steps_after`."""
        self._state.check_has_episodes()
        offset = self._clamp(offset)
        row = self._row(offset)
        terminated, truncated = flags_of(row.tag)
        # An episode that was closed without a flag ends in a truncation.
        cut = self.finished & (offset == self.steps_after) & ~terminated
        return Step(
            obs=self.obs(offset),
            action=row.action,
            reward=row.reward,
            next_obs=self.obs(offset + 1),
            terminated=terminated,
            truncated=truncated | cut,
            extras=row.extras,
        )

    def item(self, offset: Any = 0) -> PyTree:
        """Item t + offset of a buffer of plain items, where each env is one open episode."""
        if not self._state.holds_items:
            raise ValueError(
                "This buffer holds steps, so read it with Transitions, Sequences or Episodes. "
                "Items reads a buffer made by init_items."
            )
        return self._row(self._clamp(offset))

    def index(self, offset: Any = 0) -> Index:
        """The index of step t + offset."""
        place = self._place
        env, ago, valid = jnp.broadcast_arrays(
            place.env, place.ago - self._clamp(offset), place.valid
        )
        return Place(env, ago, valid).index(self._state)

    def at(self, index: Index) -> "Reader":
        """A reader around another transition, as it is stored."""
        return Reader(self._state, Place.find(self._state, index))

    def later(self, steps: Any) -> "Reader":
        """A reader that many steps on in the same env, whichever episode that is in."""
        place = self._place
        ago = place.ago - integers("steps", steps)
        valid = place.valid & (ago >= 0) & (ago < self._cursor.size)
        return Reader(self._state, Place(place.env, jnp.where(valid, ago, 0), valid))

    def random_index(self, key: Array) -> Index:
        """A uniform transition of the whole buffer."""
        return Stretch.held(self._state).draw(key, ()).index(self._state)

    def _row(self, offset: Any) -> Any:
        ring = self._state.rows
        slot = ring.behind(self._cursor.row_slot, self._place.ago - offset)
        return ring.read_prefetched(self._place.env, slot)

    def _clamp(self, offset: Any, beyond: int = 0) -> Any:
        if isinstance(offset, int) and 0 <= offset <= beyond:
            return offset
        return jnp.clip(integers("offset", offset), -self.steps_before, self.steps_after + beyond)
