"""The compiled call that a `Buffer` makes: the writes on a tape, and then a function.

A call from Python takes the state as a plain list of arrays. JAX would otherwise flatten it,
compare its settings and rebuild it each time.
"""

import dataclasses
import functools
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._src.base import randomness
from jaxreplay._src.episodes.state import State
from jaxreplay._src.host.tape import Tape

Function = Callable[..., tuple[State, Any]]
"""`function(state, keys, *arguments)`, where `keys(n)` gives the buffer's next `n` keys."""

Program = Callable[..., tuple[list[Array], "Outline | None", Any]]
"""From the state's arrays, a tape and the arguments' leaves to new arrays, the state's outline if
that has changed, and the function's result."""

NEVER_RAISES = "jaxreplay_never_raises"
"""The XLA metadata of a callback that is safe in a call that updates a state in place."""

MAX_PROGRAMS = 256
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
    types: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def of(cls, state: State) -> Outline:
        arrays, treedef = jax.tree.flatten(state)
        return cls(treedef, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays))

    @functools.cached_property
    def abstract(self) -> State:
        return self.treedef.unflatten(self.types)


def program_for(call: Call, layout: Tape, outline: Outline, device: Any, *inputs: Any) -> Program:
    """The program that works in place, unless this call could then fail and lose the state."""
    in_place = _jitted(call, layout, outline, (0, 2) if call.donates else (0,))
    traced = in_place.trace(*inputs)
    # A state of another size cannot reuse the old one's memory.
    if (traced.out_info[1] or outline).abstract.capacity == outline.abstract.capacity:
        lowered = traced.lower()
        callbacks = re.findall(r"custom_call @\w*callback.*", lowered.as_text())
        if all(NEVER_RAISES in line for line in callbacks):
            _try_memory(lowered.compile().memory_analysis(), device)
            return in_place
        warnings.warn(_CALLBACK_WARNING, stacklevel=7)
    on_a_copy = _jitted(call, layout, outline, ())
    # It waits, so that a failure shows before the new state is taken for the buffer.
    return lambda *inputs: jax.block_until_ready(on_a_copy(*inputs))


@functools.lru_cache(MAX_PROGRAMS)
def _jitted(call: Call, layout: Tape, outline: Outline, donated: tuple[int, ...]) -> Any:
    """Buffers that are alike share this, and so compile once."""

    def program(arrays: list[Array], tape: Array, leaves: Sequence[Any]) -> Any:
        state, header = layout.replay(tape, outline.treedef.unflatten(arrays))
        key = jax.random.wrap_key_data(header[:2], impl="threefry2x32")
        keys = functools.partial(randomness.split, key, first=header[2])
        # A read of offloaded frames that raised would lose the state, so it reports in another way.
        offload = state.offload
        guarded = state.replace(offload=offload and offload.guarded)
        state, result = call.function(guarded, keys, *call.treedef.unflatten(leaves))
        new = Outline.of(state.replace(offload=offload))
        return jax.tree.leaves(state), None if new == outline else new, result

    return jax.jit(program, donate_argnums=donated)


def _try_memory(use: Any, device: Any) -> None:
    """A call that runs out of memory loses the state, so first try to allocate as much."""
    needed = use and use.temp_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
    if needed and needed > _MAX_UNTRIED_BYTES:
        jnp.empty(needed, jnp.uint8, device=device).block_until_ready()
