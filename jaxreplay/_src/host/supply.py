"""Whether a `Buffer` holds enough for a draw, with as few waits for the device as can be."""

from typing import Any

import jax

from jaxreplay._src.base.arguments import scalar, traceable_count
from jaxreplay._src.functions.request import (
    Request,
    falls_short,
    request_for,
    shortage,
    stays_possible,
)
from jaxreplay._src.functions.sample import can_sample
from jaxreplay._src.host.keeper import Keeper
from jaxreplay._src.views.base import Batch, View


class Supply:
    """Remembers the answers for each kind of draw."""

    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper
        # For each kind that has once been possible, whether it will stay so.
        self._lasting: dict[Any, bool] = {}
        self._too_early: set[Any] = set()

    def forget(self) -> None:
        """For when the state has changed by other means than writes."""
        self._lasting.clear()
        self._too_early.clear()

    def reaches(self, minimum: int, view: View[Any] | None, prioritized: Any, newest: Any) -> bool:
        """`can_sample`."""
        if newest is not None:
            newest = traceable_count("newest", newest)
        # With its type, since 5.0 must raise even though it equals 5.
        needed = type(minimum), scalar("minimum", minimum)
        name = needed, jax.tree.structure(view), prioritized, newest is None
        if self._lasting.get(name):
            return True
        # Only once the function has been called, since it raises for a draw that can never be made.
        if name in self._too_early and self._keeper.sizes().sum() < minimum:
            return False
        options = {"prioritized": prioritized, "newest": newest}
        with self._keeper.reading() as state:
            if enough := can_sample(state, minimum, view, **options).item():
                self._too_early.discard(name)
                self._note(name, request_for(state, state.shards.count, view, **options), minimum)
            else:
                self._too_early.add(name)
        return enough

    def check(self, request: Request, batch: Batch) -> None:
        """Raises if too few transitions were eligible for this batch."""
        name = jax.tree.structure(request)
        if self._lasting.get(name):
            return
        if falls_short(request, batch):
            with self._keeper.reading() as state:
                raise shortage(state, request)
        self._note(name, request, request.needed)

    def _note(self, name: Any, request: Request, needed: int) -> None:
        if name not in self._lasting:
            with self._keeper.reading() as state:
                self._lasting[name] = stays_possible(state, request, needed)
