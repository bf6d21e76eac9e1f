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
from jaxreplay._src.episodes.state import State, StateT, check_has_episodes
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

    >>> import jax.numpy as jnp, jaxreplay as jrp
    >>> example = jrp.Step(jnp.zeros(3), 0, 0.0, jnp.zeros(3), False, False)
    >>> jrp.init(example, capacity=1000, num_envs=8).capacity
    1000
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

    The arguments are those of `init`. `add` and `extend` then take items in place of steps.

    >>> import jax, jaxreplay as jrp
    >>> state = jrp.extend(jrp.init_items({"score": 0}, capacity=100), {"score": [7, 7, 7]})
    >>> jrp.sample(state, jax.random.key(0), 2).data["score"].tolist()
    [7, 7]
    """
    return _empty(Schema.of_items(example, num_envs), capacity, None, priority, sharding, device)


def _empty(
    schema: Schema,
    capacity: int,
    mean_episode_length: float | None,
    priority: Priority | None,
    sharding: Any,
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


def resize(state: StateT, capacity: int) -> StateT:
    """A buffer of another capacity that holds each env's newest transitions, as far as they fit.

    Indices, open episodes, priorities and counters carry over. Both buffers are in memory at once.
    """
    check_state(state)
    layout = Layout.of(state).with_capacity(capacity)
    check_fits(layout.abstract(), beside=state)
    return _resize(state, layout=layout)


@jit_on_state(static_argnames="layout")
def _resize(state: StateT, layout: Layout) -> StateT:
    move: Any = functools.partial(resized, layout=layout)
    moved = state.shards.write(move, state)
    return moved.replace(fingerprint=layout.abstract().fingerprint)
