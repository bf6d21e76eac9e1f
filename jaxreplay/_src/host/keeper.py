"""Owns one state, and makes sure that nothing loses it.

A call that updates a state in place consumes it, and the new one exists only in the call's result.
An interrupt, another thread, or a failure of the compiled code at that moment would leave nothing.
"""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxreplay._src.base.devices import allowing, brought_to
from jaxreplay._src.base.pytrees import is_concrete
from jaxreplay._src.contents.export import streams_of
from jaxreplay._src.episodes.state import State
from jaxreplay._src.functions.calls import check_state
from jaxreplay._src.host.aligned import Reel
from jaxreplay._src.host.header import header_of, without_floats
from jaxreplay._src.host.lock import Lock
from jaxreplay._src.host.program import (
    ONLY_WRITES,
    Call,
    Function,
    Outline,
    Plan,
    Program,
    program_for,
)
from jaxreplay._src.host.signals import HeldSignals
from jaxreplay._src.host.tape import Format, Tape

# A CPU reads a tape in place, but an accelerator is sent all of it per call, so gets a short one.
_HOST_TAPE_BYTES, _ACCELERATOR_TAPE_BYTES = 2**19, 2**15
# Each format is compiled into every call. Past this many, they take turns in the last place.
_MAX_FORMATS = 6
_MAX_PROGRAMS = 256

_keepers: weakref.WeakSet[Keeper] = weakref.WeakSet()


class Keeper:
    """A state, the records of the writes that wait for it, and a stream of keys.

    Attributes:
        abstract: The state with only the type of each array, which any thread may look at.
        writes: Rises with each write that is taken, so tells whether one that raised took effect.
        changes: Rises with each call whose function may have changed which steps can be drawn.
    """

    def __init__(self, state: State, seed: int) -> None:
        self.lock = Lock()
        with jax.transfer_guard("allow"):
            self._key = jax.random.key_data(jax.random.key(seed, impl="threefry2x32")).tolist()
        self.keys_used = self.writes = self.changes = 0
        self.is_closed = False
        self._tape, self._reel = Tape((), 0), Reel()
        self._programs: dict[Any, Program] = {}
        self._outline = Outline.of(state)
        self.abstract = self._outline.abstract
        self.replace(state)
        _keepers.add(self)

    def replace(self, state: State) -> None:
        """Takes over `state`, and drops the writes that wait."""
        if not all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(state)):
            state = state.shards.put(state)
        home: Any = state.cursor.size.sharding
        device = min(home.addressable_devices, key=lambda device: device.id)
        room = _HOST_TAPE_BYTES if device.platform == "cpu" else _ACCELERATOR_TAPE_BYTES
        with self.lock, HeldSignals():
            self.check_open()
            self._arrays, self._home, self._device = jax.tree.leaves(state), home, device
            self._adopt(Outline.of(state))
            self._tape = Tape(self._tape.formats, room)
            self._records: list[bytes] = []
            self._results: list[weakref.ref[Array]] = []
            self._waiting_bytes, self._is_lent = 0, False
            # Each env's size when it was last read, and how many steps it has been given since.
            self._sizes: np.ndarray | None = None
            self._added: Any = 0

    def wait(self) -> None:
        """Waits for all calls so far, which run in order since each takes the last one's state."""
        with self.lock, HeldSignals(but_ctrl_c=True):
            if not self._state().is_donated:
                jax.block_until_ready(self._arrays)

    def close(self) -> None:
        """Keeps only the shapes of the state."""
        with self.lock, HeldSignals():
            self.wait()
            self._arrays = jax.tree.leaves(self.abstract)
            self._records, self.is_closed = [], True

    def check_open(self) -> None:
        if self.is_closed:
            raise ValueError("This Buffer is closed. Make or load another, or close it later.")

    def lend(self) -> State:
        """The state. The next write will not wait, so a stale use of this one raises as donated."""
        with self.lock:
            state, self._is_lent = self.flush(), True
            return state

    def sizes(self) -> np.ndarray:
        """How many steps each env holds. Where the writes tell, this does not ask the device."""
        with self.lock:
            self.check_open()
            read, added = self._sizes, self._added
            if read is not None:
                sizes = np.minimum(read + added, self.abstract.capacity_per_env)
                if not (self.abstract.may_evict_early(sizes.max()) and np.any(added)):
                    return sizes
            with self.reading() as state:
                check_state(state)
                self._sizes, self._added = streams_of(state).steps, 0
                return self._sizes.copy()

    def stage(self, form: Format, *records: bytes, added: Any = 0) -> None:
        """Lets writes wait: all of them, or after an interrupt none.

        Args:
            added: How many steps they give each env.
        """
        with self.lock:
            self.check_open()
            if form not in self._tape.formats:
                self._learn(form)
            self._records += records
            self.writes += 1
            if self._sizes is not None:
                self._added = self._added + added
            self._waiting_bytes += form.nbytes * len(records)
            if self._is_lent or self._waiting_bytes > self._tape.room:
                self.flush()

    def flush(self) -> State:
        # A signal's handler may call this while JAX traces. The writes must run all the same.
        with self.lock, jax.core.eval_context():
            self.check_open()
            while self._records:
                self._call(ONLY_WRITES)
            return self._state()

    @contextlib.contextmanager
    def reading(self) -> Iterator[State]:
        """The state with every write in it, for calls that leave it as it is."""
        # A signal's handler that wrote or drew now would consume the state under its reader.
        with self.lock, HeldSignals(but_ctrl_c=True), self.shielded():
            yield self.flush()

    @contextlib.contextmanager
    def shielded(self) -> Iterator[None]:
        """Runs JAX calls at once, whatever trace, mesh or transfer guard the caller is in."""
        with jax.core.eval_context(), self._surroundings(), jax.transfer_guard("allow"):
            yield

    def run(self, function: Function, *arguments: Any, keys: int = 0, donate: bool = False) -> Any:
        """Applies the waiting writes and then `function`, which uses that many `keys`."""
        leaves, treedef = jax.tree.flatten(arguments)
        arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
        # The last results need no checks: they are at home, and can fail only with the state.
        results = {id(result()) for result in self._results}
        if others := [array for array in arrays if id(array) not in results]:
            _check_arguments(others, at_risk=list(_keepers) if donate else [self])
            leaves = brought_to(self._home, leaves)
        with self.lock:
            self.check_open()
            result = self._call(Call(function, treedef, donate), leaves, keys)
            if arrays:
                self._results = list(map(weakref.ref, jax.tree.leaves(result)))
            return result

    def _state(self) -> State:
        """The state, without the writes that wait. Use its arrays only with `lock` held."""
        return self._outline.treedef.unflatten(self._arrays)

    def _adopt(self, outline: Outline) -> None:
        """Goes on with a state of this outline. No write may be waiting."""
        if outline != self._outline:
            self._outline, self.abstract, self._programs = outline, outline.abstract, {}
            # Some formats may no longer apply, such as those of priorities that are gone.
            self._tape = Tape((), self._tape.min_bytes)

    def _learn(self, form: Format) -> None:
        """Adds a format to those that tapes may hold."""
        with jax.core.eval_context(), self._surroundings(), HeldSignals(but_ctrl_c=True):
            form.check(self._state())
        known = self._tape.formats
        if len(known) == _MAX_FORMATS:
            self.flush()
            known = known[:-1]
        self._tape = Tape((*known, form), self._tape.min_bytes)

    def _call(self, call: Call, leaves: Sequence[Any] = (), keys: int = 0) -> Any:
        floats, leaves = without_floats(leaves)
        while True:
            arrays, layout, writes = self._arrays, self._tape, self.writes
            header = header_of(self._key, self.keys_used, floats)
            tape, count = layout.record(self._reel, header, self._records)
            if count < len(self._records) and call is not ONLY_WRITES:
                self._call(ONLY_WRITES)
                continue
            with self._surroundings():
                program = self._rehearsed(call, layout, tape, leaves)
                with HeldSignals():
                    # A signal's handler may have used the buffer since the tape was made.
                    if arrays is self._arrays and layout is self._tape and writes == self.writes:
                        new, changed, result = program(arrays, tape, leaves)
                        self._commit(new, changed, count, keys)
                        return result

    def _commit(self, arrays: list[Array], changed: Outline | None, count: int, keys: int) -> None:
        if isinstance(arrays[0], jax.core.Tracer):
            raise traced_error()
        if changed:
            self._adopt(changed)
            self._sizes, self.changes = None, self.changes + 1
        self._arrays, self.keys_used = arrays, self.keys_used + keys
        del self._records[:count]
        self._waiting_bytes, self._is_lent = sum(map(len, self._records)), False

    def _surroundings(self) -> contextlib.AbstractContextManager[Any]:
        """Undoes any mesh, default device or transfer guard that the caller has set."""
        if not jax.sharding.get_abstract_mesh().empty or jax.default_device.value is not None:
            return self._at_home()
        return allowing(jax.transfer_guard_host_to_device)

    @contextlib.contextmanager
    def _at_home(self) -> Iterator[None]:
        sharding: Any = self.abstract.sharding
        with (
            jax.set_mesh(sharding and sharding.mesh),
            jax.default_device(self._device),
            jax.transfer_guard_host_to_device("allow"),
        ):
            yield

    def _rehearsed(self, call: Call, layout: Tape, tape: Any, leaves: Sequence[Any]) -> Program:
        """The program to run. A new one is compiled first, while Ctrl-C can still stop that."""
        name = call, layout.formats, *[getattr(leaf, "shape", ()) for leaf in leaves]
        if program := self._programs.get(name):
            return program
        # A handler that used the buffer now would trace a function from within its own trace.
        with HeldSignals(but_ctrl_c=True):
            if len(self._programs) == _MAX_PROGRAMS:
                self._programs.clear()
            plan = Plan(call, layout, self._outline)
            program = program_for(plan, self._device, self._arrays, tape, leaves)
            self._programs[name] = program
        return program


def _check_arguments(arrays: list[Array], at_risk: list[Keeper]) -> None:
    """Raises unless `arrays` are sound, and hold the state of no keeper `at_risk`."""
    if not is_concrete(arrays):
        raise traced_error()
    if any(array.is_deleted() for array in arrays):
        raise ValueError(
            "An argument was donated to an earlier call, or deleted. After donate=True, go on with "
            "what that call returned."
        )
    if {id(array) for keeper in at_risk for array in keeper._arrays} & set(map(id, arrays)):
        raise ValueError(
            "An argument is a state that a Buffer has only lent, and this call would consume it. "
            "Pass a snapshot(), or another buffer's state without donate=True."
        )
    # If the work behind an argument failed, it would pass its failure on to the state.
    jax.block_until_ready(arrays)


def traced_error() -> TypeError:
    return TypeError(
        "A Buffer or a Recorder cannot be changed under jit, vmap or scan, and a draw changes it. "
        "Call it outside, or give your function to Buffer.apply."
    )
