"""A loop in Python."""

from typing import assert_type

import gymnasium

import jaxreplay as jrp
from jaxreplay.gymnasium import Recorder

step = jrp.Step(0.0, 1, 1.0, 0.5, False, False)
buffer = jrp.Buffer(step, capacity=10, seed=1, priority=jrp.Priority())
assert_type(buffer.sample(2, beta=0.4), jrp.TransitionBatch)
assert_type(next(buffer.batches(2)), jrp.TransitionBatch)
assert_type(next(buffer.batches(2, jrp.Sequences(4), ahead=2)), jrp.SequenceBatch)
assert_type(jrp.Buffer({"value": 0.0}, capacity=10).sample(2), jrp.ItemBatch)
assert_type(jrp.diagnose(buffer), list[jrp.Finding])

env = Recorder(gymnasium.make("CartPole-v1"), capacity=10)
obs, info = env.reset(seed=0)
obs, reward, terminated, truncated, info = env.step(env.action_space.sample())
print(env.buffer.sample(2).obs)
