"""The pure functions. `assert_type` also fails where a type has decayed to `Any`."""

from typing import assert_type

import jax
import jax.numpy as jnp

import jaxreplay as jrp

key = jax.random.key(0)
step = jrp.Step(0.0, 1, 1.0, 0.5, False, False)
state = jrp.add(jrp.init(step, capacity=10), step.replace(reward=2.0), errors=1.0)
items = jrp.extend(jrp.init_items(0, capacity=10), [7, 8], mask=[True, False])

print(jrp.sample(items, key, 2).data)
assert_type(jrp.sample(state, key, 2), jrp.TransitionBatch)
assert_type(jrp.sample(state, key, (4, 2), view=None, newest=5), jrp.TransitionBatch)
assert_type(jrp.sample(state, key, 2, jrp.Sequences(4)).timesteps, jrp.Timesteps)
assert_type(jrp.get(state, jrp.locate(state, [0])[0], jrp.Episodes(4)), jrp.EpisodeBatch)

hindsight = jrp.Hindsight(jrp.goals.DistanceReward(0.05), strategy=jrp.goals.Geometric(0.9))
batch = jrp.sample(state, key, 2, jrp.Transitions(3, gamma=jnp.asarray(0.9)), hindsight=hindsight)
assert_type(jrp.relabel(state, key, batch, hindsight).replace(view=None), jrp.TransitionBatch)

steps, mask, bookmark, missed = jrp.since(state, None, 4)
assert_type(jrp.since(jrp.extend(state, steps, mask=mask), bookmark, 4).closed, jax.Array)


def learn(state: jrp.State, view: jrp.View | None = None) -> jrp.State:
    batch = jrp.sample(state, key, 2, view)
    return jrp.update_priorities(state, batch.index, batch.weight)


learn(state)
learn(items)
