"""The pure functions, behind methods that suit a loop in Python."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, Generic, Self, TypeVar, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Sharding

from jaxreplay._src.base.arguments import Numbers, check_key, check_type, positive_int, scalar
from jaxreplay._src.base.pytrees import PyTree, is_concrete
from jaxreplay._src.contents.export import streams_of
from jaxreplay._src.contents.layout import check_arrays
from jaxreplay._src.episodes.index import Index
from jaxreplay._src.episodes.state import DefaultBatch, State
from jaxreplay._src.files.loading import load
from jaxreplay._src.files.npz import Path
from jaxreplay._src.files.saving import save
from jaxreplay._src.functions.calls import check_state
from jaxreplay._src.functions.create import InitOptions, init, init_items
from jaxreplay._src.functions.read import size
from jaxreplay._src.functions.request import (
    BatchSize,
    DrawOptions,
    Request,
    falls_short,
    request_for,
    shortage,
    stays_possible,
)
from jaxreplay._src.functions.sample import can_sample, draw_batch
from jaxreplay._src.functions.since import NewSteps, since
from jaxreplay._src.functions.update import extras_write, priorities_write, rewards_write
from jaxreplay._src.host.batches import Batches
from jaxreplay._src.host.checkup import Checkup
from jaxreplay._src.host.keeper import Keeper, traced_error
from jaxreplay._src.host.staging import Staging
from jaxreplay._src.inputs.step import Step
from jaxreplay._src.views.base import BatchT, View
from jaxreplay._src.views.items import ItemBatch
from jaxreplay._src.views.transitions import TransitionBatch

T = TypeVar("T")

# Batches that are drawn together are copied apart, which for large ones costs more than it saves.
_MAX_GROUP_BYTES = 2**21


class BufferOptions(InitOptions, total=False):
    seed: int
    batch_sharding: Any


class Buffer(Generic[DefaultBatch]):
    """A replay buffer for a Python loop: one state, updated in place, and a stream of keys.

    Each result equals that of the same pure calls in the same order. A write is checked and copied
    at once, waits on the host, and goes in with the next read, in the same compiled call. Any
    thread may call any method, and no interrupt or exception loses the buffer or half a write.

    Args:
        example: One `Step` of one env, as for `init`; or any other pytree, for plain items.
        capacity: In transitions, all envs together.
        seed: Draw number `n` uses `jax.random.fold_in(jax.random.key(seed), n)`.
        batch_sharding: A device or a sharding, where batches arrive; by default the state's.
        options: For `init`, such as `num_envs`, `priority` and `device`.

    >>> import jaxreplay as jrp
    >>> step = jrp.Step(obs=0.0, action=1, reward=1.0, next_obs=0.5, terminated=0, truncated=0)
    >>> buffer = jrp.Buffer(step, capacity=10)
    >>> buffer.add(step)
    >>> len(buffer), buffer.sample(2).next_obs.tolist()
    (1, [0.5, 0.5])
    """

    @overload
    def __init__(
        self: "Buffer[TransitionBatch]",
        example: Step,
        capacity: int,
        **options: Unpack[BufferOptions],
    ) -> None: ...
    @overload
    def __init__(
        self: "Buffer[ItemBatch]", example: PyTree, capacity: int, **options: Unpack[BufferOptions]
    ) -> None: ...
    def __init__(
        self,
        example: Step | PyTree,
        capacity: int,
        *,
        seed: int = 0,
        batch_sharding: Any = None,
        **options: Any,
    ) -> None:
        create: Any = init if isinstance(example, Step) else init_items
        self._start(create(example, capacity, **options), seed, batch_sharding)

    @classmethod
    def from_state(cls, state: State, *, seed: int = 0, batch_sharding: Any = None) -> Self:
        """A buffer that takes over `state`, such as an importer's, and consumes it with no copy."""
        check_state(state)
        if not is_concrete(state):
            raise traced_error()
        check_arrays(state)
        buffer = cls.__new__(cls)
        buffer._start(state, seed, batch_sharding)
        return buffer

    @classmethod
    def load(cls, path: Path, *, seed: int = 0, batch_sharding: Any = None, **options: Any) -> Self:
        """A buffer from a file that `save` wrote. The `options` are those of `jaxreplay.load`."""
        return cls.from_state(load(path, **options), seed=seed, batch_sharding=batch_sharding)

    def _start(self, state: State, seed: int, batch_sharding: Any) -> None:
        if not isinstance(batch_sharding, jax.Device | Sharding | None):
            raise TypeError(
                f"batch_sharding must be a JAX device or a sharding, got {batch_sharding!r}."
            )
        if not isinstance(seed, int | np.integer):
            raise TypeError(f"seed must be an int, got {seed!r}. Give a PRNG key to sample.")
        self._keeper, self._batch_sharding = Keeper(state, seed), batch_sharding
        self._staging, self._seed = Staging(self._keeper), seed
        self._checkup = Checkup(self._keeper)
        # Draws that have once been possible, and whether that lasts. Checking takes a wait.
        self._lasting: dict[Any, bool] = {}

    def _replace_state(self, state: State) -> None:
        """For a `Recorder`, whose `state` can be assigned."""
        self._lasting.clear()
        self._keeper.replace(state)

    @property
    def capacity(self) -> int:
        return self._keeper.state.capacity

    @property
    def num_envs(self) -> int | None:
        return self._keeper.state.num_envs

    @property
    def nbytes(self) -> int:
        return self._keeper.state.nbytes

    @property
    def env_sizes(self) -> np.ndarray:
        """How many transitions each env holds."""
        with self._keeper.reading() as state:
            return streams_of(state).steps.reshape(tuple(state.schema.axes.values()))

    def add(
        self, step: Step | PyTree, *, mask: Numbers | None = None, errors: Numbers | None = None
    ) -> None:
        """Appends one step to each env, or to those in `mask`. Its arrays may be reused at once."""
        self._staging.add(step, mask, errors)
        self._checkup.tick()

    def extend(
        self, steps: Step | PyTree, *, mask: Numbers | None = None, errors: Numbers | None = None
    ) -> None:
        """Equals one `add` for each entry of a leading time axis, on all three arguments."""
        self._checkup.tick(self._staging.extend(steps, mask, errors))

    def end_episode(self, mask: Numbers | None = None) -> None:
        """Closes the open episode of every env, or of those in `mask`, as truncated."""
        self._staging.end_episode(mask)

    def update_priorities(
        self, index: Index, errors: Numbers, *, mask: Numbers | None = None
    ) -> None:
        """Sets the mass of each transition of `index` from its error, if there are priorities."""
        checked = priorities_write(index, errors, mask)
        if self._keeper.state.priorities is not None:
            self._staging.submit(checked)

    def update_extras(self, index: Index, extras: PyTree, *, mask: Numbers | None = None) -> None:
        """Overwrites the extras of each transition of `index`, or for plain items the item."""
        self._staging.submit(extras_write(self._keeper.state, index, extras, mask))

    def update_rewards(
        self, index: Index, rewards: Numbers, *, mask: Numbers | None = None
    ) -> None:
        """Overwrites the reward of each transition of `index`."""
        self._staging.submit(rewards_write(self._keeper.state, index, rewards, mask))

    def since(self, bookmark: Index | None, length: int) -> NewSteps:
        """Each env's next `length` steps after `bookmark`, in order, as `jaxreplay.since` reads."""
        with self._keeper.reading() as state:
            return since(state, bookmark, length)

    @overload
    def sample(
        self,
        batch_size: BatchSize,
        view: None = None,
        *,
        key: Array | None = None,
        **options: Unpack[DrawOptions],
    ) -> DefaultBatch: ...
    @overload
    def sample(
        self,
        batch_size: BatchSize,
        view: View[BatchT],
        *,
        key: Array | None = None,
        **options: Unpack[DrawOptions],
    ) -> BatchT: ...
    def sample(
        self,
        batch_size: BatchSize,
        view: View[Any] | None = None,
        *,
        key: Array | None = None,
        **options: Unpack[DrawOptions],
    ) -> Any:
        """Draws one batch, which sees every earlier write.

        Args:
            key: Replaces the buffer's next key, which is then kept for the next draw.
            options: Those of `jaxreplay.sample`, such as `beta` and `hindsight`.

        Raises:
            ValueError: If too few transitions are eligible.
        """
        request = request_for(self._keeper.state, batch_size, view, **options)
        if key is not None:
            check_key(key)
        self._checkup.tick()
        batch = self._keeper.run(_draw_one, request, key, keys=key is None)
        return self._deliver(request, [batch])[0]

    @overload
    def batches(
        self,
        batch_size: BatchSize,
        view: None = None,
        *,
        ahead: int = 8,
        **options: Unpack[DrawOptions],
    ) -> Iterator[DefaultBatch]: ...
    @overload
    def batches(
        self,
        batch_size: BatchSize,
        view: View[BatchT],
        *,
        ahead: int = 8,
        **options: Unpack[DrawOptions],
    ) -> Iterator[BatchT]: ...
    def batches(
        self,
        batch_size: BatchSize,
        view: View[Any] | None = None,
        *,
        ahead: int = 8,
        **options: Unpack[DrawOptions],
    ) -> Iterator[Any]:
        """An endless iterator that draws as `sample` does, while the learner works.

        Args:
            ahead: How many batches are drawn at a time, as far as they fit in 2 MiB. A batch is at
                most twice that many draws old, and has seen no write since.
        """
        request = request_for(self._keeper.state, batch_size, view, **options)
        key = jax.eval_shape(jax.random.key, 0)
        batch = jax.tree.leaves(jax.eval_shape(draw_batch, self._keeper.state, key, request))
        fitting = _MAX_GROUP_BYTES // sum(leaf.size * leaf.dtype.itemsize for leaf in batch)
        ahead = min(positive_int("ahead", ahead), max(fitting, 1))
        draw = functools.partial(self._keeper.run, _DrawSeveral(ahead), request, keys=ahead)
        return Batches(draw, functools.partial(self._deliver, request), self._keeper.lock)

    def apply(self, function: Callable[..., tuple[State, T]], *arguments: Any) -> T:
        """Runs your own function on the state, compiled and in place, after the waiting writes.

        Args:
            function: `(state, key, *arguments) -> (state, result)`, as `jax.jit` takes it. Define
                it once, since each new function object compiles anew.
            arguments: Arrays, or pytrees of them. They are moved to the state's devices.

        Returns:
            The function's result.
        """
        self._checkup.tick()
        try:
            return self._keeper.run(_Apply(function), *arguments, keys=1)
        finally:
            self._lasting.clear()

    def __len__(self) -> int:
        """The number of transitions held, all envs together."""
        return self._ask(size)

    def can_sample(
        self,
        minimum: int = 1,
        view: View[Any] | None = None,
        *,
        prioritized: bool | None = None,
        newest: int | None = None,
    ) -> bool:
        """Whether at least `minimum` transitions are eligible for `view`, and can be drawn."""
        name = scalar("minimum", minimum), jax.tree.structure(view), prioritized, newest is None
        if self._lasting.get(name):
            return True
        options: Any = {"prioritized": prioritized, "newest": newest}
        if enough := self._ask(can_sample, minimum, view, **options):
            state = self._keeper.state
            self._note_possible(
                name, request_for(state, state.shards.count, view, **options), minimum
            )
        return enough

    @contextlib.contextmanager
    def borrow(self) -> Iterator[State]:
        """Lends the state, with every write in it, for reading. Other threads wait meanwhile.

        The next call that writes or draws consumes it.
        """
        with self._keeper.lock:
            yield self._keeper.flush()

    def snapshot(self) -> State:
        """A copy of the state, which later calls leave alone."""
        with self._keeper.reading() as state:
            return jax.tree.map(jnp.copy, state)

    def save(self, path: Path) -> None:
        """Writes the state to one file, as `jaxreplay.save` does."""
        with self._keeper.reading() as state:
            save(path, state)

    def __getstate__(self) -> tuple[Any, ...]:
        with self._keeper.lock:
            return self.snapshot(), self._seed, self._batch_sharding, self._keeper.keys_used

    def __setstate__(self, parts: tuple[Any, ...]) -> None:
        self._start(*parts[:-1])
        self._keeper.keys_used = parts[-1]

    def __repr__(self) -> str:
        from jaxreplay._src.inspect.text import state_text

        with self._keeper.reading() as state:
            return state_text(state, "Buffer")

    def _repr_html_(self) -> str:
        from jaxreplay._src.inspect.html import state_html

        with self._keeper.reading() as state:
            return state_html(state, "Buffer")

    def _ask(self, question: Callable[..., Array], *arguments: Any, **options: Any) -> Any:
        with self._keeper.reading() as state:
            return question(state, *arguments, **options).item()

    def _note_possible(self, name: Any, request: Request, needed: int) -> None:
        if name not in self._lasting:
            with self._keeper.reading() as state:
                self._lasting[name] = stays_possible(state, request, needed)

    def _deliver(self, request: Request, batches: list[BatchT]) -> list[BatchT]:
        name = jax.tree.structure(request)
        if not self._lasting.get(name):
            if falls_short(request, batches[0]):
                with self._keeper.reading() as state:
                    raise shortage(state, request)
            self._note_possible(name, request, request.needed)
        if self._batch_sharding is None:
            return batches
        with jax.transfer_guard_device_to_host("allow"):
            return jax.device_put(batches, self._batch_sharding)


def _draw_one(state: State, keys: Any, request: Request, key: Array | None) -> tuple[State, Any]:
    return state, draw_batch(state, keys(()) if key is None else key, request)


@dataclasses.dataclass(frozen=True)
class _DrawSeveral:
    count: int

    def __call__(self, state: State, keys: Any, request: Request) -> tuple[State, list[Any]]:
        stack = jax.vmap(lambda key: draw_batch(state, key, request))(keys((self.count,)))
        return state, [jax.tree.map(operator.itemgetter(i), stack) for i in range(self.count)]


@dataclasses.dataclass(frozen=True)
class _Apply:
    function: Callable[..., Any]

    def __call__(self, state: State, keys: Any, *arguments: Any) -> tuple[State, Any]:
        returned = self.function(state, keys(()), *arguments)
        remedy = "It must return (state, result), where the result may be None."
        if not isinstance(returned, tuple) or len(returned) != 2:
            raise TypeError(f"The function returned {type(returned).__name__}. {remedy}")
        check_type("The function's first result", returned[0], State, remedy)
        check_state(returned[0])
        if (returned[0].schema, returned[0].shards) != (state.schema, state.shards):
            raise ValueError(
                "The function must return a state with this buffer's example, envs and sharding."
            )
        return returned
