"""Prioritized replay: its settings, and the write that follows each learning step."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay._src.base.arguments import non_negative
from jaxreplay._src.base.pytrees import settings, store
from jaxreplay._src.episodes.index import Index, Place, check_index
from jaxreplay._src.episodes.state import State, check_state
from jaxreplay._src.functions.write import Write, write
from jaxreplay._src.inputs.casting import as_array, is_real
from jaxreplay._src.inputs.schema import conform_mask, index_axes
from jaxreplay._src.priorities.masses import with_errors
from jaxreplay._src.views.base import View, check_view


@settings
class Priority:
    """Makes `sample` draw in proportion to the mass `(|error| + epsilon) ** alpha`.

    Attributes:
        alpha, epsilon: Both may be traced. With 1 and 0, priorities are taken as given.
        view: The view to draw, if it leaves out starts in the middle of the buffer: `Episodes`,
            `boundary="inside"` or a stride. Only its starts then have a mass.
    """

    alpha: Any = 0.6
    epsilon: Any = 1e-6
    view: View[Any] | None = None

    def __post_init__(self) -> None:
        store(self, alpha=non_negative("alpha", self.alpha))
        store(self, epsilon=non_negative("epsilon", self.epsilon))
        if self.view is not None:
            check_view(self.view)


def update_priorities(
    state: State, index: Index, errors: Any, *, mask: Any = None, donate: bool = False
) -> State:
    """Sets the mass of each transition of `index` from its error.

    For a repeated index the largest error wins. An error that is not finite counts as the call's
    smallest, and in `state.skipped_priorities`. A state without priorities is returned as it is.

    Args:
        errors, mask: In the shape of `index`.
        donate: Outside `jit`, updates in place and consumes `state`.

    >>> import jaxreplay as jrp
    >>> state = jrp.init_items(0, capacity=10, priority=jrp.Priority(alpha=1, epsilon=0))
    >>> state = jrp.extend(state, [7, 8])
    >>> index = jrp.locate(state, [0, 1])
    >>> jrp.get(jrp.update_priorities(state, index, [1.0, -3.0]), index).probability.tolist()
    [0.25, 0.75]
    """
    check_state(state)
    checked = priorities_write(index, errors, mask)
    return state if state.priorities is None else write(state, checked, donate)


def priorities_write(index: Index, errors: Any, mask: Any) -> Write:
    check_index(index)
    errors, mask = as_array("errors", errors), conform_mask(mask, index_axes(index.shape))
    if errors.shape != index.shape:
        raise ValueError(
            f"errors must have the shape of index, {index.shape}, got {errors.shape}. Reduce them "
            "to one number for each row."
        )
    if not is_real(errors.dtype):
        raise TypeError(f"errors must be real numbers, got {errors.dtype}.")
    if isinstance(errors, np.ndarray):
        errors = np.asarray(errors, np.float32)
    return Write(_update, (index, errors, mask))


def _update(state: State, index: Index, errors: Array, mask: Array | None) -> State:
    return with_errors(state, Place.find(state, index, mask), errors.astype(jnp.float32))
