"""A view and a strategy of a user's own."""

from typing import assert_type

import jax
import jax.numpy as jnp

import jaxreplay as jrp


@jrp.settings
class ActionChunk(jrp.View):
    length: int = jrp.static()

    def read(self, reader: jrp.Reader) -> dict[str, jax.Array]:
        return {"actions": reader.step(jnp.arange(self.length)).action}


@jrp.settings
class Ahead(jrp.goals.Strategy):
    steps: int

    def choose(self, key: jax.Array, reader: jrp.Reader) -> int:
        return self.steps


key = jax.random.key(0)
state = jrp.init(jrp.Step(0.0, 1, 1.0, 0.5, False, False), capacity=10)
batch = assert_type(jrp.sample(state, key, 2, ActionChunk(4)), jrp.CustomBatch)
assert_type(jrp.sample_goals(state, key, batch.index, Ahead(2)), jrp.Goals)
