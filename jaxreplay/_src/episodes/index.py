"""Lasting names for transitions."""

from collections.abc import Iterator
from typing import Any

import jax
from jax import Array

from jaxreplay._src.base.arguments import check_type
from jaxreplay._src.base.pytrees import record


@record
class Index:
    """Names transitions for good: once one is evicted, its index reads as invalid.

    It has a `shape`. Subscript it like an array to pick some of them.

    Attributes:
        env: The env that made the transition.
        serial: Counts that env's steps from 1, modulo 2**32. An all-zero index names nothing.
        era: How often `serial` had wrapped.

    Examples:
        >>> import jaxreplay as jrp
        >>> step = jrp.Step(0.0, 1, 1.0, 0.5, False, False)
        >>> index = jrp.locate(jrp.add(jrp.init(step, capacity=10), step), [0, 1])
        >>> int(index[0].serial), int(index[1].serial)
        (1, 0)
    """

    env: Array
    serial: Array
    era: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.env.shape

    def __getitem__(self, which: Any) -> Index:
        return jax.tree.map(lambda leaf: leaf[which], self)

    def __iter__(self) -> Iterator[Index]:
        # Without this, Python iterates by subscripting until an IndexError. That never comes, since
        # JAX clamps a subscript that is out of bounds.
        return (self[i] for i in range(len(self.env)))


def check_index(index: Index) -> None:
    remedy = "Take it from a batch, or from locate(state, position)."
    check_type("index", index, Index, remedy)
    shapes = [
        () if isinstance(part, int) else getattr(part, "shape", type(part))
        for part in vars(index).values()
    ]
    if len(set(shapes)) > 1 or not isinstance(shapes[0], tuple):
        raise ValueError(f"index must hold three arrays of one shape, got {shapes}. {remedy}")
    for part in vars(index).values():
        if not isinstance(part, int) and part.dtype.kind not in "iu":
            raise TypeError(f"index must hold integers, got {part.dtype}. {remedy}")
