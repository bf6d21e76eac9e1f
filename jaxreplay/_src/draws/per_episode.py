"""Starts that depend on where episodes begin and end, so that no count of them is at hand."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._src.base import randomness
from jaxreplay._src.base.gather import computed_once, take
from jaxreplay._src.base.pytrees import select, varying_with
from jaxreplay._src.draws.starts import Starts
from jaxreplay._src.draws.strided import Stretch
from jaxreplay._src.episodes.index import Place, cursor_of
from jaxreplay._src.episodes.reader import Reader
from jaxreplay._src.episodes.records import MAX_EPISODE_LENGTH
from jaxreplay._src.episodes.state import State

T = TypeVar("T")

_EPISODES_AT_A_TIME = 1024


class Scattered:
    """The `starts` within a `stretch`. `total` and `at` each take a pass over the episodes."""

    def __init__(self, state: State, starts: Starts, stretch: Stretch) -> None:
        self._state, self._starts, self.stretch = state, starts, stretch
        self._stride = MAX_EPISODE_LENGTH if starts.whole_episodes else starts.stride
        self._episodes = state.episodes_held()

    def restrict(self, place: Place) -> Place:
        """`place`, invalid where it is no start."""
        newest, count = self._in_episode(place)
        rank, remainder = jnp.divmod(place.ago - newest, self._stride)
        is_start = (remainder == 0) & (rank >= 0) & (rank < count)
        return Place(place.env, place.ago, place.valid & is_start)

    @property
    def total(self) -> Array:
        return self._total(needed=True)

    def at(self, rank: Array) -> Place:
        """The starts numbered `rank`; invalid from `total` on."""
        return self._at(rank, needed=True)

    def draw(self, key: Array, shape: tuple[int, ...]) -> Place:
        """Uniform draws, by rejection until that has cost as much as a pass over the episodes."""
        # Each episode stands for its newest start, and each `stride` steps for one other start.
        episodes, cells = self._episodes, -(-self.stretch.counts // self._stride)
        candidates = Stretch(episodes + cells, jnp.zeros_like(cells))
        drawn = Place.nowhere(shape)
        count = drawn.env.size
        proposals = 2 * count + 16

        def should_propose(carry: tuple[Place, Array, Array]) -> Array:
            _, filled, spent = carry
            # A total past int32 is negative, and leaves the draw to the pass.
            return (filled < count) & (spent < episodes.sum()) & (candidates.total > 0)

        def propose(carry: tuple[Place, Array, Array]) -> tuple[Place, Array, Array]:
            drawn, filled, spent = carry
            keys = randomness.split(key, (proposals,), randomness.PROPOSALS, first=spent)
            proposed = self._start_of(candidates.at(randomness.below(keys, candidates.total)))
            rows = filled + jnp.cumsum(proposed.valid, dtype=jnp.int32)
            row = jnp.where(proposed.valid, rows - 1, count)
            source = jnp.full(count, -1, jnp.int32).at[row].set(_iota(proposals), mode="drop")
            source = source.reshape(shape)
            new = Place(proposed.env[source], proposed.ago[source], source >= 0)
            return select(new.valid, new, drawn), rows[-1], spent + proposals

        # Loops that run no round cost nothing, even under vmap, where a cond would run.
        inputs = jax.random.key_data(key), self.stretch.counts, self.stretch.skipped
        initial = varying_with(inputs, (drawn, jnp.int32(0), jnp.int32(0)))
        drawn, filled, _ = lax.while_loop(should_propose, propose, initial)
        needed = filled < count
        rank = randomness.below(randomness.split(key, shape), self._total(needed))
        return computed_once(select(drawn.valid, drawn, self._at(rank, needed)))

    def _in_episode(self, place: Place, episodes_ago: Array | None = None) -> tuple[Array, Array]:
        """How long ago the newest start of `place`'s episode is, and how many it has."""
        reader = Reader(self._state, place, episodes_ago)
        skipped = take(self.stretch.skipped, place.env)
        newest = jnp.maximum(place.ago - reader.steps_after + self._starts.length - 1, skipped)
        newest += (place.ago + reader.elapsed - newest) % self._stride
        stop = skipped + take(self.stretch.counts, place.env)
        oldest = jnp.minimum(place.ago + reader.steps_before, stop - 1)
        counts = place.valid & (newest <= oldest)
        if self._starts.whole_episodes:
            counts &= reader.finished
        return newest, jnp.where(counts, (oldest - newest) // self._stride + 1, 0)

    def _last_step(self, env: Array, episodes_ago: Array) -> Place:
        cursor, ring = cursor_of(self._state, env), self._state.episodes
        valid = episodes_ago < take(self._episodes, env)
        extent = ring.read(env, ring.behind(cursor.episode_slot, jnp.where(valid, episodes_ago, 0)))
        return Place.of(
            self._state, env, (cursor.serial - extent.last_serial).astype(jnp.int32), valid
        )

    def _start_of(self, candidate: Place) -> Place:
        """The start that a candidate stands for, if any. Each start has exactly one."""
        env = candidate.env
        cell = candidate.ago - take(self._episodes, env)
        cell_ago = take(self.stretch.skipped, env) + cell * self._stride
        place = computed_once(
            select(cell < 0, self._last_step(env, candidate.ago), Place(env, cell_ago, cell >= 0))
        )
        newest, count = self._in_episode(place)
        # A cell stands for the first start at or before its newest step.
        rank = jnp.where(cell < 0, 0, -((newest - place.ago) // self._stride))
        valid = ((cell < 0) | (rank > 0)) & (rank < count)
        return computed_once(Place(env, newest + rank * self._stride, valid))

    def _total(self, needed: Any) -> Array:
        def add(total: Array, env: Array, newest: Array, counts: Array) -> Array:
            return total + counts.sum(dtype=jnp.int32)

        return self._over_episodes(add, jnp.int32(0), needed)

    def _at(self, rank: Array, needed: Any) -> Place:
        def find(
            carry: tuple[Place, Array], env: Array, newest: Array, counts: Array
        ) -> tuple[Place, Array]:
            found, rank = carry
            episodes = Stretch(counts, newest, self._stride)
            here = (rank >= 0) & (rank < episodes.total)
            place = episodes.at(jnp.where(here, rank, 0))
            found = select(here, Place(take(env, place.env), place.ago, here), found)
            return found, rank - episodes.total

        return self._over_episodes(find, (Place.nowhere(rank.shape), rank), needed)[0]

    def _over_episodes(self, fold: Callable[..., T], initial: T, needed: Any) -> T:
        """Folds over the env, newest start and count of starts of some episodes at a time."""
        envs = len(self._episodes)
        each = min(-(-_EPISODES_AT_A_TIME // envs), self._state.episodes.slots)
        env, rank = jnp.divmod(_iota(envs * each), each)

        def visit(chunk: Array, carry: T) -> T:
            place = self._last_step(env, chunk * each + rank)
            episodes_ago = jnp.where(place.valid, chunk * each + rank, 0)
            return fold(carry, env, *self._in_episode(place, episodes_ago))

        chunks = jnp.where(needed, -(-self._episodes.max() // each), 0)
        initial = varying_with(
            (chunks, self.stretch.counts, self.stretch.skipped, initial), initial
        )
        return lax.fori_loop(jnp.zeros_like(chunks), chunks, visit, initial)


def _iota(count: int) -> Array:
    return jnp.arange(count, dtype=jnp.int32)
