"""Where transitions are in one particular state."""

import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._src.base.compiler import computed_once
from jaxreplay._src.base.gather import take
from jaxreplay._src.base.pytrees import record, varying_with, zero_unless
from jaxreplay._src.episodes.index import Index
from jaxreplay._src.episodes.state import State

# Searching this many is as quick as a branch that avoids it, and compiles sooner.
_FEW_GROUPS = 8


@record
class Position:
    """Transitions, counted back from their env's newest. An invalid one is still safe to read."""

    env: Array
    """On a shard, counted from the shard's first."""
    ago: Array
    """How many steps the env has written since."""
    valid: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.env.shape

    @classmethod
    def of(cls, state: State, env: Array, ago: Array, valid: Array) -> Position:
        """Invalid also where `env` and `ago` name no held transition."""
        held = (env >= 0) & (env < state.envs) & (ago >= 0)
        env = jnp.where(held, env, 0)
        valid &= held & (ago < take(state.cursor.size, env))
        return cls(env, jnp.where(valid, ago, 0), valid)

    @classmethod
    def nowhere(cls, shape: tuple[int, ...]) -> Position:
        return cls(jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.int32), jnp.zeros(shape, bool))

    @classmethod
    def find(cls, state: State, index: Index, mask: Array | None = None) -> Position:
        """Where the transitions of `index` are now; invalid where evicted or not in `mask`."""
        env = index.env - state.first_env
        cursor = state.cursor.of(env)
        ago = (cursor.serial - index.serial).astype(jnp.int32)
        valid = index.era == cursor.era_of(index.serial)
        return cls.of(state, env, ago, valid if mask is None else valid & mask)

    @classmethod
    def last_of_episode(
        cls, state: State, env: Array, episodes_ago: Array, valid: Array
    ) -> Position:
        """The newest step of the episode that has so many later ones in its env."""
        cursor, ring = state.cursor.of(env), state.episodes
        episode = ring.read(env, ring.behind(cursor.episode_slot, episodes_ago))
        return cls.of(state, env, (cursor.serial - episode.last_serial).astype(jnp.int32), valid)

    def only(self, condition: Array) -> Position:
        return Position(self.env, self.ago, self.valid & condition)

    def slot(self, state: State) -> Array:
        return state.steps.behind(take(state.cursor.step_slot, self.env), self.ago)

    def index(self, state: State) -> Index:
        cursor = state.cursor.of(self.env)
        serial = cursor.serial - self.ago.astype(jnp.uint32)
        index = Index(self.env + state.first_env, serial, cursor.era_of(serial))
        return zero_unless(self.valid, index)


def split_rank(counts: Array, rank: Array) -> tuple[Array, Array]:
    """The group of `rank` and its rank there, for groups of these `counts` numbered through.

    `rank` must be below the total, unless that is 0.
    """

    def by_division() -> tuple[Array, Array]:
        group = lax.div(rank, counts[0])
        return group, rank - group * counts[0]

    def by_search(*, unroll: bool) -> tuple[Array, Array]:
        """A binary search, over groups padded to a power of two with ones that no rank reaches."""
        bits = (len(counts) - 1).bit_length()
        firsts = jnp.cumsum(counts, dtype=jnp.int32) - counts
        firsts = jnp.pad(firsts, (0, 2**bits - len(counts)), constant_values=2**31 - 1)

        # `searchsorted` carries two bounds, which takes more kernels than one bit at a time.
        def with_bit(group: Array, bit: Array) -> tuple[Array, None]:
            return jnp.where(take(firsts, group + bit) <= rank, group + bit, group), None

        start = varying_with((counts, rank), jnp.zeros_like(rank))
        highest_first = jnp.asarray([2**i for i in reversed(range(bits))], jnp.int32)
        group, _ = lax.scan(with_bit, start, highest_first, unroll=unroll)
        return group, rank - take(firsts, group)

    if len(counts) == 1:
        return jnp.zeros_like(rank), computed_once(rank)
    if len(counts) <= _FEW_GROUPS:
        rank = computed_once(rank)
        return computed_once(by_search(unroll=True))
    # Both give the same answer, and envs usually hold equal counts. An accelerator always searches,
    # as it would wait for the host at a branch or a loop.
    all_equal = (counts == counts[0]).all() & (counts[0] > 0)
    return lax.platform_dependent(
        cpu=lambda: computed_once(
            lax.cond(all_equal, by_division, lambda: by_search(unroll=False))
        ),
        default=lambda: by_search(unroll=True),
    )
