"""Goals as whole observations, for goal-conditioned methods that do their own relabeling."""

import jax.numpy as jnp
from jax import Array

from jaxreplay._src.base import randomness
from jaxreplay._src.base.arguments import check_key
from jaxreplay._src.base.compiler import computed_once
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
    """What `sample_goals` gives: for each transition t, the observation s_j that is its goal.

    Attributes:
        obs: The goal observation.
        index: The transition that arrives at it; for `Current`, the one that leaves it.
        offset: j - t, or 0 for a goal in another episode.
        same_episode: Whether the goal lies in t's episode.
        valid: False, with zeros in all else, where t or one of the goal's frames is not held.

    Examples:
        >>> import jax, jaxreplay as jrp
        >>> step = jrp.Step(0.0, 1, 1.0, 0.5, False, False)
        >>> state = jrp.add(jrp.init(step, capacity=10), step)
        >>> key, index = jax.random.key(0), jrp.locate(state, 0)
        >>> goals = jrp.sample_goals(state, key, index, jrp.goals.Future())
        >>> int(goals.offset), bool(goals.same_episode)
        (1, True)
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
    """Chooses a whole observation as the goal of each given transition.

    Args:
        state: The buffer.
        key: A PRNG key.
        index: The transitions that need goals, such as `batch.index`.
        strategy: One of `jaxreplay.goals`.
        frame_stack, padding: As in `Transitions`.

    Returns:
        The goals, whose leaves lead with the shape of `index`.

    Examples:
        >>> import jax, jaxreplay as jrp
        >>> step = jrp.Step(0.0, 1, 1.0, 0.5, False, False)
        >>> state = jrp.add(jrp.init(step, capacity=10), step)
        >>> key, index = jax.random.key(0), jrp.locate(state, 0)
        >>> goals = jrp.sample_goals(state, key, index, jrp.goals.Future())
        >>> float(goals.obs)
        0.5
    """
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
        # Inside the loop that reads the goals, this work would stop its reads from overlapping.
        valid = computed_once(valid)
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
