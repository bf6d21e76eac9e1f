"""New goals for a batch that was drawn earlier. Each row is read again, through its own view."""

from jax import Array

from jaxreplay._src.base.arguments import check_key, check_type
from jaxreplay._src.base.pytrees import is_concrete, select
from jaxreplay._src.draws.eligibility import Eligibility
from jaxreplay._src.episodes.position import Position
from jaxreplay._src.episodes.reader import Reader
from jaxreplay._src.episodes.state import State
from jaxreplay._src.functions.calls import check_state, jit_on_state, map_index
from jaxreplay._src.functions.unchanged import check_types, check_values
from jaxreplay._src.goals.hindsight import (
    Hindsight,
    check_hindsight,
)
from jaxreplay._src.goals.relabeling import Chances, read_relabeled
from jaxreplay._src.views.base import Batch


def relabel[BatchT: Batch](state: State, key: Array, batch: BatchT, hindsight: Hindsight) -> BatchT:
    """Gives new goals to a batch that was drawn earlier, by reading its rows again.

    `sample(..., hindsight=)` does the same in one read.

    Args:
        state: The buffer.
        key: A PRNG key.
        batch: From `sample` or `get` on this buffer, before any change to its values.
        hindsight: The task, the strategy and the chance that a row is relabeled.

    Returns:
        A batch of the same type. A relabeled row equals the row that would have been read had its
        episode been recorded under the new goal. The other rows, and those evicted since, are
        unchanged.

    Raises:
        ValueError: Outside `jit`, if the batch's observations, actions, rewards, `terminated` or
            `discount` were changed. Changed extras cannot be noticed.

    Examples:
        >>> import jax, jaxreplay as jrp
        >>> obs = {"achieved_goal": 0.0, "desired_goal": 9.0}
        >>> step = jrp.Step(obs, 1, -1.0, obs | {"achieved_goal": 0.5}, False, False)
        >>> state = jrp.add(jrp.init(step, capacity=10), step)
        >>> hindsight = jrp.Hindsight(jrp.goals.DistanceReward(0.1), probability=1)
        >>> batch = jrp.get(state, jrp.locate(state, 0))
        >>> batch = jrp.relabel(state, jax.random.key(0), batch, hindsight)
        >>> float(batch.obs["desired_goal"]), float(batch.reward)
        (0.5, 0.0)
    """
    check_state(state)
    check_key(key)
    check_type("batch", batch, Batch, "Pass what sample or get returned.")
    if batch.view is None:
        raise ValueError("batch has no view to read it through again. Relabel before dropping it.")
    check_hindsight(hindsight)
    relabeled = _relabel(state, key, batch, hindsight)
    if is_concrete(relabeled):
        check_values(state, batch)
    return relabeled


@jit_on_state()
def _relabel[BatchT: Batch](
    state: State, key: Array, batch: BatchT, hindsight: Hindsight
) -> BatchT:
    chances = Chances.of(hindsight, key, batch.index.shape)
    return map_index(_relabel_row, state, batch.index, batch, chances, shared=(hindsight,))


def _relabel_row[BatchT: Batch](
    state: State, position: Position, row: BatchT, chances: Chances, hindsight: Hindsight
) -> BatchT:
    # Frames that the row needs may have been evicted since it was drawn.
    position = Eligibility(history=row.view.history).among(state).restrict(position)
    new = read_relabeled(row.view, Reader(state, position), hindsight, chances)
    check_types(row, new)
    kept = ("index", "weight", "probability", "valid", "view")
    return select(new.relabeled, new.replace(**{name: getattr(row, name) for name in kept}), row)
