"""Making buffers."""

import functools
from typing import Any, TypedDict

from jax.sharding import NamedSharding

from jaxreplay._src.base.arguments import check_type
from jaxreplay._src.base.devices import created_on
from jaxreplay._src.base.pytrees import PyTree
from jaxreplay._src.contents.layout import Layout
from jaxreplay._src.contents.memory import check_fits
from jaxreplay._src.contents.resize import resized
from jaxreplay._src.episodes.state import State, check_has_episodes
from jaxreplay._src.functions.calls import check_state, jit_on_state
from jaxreplay._src.inputs.schema import Schema
from jaxreplay._src.inputs.step import Step
from jaxreplay._src.priorities.settings import Priority
from jaxreplay._src.storage.shards import shards_for
from jaxreplay._src.views.items import ItemBatch
from jaxreplay._src.views.transitions import TransitionBatch


class InitOptions(TypedDict, total=False):
    """The keyword arguments of `init`."""

    num_envs: int | None
    priority: Priority | None
    mean_episode_length: float | None
    sharding: NamedSharding | None
    device: Any


def init(
    example: Step,
    capacity: int,
    *,
    num_envs: int | None = None,
    priority: Priority | None = None,
    mean_episode_length: float | None = None,
    sharding: NamedSharding | None = None,
    device: Any = None,
) -> State[TransitionBatch]:
    """Makes an empty buffer.

    Args:
        example: One step of one env, with no batch axis. Only shapes and dtypes are used.
        capacity: In transitions. Each env keeps its newest `ceil(capacity / num_envs)`.
        num_envs: The length of the env axis of added steps; with `None` they have none.
        priority: Makes draws prioritized.
        mean_episode_length: Reserves room for one final observation every so many steps, and
            not for one every step. If episodes run shorter, the oldest transitions leave early.
        sharding: Splits the envs over a mesh axis, as in `NamedSharding(mesh, P("data"))`.
        device: The one device that the state stays on; inputs that live elsewhere are moved
            there. `jax.devices("cpu")[0]` keeps it in host memory.

    Returns:
        A state that holds nothing yet.

    Examples:
        >>> import jaxreplay as jrp
        >>> example = jrp.Step(0.0, 1, 1.0, 0.5, False, False)
        >>> jrp.init(example, capacity=10).capacity
        10
    """
    schema = Schema.of_steps(example, num_envs)
    return _empty(schema, capacity, mean_episode_length, priority, sharding, device)


def init_items(
    example: PyTree,
    capacity: int,
    *,
    num_envs: int | None = None,
    priority: Priority | None = None,
    sharding: NamedSharding | None = None,
    device: Any = None,
) -> State[ItemBatch]:
    """Makes an empty buffer of plain items: any pytrees, with no episodes.

    Args:
        example: One item, with no batch axis. Only shapes and dtypes are used.
        capacity: In items.
        num_envs, priority, sharding, device: As for `init`.

    Returns:
        A state for which `add` and `extend` take items in place of steps.

    Examples:
        >>> import jaxreplay as jrp
        >>> state = jrp.extend(jrp.init_items(0, capacity=10), [7, 8])
        >>> jrp.get(state, jrp.locate(state, [0, 1])).data.tolist()
        [7, 8]
    """
    return _empty(Schema.of_items(example, num_envs), capacity, None, priority, sharding, device)


def _empty(
    schema: Schema,
    capacity: int,
    mean_episode_length: float | None,
    priority: Priority | None,
    sharding: NamedSharding | None,
    device: Any,
) -> State:
    if priority is not None:
        check_type("priority", priority, Priority, "Pass jaxreplay.Priority(alpha=0.6).")
    shards, starts = shards_for(sharding, schema.num_envs), priority.starts if priority else None
    layout = Layout.planned(schema, capacity, mean_episode_length, starts, shards)
    if starts and starts.need_episodes:
        check_has_episodes(layout.abstract())

    def create() -> State:
        check_fits(layout.abstract())
        return shards.create(
            layout.empty, *((priority.alpha, priority.epsilon) if priority else ())
        )

    return created_on(device, sharding, create)


def resize[StateT: State](state: StateT, capacity: int) -> StateT:
    """Moves a buffer's contents into one of another capacity. Both are in memory at once.

    Args:
        state: The buffer.
        capacity: The new capacity, as for `init`.

    Returns:
        A state with each env's newest transitions, as far as they fit. Indices, open episodes,
        priorities and counters carry over.

    Examples:
        >>> import jaxreplay as jrp
        >>> state = jrp.extend(jrp.init_items(0, capacity=10), [7, 8])
        >>> jrp.resize(state, 20).capacity
        20
    """
    check_state(state)
    layout = Layout.of(state).with_capacity(capacity)
    check_fits(layout.abstract(), beside=state)
    return _resize(state, layout=layout)


@jit_on_state(static_argnames="layout")
def _resize[StateT: State](state: StateT, layout: Layout) -> StateT:
    move: Any = functools.partial(resized, layout=layout)
    like: Any = layout.abstract()
    return state.shards.write(move, state, like=like)
