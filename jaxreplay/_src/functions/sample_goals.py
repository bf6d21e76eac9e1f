"""Goals as whole observations, for goal-conditioned methods that do their own relabeling."""

import jax.numpy as jnp
from jax import Array

from jaxreplay._src.base import randomness
from jaxreplay._src.base.arguments import check_key
from jaxreplay._src.base.pytrees import PyTree, record, zero_unless
from jaxreplay._src.episodes.index import Index, check_index
from jaxreplay._src.episodes.position import Position
from jaxreplay._src.episodes.reader import Reader
from jaxreplay._src.episodes.state import State
from jaxreplay._src.functions.calls import check_state, jit_on_state, map_index
from jaxreplay._src.goals.base import Strategy, check_strategy, draw_goal, for_each_row
from jaxreplay._src.views.frames import Padding, check_frames, frames_are_held, read_frames


@record
class Goals:
    """A goal s_j for each transition t.

    Attributes:
        obs: The goal observation.
        index: The transition that arrives at it; for `Current`, the one that leaves it.
        offset: j - t, or 0 for a goal in another episode.
        same_episode: Whether the goal lies in t's episode.
        valid: False, with zeros in all else, where t or one of the goal's frames is not held.
    """

    obs: PyTree
    index: Index
    offset: Array
    same_episode: Array
    valid: Array


def sample_goals(
    state: State,
    key: Array,
    index: Index,
    strategy: Strategy,
    *,
    frame_stack: int | None = None,
    padding: Padding = "zeros",
) -> Goals:
    """Chooses a goal for each transition of `index`. Frames stack as in `Transitions`."""
    check_state(state)
    check_key(key)
    check_index(index)
    check_strategy(strategy)
    frame_stack = check_frames(frame_stack, padding)
    return _sample_goals(state, key, index, strategy, frame_stack, padding)


@jit_on_state(static_argnames=("frame_stack", "padding"))
def _sample_goals(
    state: State,
    key: Array,
    index: Index,
    strategy: Strategy,
    frame_stack: int | None,
    padding: Padding,
) -> Goals:
    def goal_of(state: State, position: Position, key: Array, strategy: Strategy) -> Goals:
        reader = Reader(state, position)
        goal, there, offset = draw_goal(strategy, key, reader)
        goal_position = Position.find(state, goal.index)
        steps = position.ago - goal_position.ago
        same_episode = (goal_position.env == position.env) & (
            (-reader.steps_before <= steps) & (steps <= reader.steps_after)
        )
        valid = position.valid & there.valid & frames_are_held(there, offset, frame_stack)
        goals = Goals(
            obs=read_frames(there, offset, frame_stack, padding),
            index=goal.index,
            offset=jnp.where(same_episode, steps + goal.arrives.astype(jnp.int32), 0),
            same_episode=same_episode,
            valid=valid,
        )
        return zero_unless(valid, goals)

    keys = randomness.split(key, index.shape, randomness.GOALS)
    return map_index(goal_of, state, index, keys, for_each_row(strategy, index.shape))
