"""Ways to keep XLA from repeating work and from making copies."""

import jax
import jax.numpy as jnp
from jax import Array, lax


def computed_once[T](values: T) -> T:
    """`values`, worked out in a kernel of their own.

    On a CPU, XLA would otherwise copy their computation into each kernel that uses them. On a GPU
    that costs less than another launch.
    """
    return lax.platform_dependent(
        cpu=lambda: lax.optimization_barrier(values), default=lambda: values
    )


def copied_together[T](integers: T) -> T:
    """A copy of a pytree of 32-bit integers of one shape, made in one kernel.

    XLA copies each array that is still read after its update, in a kernel of its own. Reading from
    this one copy leaves it none to make.
    """
    leaves, treedef = jax.tree.flatten(integers)
    stacked = lax.optimization_barrier(jnp.stack(leaves, dtype=jnp.uint32))
    copies = [x.astype(y.dtype) for x, y in zip(stacked, leaves, strict=True)]
    return jax.tree.unflatten(treedef, copies)


def true_after(values: Array) -> Array:
    """True, but the compiler must work out `values` to know that.

    JAX 0.11: it copies an array that is both read and written, unless the write depends on every
    earlier read. Putting this in a write's mask makes it depend on the reads behind `values`.
    """
    return values[(0,) * values.ndim].astype(jnp.float32) > -jnp.inf
