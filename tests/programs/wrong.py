"""Each line that ends in "# wrong" must be rejected, and no other."""

import jax

import jaxreplay as jrp

key = jax.random.key(0)
step = jrp.Step(0.0, 1, 1.0, 0.5, False, False)
state, items = jrp.init(step, capacity=10), jrp.init_items(0, capacity=10)

print(jrp.sample(items, key, 2).obs)  # wrong
print(jrp.sample(jrp.add(state, step), key, 2).data)  # wrong
print(jrp.Buffer(step, capacity=10).sample(2).mask)  # wrong
jrp.Transitions(gamma="0.99")  # wrong
jrp.Sequences(4, boundary="across")  # wrong
jrp.get(state, 0)  # wrong
jrp.datasets.from_d4rl("data.hdf5", spare_capacty=10)  # wrong
jrp.sample(state, key, 2, betta=0.4)  # wrong
jrp.Buffer(step, capacity=10, num_env=2)  # wrong
jrp.Buffer(step, capacity=10).sample(2, betta=0.4)  # wrong
