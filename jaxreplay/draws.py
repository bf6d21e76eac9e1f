"""Which transitions a batch holds."""

import jax.numpy as jnp
from jax import Array, lax

from jaxreplay import randomness
from jaxreplay.episodes.index import Place
from jaxreplay.storage.gather import computed_once, take


def uniform(keys: Array, counts: Array) -> Place:
    """One transition for each key, uniform over the newest `counts[env]` of all envs."""
    total = counts.sum(dtype=jnp.int32)
    rank = randomness.below(keys, total)

    def by_division() -> tuple[Array, Array]:
        env = lax.div(rank, counts[0])
        return env, rank - env * counts[0]

    def by_search() -> tuple[Array, Array]:
        firsts = jnp.cumsum(counts, dtype=jnp.int32) - counts
        env = jnp.searchsorted(firsts, rank, side="right").astype(jnp.int32) - 1
        return env, rank - take(firsts, env)

    # Both give the same answer, and envs usually advance together.
    evenly_filled = (counts == counts[0]).all() & (total > 0)
    env, ago = computed_once(lax.cond(evenly_filled, by_division, by_search))
    return Place(env, ago, jnp.broadcast_to(total > 0, env.shape))
