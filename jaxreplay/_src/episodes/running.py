"""Totals over the time axis of a block of steps."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._src.base.compiler import summed

_CUMULATIVE: dict[Any, Any] = {
    jnp.add: lax.cumsum,
    jnp.maximum: lax.cummax,
    jnp.minimum: lax.cummin,
}


def counted(flags: Array) -> Array:
    """How many of each env's `flags` are set."""
    return summed(flags.astype(jnp.int32))


def running(
    operation: Callable[[Array, Array], Array], values: Array, reverse: bool = False
) -> Array:
    """A cumulative sum, maximum or minimum over time."""

    def in_order() -> Array:
        def step(total: Array, value: Array) -> tuple[Array, Array]:
            return (operation(total, value),) * 2

        first = values[-1 if reverse else 0]
        start = jnp.zeros_like(first) if operation is jnp.add else first
        return lax.scan(step, start, values, reverse=reverse)[1]

    # On a CPU, XLA's own cumulative operations are slower than a plain loop.
    if len(values) <= 4:
        return lax.associative_scan(operation, values, reverse=reverse)
    in_parallel = _CUMULATIVE[operation]
    return lax.platform_dependent(
        cpu=in_order, default=lambda: in_parallel(values, reverse=reverse)
    )
