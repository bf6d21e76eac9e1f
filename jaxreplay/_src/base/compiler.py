"""Ways to keep XLA from repeating work, making copies and moving values one at a time."""

import contextvars
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.xla_metadata import xla_metadata_call

from jaxreplay._src.base.bits import as_bits

# LLVM never vectorizes narrower rows, and vectorizes wider ones without help.
VECTORIZED_WIDTHS = range(16, 72)
_VECTORIZED_DTYPES = (jnp.float32, jnp.uint8, jnp.uint16, jnp.uint32)
# Up to this many are worth writing out one by one. More would only take longer to compile.
FEW_TERMS = 8
# On a CPU, XLA reduces a lone array with longer rows in several passes.
ONE_PASS_WIDTH = 32
# With more rows than this, starting a kernel costs little beside running it.
_FEW_ROWS = 512

# `jit` does not trace anew when this changes, which can cost speed but changes no result.
_in_one_kernel = contextvars.ContextVar("in_one_kernel", default=False)


def in_one_kernel[T](function: Callable[[], T], rows: int) -> T:
    """`function()`. If it works on few `rows`, a CPU runs all its small kernels as one.

    XLA would otherwise start each by itself and spread them over threads, which takes longer than
    their work. The mark is the one that XLA gives its own small loops, and it changes no result.
    `function` may only read the storage: for a write in there, XLA can copy all of it.
    """
    # JAX 0.11: it fails to compile some marked operations. 0.12.2 is the first known to work.
    if rows > _FEW_ROWS or jax.__version_info__ < (0, 12, 2):
        return function()
    traced_once = jax.jit(function)
    marked = xla_metadata_call(traced_once, xla_cpu_small_call=True, inlineable=False)
    with _in_one_kernel.set(True):
        return lax.platform_dependent(cpu=marked, default=traced_once)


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


def summed(values: Array) -> Array:
    """The sum over the first axis. A few additions join other kernels, and a reduction does not."""
    if 0 < len(values) <= FEW_TERMS:
        return functools.reduce(jnp.add, values)
    return values.sum(0, dtype=values.dtype)


def largest_of_each(a: Array, b: Array) -> tuple[Array, Array]:
    """The largest value along the last axis of each, and at least 0.

    On a CPU, XLA reduces two arrays in one kernel. For a lone one it may take several passes, or
    call a library, which `in_one_kernel` cannot hold.
    """
    zeros = jnp.zeros((), a.dtype), jnp.zeros((), b.dtype)
    larger = functools.partial(jax.tree.map, lax.max)
    return lax.platform_dependent(
        cpu=lambda: lax.reduce((a, b), zeros, larger, [a.ndim - 1]),
        default=lambda: (a.max(-1, initial=0), b.max(-1, initial=0)),
    )


def true_after(values: Array) -> Array:
    """True, but the compiler must work out `values` to know that.

    JAX 0.11: it copies an array that is both read and written, unless the write depends on every
    earlier read. Putting this in a write's mask makes it depend on the reads behind `values`.
    """
    return values[(0,) * values.ndim].astype(jnp.float32) > -jnp.inf


def vectorized(rows: Array) -> Array:
    """`rows` unchanged, but the CPU kernel that makes them uses vector instructions.

    LLVM, which compiles those kernels, unrolls a short loop over a row. The row then moves one
    value at a time, and the processor cannot look ahead to the next rows while it waits for memory.
    So this adds a test that always passes, whose many multiplications make the loop too long to
    unroll. LLVM vectorizes it instead, then works the test out and drops it. Rows that this cannot
    help get no test.
    """
    helps = rows.shape[-1] in VECTORIZED_WIDTHS and rows.dtype in _VECTORIZED_DTYPES
    # Within `in_one_kernel`, LLVM unrolls no loop. It needs no test there, and could not drop one.
    return _with_test(rows) if helps and not _in_one_kernel.get() else rows


@jax.jit
def _with_test(rows: Array) -> Array:
    def on_cpu() -> Array:
        # Without a zero that depends on `rows`, XLA would move the test to a kernel of its own.
        zero = as_bits(rows).astype(jnp.uint32) * 2 & 1
        column = lax.broadcasted_iota(jnp.uint32, rows.shape, rows.ndim - 1) + zero
        # It is never 2: the power of an odd number is odd, and that of an even one overflows to 0.
        return jnp.where(column**255 != 2, rows, jnp.zeros_like(rows))

    return lax.platform_dependent(cpu=on_cpu, default=lambda: rows)
