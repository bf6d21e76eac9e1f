"""The compiled call that a `Buffer` makes: the writes on a tape, and then a function.

A call from Python takes the state as a plain list of arrays. JAX would otherwise flatten it,
compare its settings and rebuild it each time.
"""

import dataclasses
import functools
import itertools
import os
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._src.episodes.state import State
from jaxreplay._src.host.header import read_header
from jaxreplay._src.host.tape import Tape

Function = Callable[..., tuple[State, Any]]
"""`function(state, keys, *arguments)`, where `keys(n)` gives the buffer's next `n` keys."""

Program = Callable[..., tuple[list[Array], "Outline | None", Any]]
"""`program(arrays, tape, arguments)` gives `(arrays, changed, result)`. If the function may have
changed the outline or which steps can be drawn, `changed` is the new outline, or else None."""

NEVER_RAISES = "jaxreplay_never_raises"
"""The XLA metadata of a callback that is safe in a call that updates a state in place."""

_MAX_UNTRIED_BYTES = 2**28

_CALLBACK_WARNING = (
    "This call has a callback to Python, such as jax.debug.print or a read of another buffer's "
    "offloaded frames. One that raised would destroy a state updated in place, so the whole buffer "
    "is copied each time. Print, or draw from the other buffer, outside the call."
)


class Call(NamedTuple):
    function: Function
    treedef: Any
    """The structure of its arguments."""
    donates: bool = False
    """Whether its results may reuse the memory of its arguments."""


ONLY_WRITES = Call(lambda state, keys: (state, None), jax.tree.structure(()))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Outline:
    """All of a state but the values in its arrays."""

    treedef: Any
    types: tuple[tuple[tuple[int, ...], Any], ...]

    @classmethod
    def of(cls, state: State) -> Outline:
        arrays, treedef = jax.tree.flatten(state)
        return cls(treedef, tuple((array.shape, array.dtype) for array in arrays))

    @functools.cached_property
    def abstract(self) -> State:
        return self.treedef.unflatten(itertools.starmap(jax.ShapeDtypeStruct, self.types))


@dataclasses.dataclass(frozen=True)
class Plan:
    """What a program is compiled for. Buffers with equal plans share one."""

    call: Call
    layout: Tape
    outline: Outline

    def __hash__(self) -> int:
        # JAX asks in every call, and hashing all the fields would take several microseconds.
        return hash(self.call)


def program_for(plan: Plan, device: Any, *inputs: Any) -> Program:
    """The program that works in place, unless this call could then fail and lose the state."""
    in_place = _all_in_place if plan.call.donates else _in_place
    traced = in_place.trace(plan, *inputs)
    _, changed, _ = traced.out_info
    # A state of another size cannot reuse the old one's memory.
    if changed and changed.abstract.capacity != plan.outline.abstract.capacity:
        return functools.partial(_on_a_copy, plan)
    lowered = traced.lower()
    callbacks = re.findall(r"custom_call @\w*callback.*", lowered.as_text())
    if any(NEVER_RAISES not in line for line in callbacks):
        warnings.warn(_CALLBACK_WARNING, skip_file_prefixes=(os.path.dirname(__file__),))
        return functools.partial(_on_a_copy, plan)
    _try_memory(lowered.compile().memory_analysis(), device)
    return functools.partial(in_place, plan)


def _program(plan: Plan, state: list[Array], tape: Array, arguments: Sequence[Any]) -> Any:
    start, keys, arguments = read_header(tape, arguments)
    written = plan.layout.replay(tape, plan.outline.treedef.unflatten(state), start)
    # A read of offloaded frames that raised would lose the state, so it must report in another way.
    offload = written.offload
    guarded = written.replace(offload=offload and offload.guarded)
    new, result = plan.call.function(guarded, keys, *plan.call.treedef.unflatten(arguments))
    new = jax.tree.map(jnp.asarray, new.replace(offload=offload))
    outline = Outline.of(new)
    is_alike = outline == plan.outline and _supply_of(new) == _supply_of(written)
    return jax.tree.leaves(new), None if is_alike else outline, result


def _supply_of(state: State) -> list[int]:
    """The identities of the arrays that say which steps can be drawn."""
    settings = state.priorities and (state.priorities.alpha, state.priorities.epsilon)
    return list(map(id, jax.tree.leaves((state.cursor, settings))))


_in_place = jax.jit(_program, static_argnums=0, donate_argnums=1)
_all_in_place = jax.jit(_program, static_argnums=0, donate_argnums=(1, 3))
_copying = jax.jit(_program, static_argnums=0)


def _on_a_copy(*arguments: Any) -> Any:
    """Waits, so that a failure shows before the new state is taken for the buffer."""
    return jax.block_until_ready(_copying(*arguments))


def _try_memory(use: Any, device: Any) -> None:
    """A call that runs out of memory loses the state, so first try to allocate as much."""
    needed = use and use.temp_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
    if needed and needed > _MAX_UNTRIED_BYTES:
        jnp.empty(needed, jnp.uint8, device=device).block_until_ready()
