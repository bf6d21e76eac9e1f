"""The arguments of a draw, checked, and whether a buffer holds enough for it."""

import math
from collections.abc import Sequence
from typing import Any, TypedDict

import jax
import numpy as np
from jax import Array

from jaxreplay._src.base.arguments import Scalar, fraction, positive_int, traceable_count
from jaxreplay._src.base.devices import allowing
from jaxreplay._src.base.pytrees import record, static
from jaxreplay._src.draws.eligibility import Eligibility
from jaxreplay._src.episodes.state import State
from jaxreplay._src.functions.calls import jit_on_state
from jaxreplay._src.functions.read import size, view_or_default
from jaxreplay._src.goals.hindsight import Hindsight, check_hindsight
from jaxreplay._src.priorities.draw import sampler_for
from jaxreplay._src.views.base import Batch, View, eligibility_of

BatchSize = int | Sequence[int]


class DrawOptions(TypedDict, total=False):
    """The keyword arguments of `sample`."""

    replace: bool
    beta: Scalar
    prioritized: bool | None
    hindsight: Hindsight | None
    newest: Scalar | None


@record
class Request:
    """The arguments of `sample` after the key. A `Buffer` runs these too."""

    view: View[Any]
    beta: Any
    """None for a uniform draw."""
    hindsight: Hindsight | None
    newest: Any
    shape: tuple[int, ...] = static()
    replace: bool = static()

    @property
    def needed(self) -> int:
        """How many transitions must be eligible."""
        return 1 if self.replace else math.prod(self.shape)

    @property
    def rule(self) -> Eligibility:
        return eligibility_of(self.view, self.newest)


def request_for(
    state: State,
    batch_size: BatchSize,
    view: View[Any] | None,
    *,
    replace: bool = True,
    beta: Scalar = 1.0,
    prioritized: bool | None = None,
    hindsight: Hindsight | None = None,
    newest: Scalar | None = None,
    **unknown: Any,
) -> Request:
    if unknown:
        raise TypeError(
            f"A draw has no option {', '.join(unknown)}. It takes "
            f"{', '.join(DrawOptions.__annotations__)}; others belong to a view, as in "
            "Transitions(n_steps=3, gamma=0.99)."
        )
    view = view_or_default(state, view)
    sizes = batch_size if isinstance(batch_size, Sequence) else (batch_size,)
    shape = tuple(positive_int("batch_size", n) for n in sizes)
    if state.sharding and (not shape or shape[-1] % state.shards.count):
        raise ValueError(
            f"The last axis of batch_size must be a multiple of the {state.shards.count} shards, "
            f"which each draw an equal share; got {batch_size}."
        )
    beta = fraction("beta", beta)
    by_mass = _is_prioritized(state, view, prioritized, replace)
    if hindsight is not None:
        check_hindsight(hindsight)
    if newest is not None:
        newest = traceable_count("newest", newest)
    return Request(view, beta if by_mass else None, hindsight, newest, shape, bool(replace))


def _is_prioritized(state: State, view: View[Any], prioritized: bool | None, replace: bool) -> bool:
    """Resolves the option `prioritized`, and refuses a prioritized draw that cannot be made."""
    if not (state.priorities is not None if prioritized is None else prioritized):
        return False
    if state.priorities is None:
        raise ValueError("prioritized=True needs a state made with priority=jaxreplay.Priority().")
    if not replace:
        raise ValueError("replace=False draws uniformly, so pass prioritized=False as well.")
    if not state.priorities.serve(view.starts):
        raise ValueError(
            f"This state keeps priorities for {state.priorities.starts}, but {view} starts at "
            "other transitions. Give init Priority(view=...) with this view, or pass "
            "prioritized=False to sample and can_sample."
        )
    return True


@jit_on_state()
def count_eligible(state: State, request: Request) -> tuple[Array, Array]:
    """How many transitions are eligible, and whether any of them can be drawn."""

    def on_shard(state: State, request: Request) -> tuple[Array, Array]:
        total = request.rule.among(state).total
        mass = total if request.beta is None else sampler_for(state, request.rule).total
        return state.shards.sum(total), state.shards.max(mass) > 0

    return state.shards.read(on_shard, state, request, axis=None)


def stays_possible(state: State, request: Request, needed: float) -> bool:
    """Whether no write can take the transitions that can be drawn back below `needed`.

    A caller that has once seen that many then need not wait for the device to check again.
    """
    if not request.rule.stays_at_least(state, needed):
        return False
    return request.beta is None or state.priorities is None or state.priorities.are_never_zero()


def falls_short(request: Request, batch: Batch) -> bool:
    """Whether too few transitions were eligible. This waits for the draw."""
    with allowing(jax.transfer_guard_device_to_host):
        valid = np.asarray(batch.valid) if batch.valid.is_fully_addressable else batch.valid
    return not (valid.any() if request.replace else valid.all())


def shortage(state: State, request: Request) -> ValueError:
    """The error for a draw that fell short."""
    needed = request.needed
    held, total = map(int, jax.device_get((size(state), count_eligible(state, request)[0])))
    if total < needed:
        cause = f"{total} of the {held} held are eligible" if held else "the buffer is empty"
    elif needed > 1:
        cause = f"one of the {state.shards.count} shards has less than its share"
    else:
        return ValueError(
            f"All {total} eligible transition(s) have priority 0. Use an epsilon above 0."
        )
    remedy = (
        "Add steps first"
        if request.newest is None
        else "Raise newest, which the envs share, or add steps if the buffer holds fewer"
    )
    return ValueError(
        f"This draw needs {needed} transition(s), but {cause}. {remedy}; can_sample says when "
        "there are enough."
    )
