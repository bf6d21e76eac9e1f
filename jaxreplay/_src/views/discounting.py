"""Discounted sums, in at least float32: a 16-bit float cannot even hold 0.99."""

import dataclasses
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._src.base.compiler import summed
from jaxreplay._src.base.pytrees import along_leading_axes, at_least_float32, zero_unless


def powers(gamma: Any, highest: int, reward_dtype: Any) -> Array:
    """`[gamma**0, ..., gamma**highest]`, in a dtype fit for summing such rewards."""
    gamma = jnp.asarray(gamma, at_least_float32(reward_dtype))
    return lax.associative_scan(jnp.multiply, jnp.where(jnp.arange(highest + 1) == 0, 1, gamma))


def discounted_sum(rewards: Array, discounts: Array, steps: Array) -> Array:
    """The sum of `discounts[k] * rewards[k]` over `k < steps`."""
    terms = along_leading_axes(discounts[: len(rewards)], rewards) * rewards.astype(discounts.dtype)
    return summed(zero_unless(jnp.arange(len(rewards), dtype=jnp.int32) < steps, terms))


def while_alive(terminated: Array) -> Array:
    """For `terminated[time, *agents]`: whether the agent was not terminated at an earlier step."""
    flags = terminated.astype(jnp.int32)
    return lax.associative_scan(jnp.add, flags) == flags


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class DiscountNeedsGamma:
    """Stands for `batch.discount` where the view has no `gamma`, and says so when it is used."""

    # NumPy then leaves arithmetic to the methods below.
    __array_ufunc__ = None

    def __bool__(self) -> bool:
        return False

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(_NEEDS_GAMMA)

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _refuse
    __pow__ = __neg__ = __gt__ = __lt__ = __getitem__ = __float__ = __array__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_NEEDS_GAMMA)


_NEEDS_GAMMA = (
    "batch.discount needs a discount factor. Draw with a view that has one, as in "
    "sample(state, key, 256, jaxreplay.Transitions(gamma=0.99))."
)
