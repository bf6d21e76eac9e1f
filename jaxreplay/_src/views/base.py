"""What every view and every batch have in common."""

import abc
import dataclasses
from typing import Any

import jax
from jax import Array

from jaxreplay._src.base.arguments import check_pytree, check_type
from jaxreplay._src.base.pytrees import PyTree, Replaceable, record, without_weak_type
from jaxreplay._src.draws.eligibility import Eligibility
from jaxreplay._src.draws.starts import Starts
from jaxreplay._src.episodes.index import Index
from jaxreplay._src.episodes.reader import Reader

# Views leave these fields out; `sample` and `get` fill them in.
_LATER: Any = None


@record
class Batch(Replaceable):
    """Rows read from a buffer. Every leaf leads with the batch axes.

    Attributes:
        index: The transition that each row was read around.
        weight: The importance weight: 1 unless the draw was prioritized, and 0 for an invalid row.
        probability: The chance that one draw picks this transition. It is `None` for uniform draws
            of `Episodes`, `"inside"` and strides within episodes, whose starts are not counted.
        valid: False where the row could not be filled. Such a row holds zeros.
        relabeled: Whether hindsight gave the row a new goal.
        goal_index: The transition that gave that goal; it names nothing in other rows.
        view: The view that read the row, which `relabel` reads it through again. To join batches
            of different views, first drop it with `batch.replace(view=None)`.

    Examples:
        >>> import jaxreplay as jrp
        >>> step = jrp.Step(0.0, 1, 1.0, 0.5, False, False)
        >>> state = jrp.add(jrp.init(step, capacity=10), step)
        >>> batch = jrp.get(state, jrp.locate(state, [0, 1]))
        >>> batch.valid.tolist(), batch.weight.tolist()
        ([True, False], [1.0, 0.0])
    """

    _: dataclasses.KW_ONLY
    index: Index = _LATER
    weight: Array = _LATER
    probability: Array = _LATER
    valid: Array = _LATER
    relabeled: Array = _LATER
    goal_index: Index = _LATER
    view: View[Any] = _LATER

    def _repr_html_(self) -> str:
        from jaxreplay._src.inspect.html import batch_html

        return batch_html(self)


@record
class CustomBatch(Batch):
    """Rows of a view of your own, with the fields of every `Batch`.

    Attributes:
        data: What the view's `read` returned, with the batch axes in front of every leaf.

    Examples:
        >>> import jaxreplay as jrp
        >>> @jrp.settings
        ... class Change(jrp.View):
        ...     def read(self, reader):
        ...         return reader.obs(1) - reader.obs(0)
        >>> step = jrp.Step(0.0, 1, 1.0, 0.5, False, False)
        >>> state = jrp.add(jrp.init(step, capacity=10), step)
        >>> float(jrp.get(state, jrp.locate(state, 0), Change()).data)
        0.5
    """

    data: PyTree


class View[RowBatch: Batch = CustomBatch](abc.ABC):
    """Says what a row holds. For a view of your own, subclass it under `@settings`.

    A view is a pytree of scalars, which may be traced. Define `read`, and override the attributes
    that apply.

    Attributes:
        history: How many earlier steps a row needs. One that has lost any to eviction is not drawn.
        lookahead: How many later steps a row waits for, unless its episode ends sooner.
        span: The most steps that a row covers, from the drawn one on. Hindsight looks that far for
            a step at which the new goal ends the episode.
        starts: Which transitions a row may start at.

    Examples:
        >>> import jaxreplay as jrp
        >>> @jrp.settings
        ... class WithPrevious(jrp.View):
        ...     history = 1
        ...     def read(self, reader):
        ...         return {"previous": reader.obs(-1), "obs": reader.obs(0)}
        >>> WithPrevious().history, WithPrevious().starts == jrp.Starts()
        (1, True)
    """

    history: Any = 0
    lookahead: Any = None
    span: Any = None
    starts: Any = Starts()

    @abc.abstractmethod
    def read(self, reader: Reader) -> PyTree:
        """Reads one row, with no batch axis.

        Args:
            reader: The drawn transition and the episode around it.

        Returns:
            Any pytree, which becomes `batch.data`.
        """


def check_view(view: View[Any]) -> None:
    check_type("view", view, View, "Pass one such as jaxreplay.Transitions().")
    check_pytree("view", view)
    if any(getattr(leaf, "ndim", 0) for leaf in jax.tree.leaves(view)):
        raise ValueError(
            "view must have scalar settings, but holds an array. Use jax.vmap to sweep a setting, "
            "and pass the view itself in place of batch.view."
        )


def eligibility_of(view: View[Any], newest: Any = None) -> Eligibility:
    return Eligibility(view.starts, view.history, view.lookahead, newest)


def read_row[BatchT: Batch](view: View[BatchT], reader: Reader) -> BatchT:
    """One row, without the fields of every batch."""
    row = view.read(reader)
    # The built-in views give batches with fields of their own.
    batch: Any = row if isinstance(row, Batch) else CustomBatch(row)
    return jax.tree.map(without_weak_type, batch)
