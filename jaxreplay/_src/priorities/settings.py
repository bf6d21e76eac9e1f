"""What a user says about priorities when making a buffer."""

from typing import Any

from jaxreplay._src.base.arguments import Scalar, non_negative
from jaxreplay._src.base.pytrees import settings, store
from jaxreplay._src.draws.starts import Starts
from jaxreplay._src.views.base import View, check_view


@settings
class Priority:
    """Makes `sample` draw in proportion to the mass `(|error| + epsilon) ** alpha`.

    Attributes:
        alpha: From 0, for uniform draws, to 1 or more. It may be traced.
        epsilon: Keeps an error of 0 drawable, and may be traced. With `alpha=1, epsilon=0`,
            priorities are taken as given.
        view: The view to draw, if it leaves out starts in the middle of the buffer: `Episodes`,
            `boundary="inside"` or a stride. Only its starts then have a mass.

    Examples:
        >>> import jaxreplay as jrp
        >>> state = jrp.init_items(0, capacity=10, priority=jrp.Priority(alpha=1, epsilon=0))
        >>> state = jrp.extend(state, [7, 8], errors=[1.0, 3.0])
        >>> jrp.get(state, jrp.locate(state, [0, 1])).probability.tolist()
        [0.25, 0.75]
    """

    alpha: Scalar = 0.6
    epsilon: Scalar = 1e-6
    view: View[Any] | None = None

    def __post_init__(self) -> None:
        store(self, alpha=non_negative("alpha", self.alpha))
        store(self, epsilon=non_negative("epsilon", self.epsilon))
        if self.view is not None:
            check_view(self.view)

    @property
    def starts(self) -> Starts:
        """The transitions that get a mass."""
        return Starts() if self.view is None else self.view.starts.prioritized_starts
