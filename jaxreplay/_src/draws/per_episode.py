"""Starts that depend on where episodes begin and end, so that no count of them is at hand."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._src.base import randomness
from jaxreplay._src.base.compiler import computed_once, in_one_kernel
from jaxreplay._src.base.gather import take
from jaxreplay._src.base.pytrees import select, varying_with
from jaxreplay._src.draws.starts import Starts
from jaxreplay._src.draws.strided import StridedStarts
from jaxreplay._src.episodes.position import Position
from jaxreplay._src.episodes.reader import Reader
from jaxreplay._src.episodes.records import MAX_EPISODE_LENGTH
from jaxreplay._src.episodes.state import State, episodes_among

_EPISODES_AT_A_TIME = 1024


class PerEpisodeStarts:
    """The `starts` among the transitions in `bounds`, which has a stride of 1.

    `total` and `at` each take a pass over the episodes. `draw` and `restrict` need none.
    """

    def __init__(self, state: State, starts: Starts, bounds: StridedStarts) -> None:
        self._state, self._starts, self.bounds = state, starts, bounds
        # Only an episode's first step is a multiple of a stride that no episode reaches.
        self._stride = MAX_EPISODE_LENGTH if starts.whole_episodes else starts.stride
        self._episodes = episodes_among(
            state, jnp.where(bounds.counts > 0, bounds.skipped + bounds.counts, 0)
        )

    def restrict(self, position: Position) -> Position:
        """`position`, invalid where it is no start."""
        newest, count = self._in_episode(position)
        rank, remainder = jnp.divmod(position.ago - newest, self._stride)
        is_start = (remainder == 0) & (rank >= 0) & (rank < count)
        return position.only(is_start)

    @property
    def total(self) -> Array:
        return self._total(needed=True)

    def at(self, rank: Array) -> Position:
        """The starts numbered `rank`; invalid from `total` on."""
        return self._at(rank, needed=True)

    def draw(self, key: Array, shape: tuple[int, ...]) -> Position:
        """Uniform draws."""
        return in_one_kernel(lambda: self._by_rejection(key, shape), rows=math.prod(shape))

    def _by_rejection(self, key: Array, shape: tuple[int, ...]) -> Position:
        """Draws by rejection until that has cost as much as a pass over the episodes.

        Proposals are uniform over candidates that are easy to count: each episode, and each cell of
        `stride` consecutive steps. Every start belongs to exactly one candidate (see `_start_of`),
        so rejecting the candidates that have none leaves a uniform draw.
        """
        episodes, cells = self._episodes, -(-self.bounds.counts // self._stride)
        candidates = StridedStarts(episodes + cells, jnp.zeros_like(cells))
        drawn = Position.nowhere(shape)
        count = drawn.env.size
        proposals = 2 * count + 16

        def should_propose(carry: tuple[Position, Array, Array]) -> Array:
            _, filled, spent = carry
            # A total that overflows int32 is negative, which leaves the draw to the pass.
            return (filled < count) & (spent < episodes.sum()) & (candidates.total > 0)

        def propose(carry: tuple[Position, Array, Array]) -> tuple[Position, Array, Array]:
            drawn, filled, spent = carry
            keys = randomness.split(key, (proposals,), randomness.PROPOSALS, first=spent)
            proposed = self._start_of(candidates.at(randomness.below(keys, candidates.total)))
            # The accepted proposals fill the next empty rows, in order.
            rows = filled + jnp.cumsum(proposed.valid, dtype=jnp.int32)
            row = jnp.where(proposed.valid, rows - 1, count)
            source = jnp.full(count, -1, jnp.int32).at[row].set(_iota(proposals), mode="drop")
            source = source.reshape(shape)
            new = Position(proposed.env[source], proposed.ago[source], source >= 0)
            return select(new.valid, new, drawn), rows[-1], spent + proposals

        # The pass is a loop that runs no round unless `needed`. A cond would always run under vmap.
        inputs = jax.random.key_data(key), self.bounds.counts, self.bounds.skipped
        initial = varying_with(inputs, (drawn, jnp.int32(0), jnp.int32(0)))
        drawn, filled, _ = lax.while_loop(should_propose, propose, initial)
        needed = filled < count
        rank = randomness.below(randomness.split(key, shape), self._total(needed))
        return computed_once(select(drawn.valid, drawn, self._at(rank, needed)))

    def _in_episode(
        self, position: Position, episodes_ago: Array | None = None
    ) -> tuple[Array, Array]:
        """How long ago the newest start of `position`'s episode is, and how many it has."""
        reader = Reader(self._state, position, episodes_ago)
        skipped = take(self.bounds.skipped, position.env)
        newest = jnp.maximum(position.ago - reader.steps_after + self._starts.length - 1, skipped)
        newest += (position.ago + reader.elapsed - newest) % self._stride
        stop = skipped + take(self.bounds.counts, position.env)
        oldest = jnp.minimum(position.ago + reader.steps_before, stop - 1)
        counts = position.valid & (newest <= oldest)
        if self._starts.whole_episodes:
            counts &= reader.finished
        return newest, jnp.where(counts, (oldest - newest) // self._stride + 1, 0)

    def _last_step(self, env: Array, episodes_ago: Array) -> Position:
        """The newest step of that episode; invalid if it lies before `bounds`."""
        valid = episodes_ago < take(self._episodes, env)
        return Position.last_of_episode(self._state, env, jnp.where(valid, episodes_ago, 0), valid)

    def _start_of(self, candidate: Position) -> Position:
        """The start that a candidate stands for, if any.

        In each env, the first candidates are its episodes, which stand for their newest start. The
        rest are its cells, each of which stands for the start at or just before the cell's newest
        step, unless that is the newest start of its episode.
        """
        env = candidate.env
        cell = candidate.ago - take(self._episodes, env)
        cell_ago = take(self.bounds.skipped, env) + cell * self._stride
        position = computed_once(
            select(
                cell < 0, self._last_step(env, candidate.ago), Position(env, cell_ago, cell >= 0)
            )
        )
        newest, count = self._in_episode(position)
        rank = jnp.where(cell < 0, 0, -((newest - position.ago) // self._stride))
        valid = ((cell < 0) | (rank > 0)) & (rank < count)
        return computed_once(Position(env, newest + rank * self._stride, valid))

    def _total(self, needed: Any) -> Array:
        def add(total: Array, env: Array, newest: Array, counts: Array) -> Array:
            return total + counts.sum(dtype=jnp.int32)

        return self._over_episodes(add, jnp.int32(0), needed)

    def _at(self, rank: Array, needed: Any) -> Position:
        def find(
            carry: tuple[Position, Array], env: Array, newest: Array, counts: Array
        ) -> tuple[Position, Array]:
            found, rank = carry
            episodes = StridedStarts(counts, newest, self._stride)
            here = (rank >= 0) & (rank < episodes.total)
            position = episodes.at(jnp.where(here, rank, 0))
            found = select(here, Position(take(env, position.env), position.ago, here), found)
            return found, rank - episodes.total

        return self._over_episodes(find, (Position.nowhere(rank.shape), rank), needed)[0]

    def _over_episodes[T](self, fold: Callable[..., T], initial: T, needed: Any) -> T:
        """Folds over the env, newest start and count of starts of some episodes at a time."""
        envs = len(self._episodes)
        each = min(-(-_EPISODES_AT_A_TIME // envs), self._state.capacity_per_env)
        env, rank = jnp.divmod(_iota(envs * each), each)

        def visit(chunk: Array, carry: T) -> T:
            position = self._last_step(env, chunk * each + rank)
            episodes_ago = jnp.where(position.valid, chunk * each + rank, 0)
            return fold(carry, env, *self._in_episode(position, episodes_ago))

        chunks = jnp.where(needed, -(-self._episodes.max() // each), 0)
        initial = varying_with((chunks, self.bounds.counts, self.bounds.skipped, initial), initial)
        return lax.fori_loop(jnp.zeros_like(chunks), chunks, visit, initial)


def _iota(count: int) -> Array:
    return jnp.arange(count, dtype=jnp.int32)
