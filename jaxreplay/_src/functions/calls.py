"""What every public function does around its own work."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._src.base.arguments import check_type
from jaxreplay._src.base.devices import allowing, brought_to, home_of
from jaxreplay._src.base.pytrees import map_rows
from jaxreplay._src.contents.layout import check_arrays
from jaxreplay._src.episodes.index import Index
from jaxreplay._src.episodes.position import Position
from jaxreplay._src.episodes.state import State, for_batch, outlived_error


def check_state(state: State, *, may_be_stack: bool = False) -> None:
    check_type(
        "state",
        state,
        State,
        "Pass what init or the latest write returned. A Buffer has methods of its own, and lends "
        "its state with borrow().",
    )
    if state.is_donated:
        raise ValueError(
            "state was donated to an earlier call. Use the state that call returned; with a "
            "Buffer or a Recorder, borrow its state again or keep a snapshot()."
        )
    if state.offload and state.offload.is_closed:
        raise outlived_error()
    if state.stack_shape and not may_be_stack:
        raise ValueError(
            f"state is a stack of {state.stack_shape} buffers. Pick one with "
            "jax.tree.map(lambda leaf: leaf[i], state), or call a jittable function under jax.vmap."
        )


def jit_on_state[FunctionT: Callable[..., Any]](**options: Any) -> Callable[[FunctionT], FunctionT]:
    """`jax.jit(**options)` for a `function(state, *inputs)`, whose inputs may live anywhere."""

    def decorate(function: FunctionT) -> Any:
        @functools.partial(jax.jit, **options)
        @functools.wraps(function)
        def compiled(state: Any, *inputs: Any, **settings: Any) -> Any:
            # JAX traces anew for arrays of other shapes, so this check costs nothing per call.
            check_arrays(state)
            return function(state, *inputs, **settings)

        @functools.wraps(function)
        def call(state: Any, *inputs: Any, **settings: Any) -> Any:
            if (home := home_of(state)) is None:
                return compiled(state, *inputs, **settings)
            with allowing(jax.transfer_guard_host_to_device):
                return compiled(state, *brought_to(home, inputs), **settings)

        return call

    return decorate


def map_index[T](
    function: Callable[..., T], state: State, index: Index, *rows: Any, shared: tuple[Any, ...] = ()
) -> T:
    """`function(state, position, *row, *shared)` for each row of `index`, on its shard."""

    def on_shard(state: State, split: tuple[Any, ...], *shared: Any) -> T:
        state, positions = for_batch(state, split[0].shape), Position.find(state, split[0])
        return map_rows(
            lambda *row: function(state, *row, *shared), positions.shape, positions, *split[1:]
        )

    # Any shard can read an index that names nothing.
    owner = jnp.where((index.serial | index.era) == 0, -1, shard_of(state, index.env))
    return state.shards.read_rows(on_shard, state, owner, (index, *rows), *shared)


def shard_of(state: State, env: Array) -> Array:
    return jnp.clip(env // ((state.num_envs or 1) // state.shards.count), 0, state.shards.count - 1)
