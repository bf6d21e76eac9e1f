"""The examples' network, and one step of training it."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

Params = list[tuple[Array, Array]]
optimizer = optax.adam(1e-3)


def apply(params: Params, inputs: Array) -> Array:
    *hidden, (last_weights, last_bias) = params
    for weights, bias in hidden:
        inputs = jax.nn.relu(inputs @ weights + bias)
    return inputs @ last_weights + last_bias


class Network(NamedTuple):
    params: Params
    target_params: Params
    optimizer_state: Any

    @classmethod
    def init(cls, key: Array, *sizes: int) -> Network:
        weights = jax.nn.initializers.lecun_normal()
        keys = jax.random.split(key, len(sizes) - 1)
        params = [
            (weights(layer_key, shape), jnp.zeros(shape[1]))
            for layer_key, shape in zip(keys, itertools.pairwise(sizes), strict=True)
        ]
        return cls(params, jax.tree.map(jnp.copy, params), optimizer.init(params))

    def descend(self, loss: Callable[[Params], Array]) -> Network:
        updates, state = optimizer.update(jax.grad(loss)(self.params), self.optimizer_state)
        params = optax.apply_updates(self.params, updates)
        return self._replace(params=params, optimizer_state=state)

    def move_target(self, rate: float) -> Network:
        return self._replace(
            target_params=optax.incremental_update(self.params, self.target_params, rate)
        )
