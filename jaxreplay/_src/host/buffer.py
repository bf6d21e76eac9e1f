"""The pure functions, behind methods that suit a loop in Python."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, Self, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Sharding

from jaxreplay._src.base.arguments import Numbers, check_key, check_type, positive_int
from jaxreplay._src.base.devices import allowing
from jaxreplay._src.base.pytrees import PyTree, is_concrete
from jaxreplay._src.contents.layout import check_arrays
from jaxreplay._src.episodes.index import Index
from jaxreplay._src.episodes.state import State
from jaxreplay._src.files.loading import LoadOptions, load, load_as
from jaxreplay._src.files.npz import Path
from jaxreplay._src.files.saving import save
from jaxreplay._src.functions.calls import check_state
from jaxreplay._src.functions.create import InitOptions, init, init_items
from jaxreplay._src.functions.request import BatchSize, DrawOptions, Request, request_for
from jaxreplay._src.functions.sample import draw_batch
from jaxreplay._src.functions.since import NewSteps, since
from jaxreplay._src.functions.update import extras_write, priorities_write, rewards_write
from jaxreplay._src.host.batches import Batches
from jaxreplay._src.host.checkup import Checkup
from jaxreplay._src.host.keeper import Keeper, traced_error
from jaxreplay._src.host.offload.compressed import Compressed
from jaxreplay._src.host.offload.on_disk import OnDisk
from jaxreplay._src.host.offload.staging import OffloadStaging
from jaxreplay._src.host.offload.store import Fill, Store, copy_of, empty
from jaxreplay._src.host.program import Function
from jaxreplay._src.host.signals import HeldSignals
from jaxreplay._src.host.staging import Staging
from jaxreplay._src.host.supply import Supply
from jaxreplay._src.inputs.step import Step
from jaxreplay._src.views.base import Batch, View
from jaxreplay._src.views.items import ItemBatch
from jaxreplay._src.views.transitions import TransitionBatch

# A group of batches saves calls, but must be copied into single ones. Above this size, the copy
# costs more than the calls.
_MAX_GROUP_BYTES = 2**21


class HostOptions(TypedDict, total=False):
    """The keyword arguments of every way to make a `Buffer`."""

    seed: int
    batch_sharding: Any
    offload: Compressed | OnDisk | None


class BufferOptions(InitOptions, HostOptions, total=False):
    pass


class Buffer[DefaultBatch = Any]:
    """A replay buffer for a Python loop: one state, updated in place, and a stream of keys.

    Each result equals that of the same pure calls in the same order. A write is checked and copied
    at once, waits on the host, and goes in with the next read, in the same compiled call. Any
    thread may call any method, and no interrupt or exception loses the buffer or half a write.

    Args:
        example: One `Step` of one env, as for `init`; or any other pytree, for plain items.
        capacity: In transitions, all envs together.
        seed: Draw number `n` uses `jax.random.fold_in(jax.random.key(seed), n)`.
        batch_sharding: A device or a sharding, where batches arrive; by default the state's.
        offload: `Compressed()` or `OnDisk(folder)` keeps observation leaves of 1 KB or more outside
            the state. Batches and saved files stay the same, bit for bit.
        **options: For `init`, such as `num_envs`, `priority` and `device`.

    Examples:
        >>> import jaxreplay as jrp
        >>> step = jrp.Step(obs=0.0, action=1, reward=1.0, next_obs=0.5, terminated=0, truncated=0)
        >>> buffer = jrp.Buffer(step, capacity=10)
        >>> buffer.add(step)
        >>> len(buffer), buffer.sample(2).next_obs.tolist()
        (1, [0.5, 0.5])
    """

    @overload
    def __init__(
        self: Buffer[TransitionBatch],
        example: Step,
        capacity: int,
        **options: Unpack[BufferOptions],
    ) -> None: ...
    @overload
    def __init__(
        self: Buffer[ItemBatch], example: PyTree, capacity: int, **options: Unpack[BufferOptions]
    ) -> None: ...
    def __init__(
        self,
        example: Step | PyTree,
        capacity: int,
        *,
        seed: int = 0,
        batch_sharding: Any = None,
        offload: Compressed | OnDisk | None = None,
        **options: Any,
    ) -> None:
        if offload is None:
            create: Any = init if isinstance(example, Step) else init_items
            self._start(create(example, capacity, **options), seed, batch_sharding)
        else:
            self._start_offloaded(empty(example, capacity, options), seed, batch_sharding, offload)

    @classmethod
    def from_state[T](
        cls,
        state: State[T],
        *,
        seed: int = 0,
        batch_sharding: Any = None,
        offload: Compressed | OnDisk | None = None,
    ) -> Buffer[T]:
        """Makes a buffer from a state, such as an importer's.

        Args:
            state: It is taken over and consumed, with no copy. With `offload`, or if it is borrowed
                from a buffer that offloads, it is copied and left as it is.
            seed, batch_sharding, offload: As for `Buffer`.

        Returns:
            A buffer that holds what `state` does.

        Examples:
            >>> import jaxreplay as jrp
            >>> len(jrp.Buffer.from_state(jrp.extend(jrp.init_items(0, capacity=10), [7, 8])))
            2
        """
        check_state(state)
        if not is_concrete(state):
            raise traced_error()
        check_arrays(state)
        buffer: Any = cls.__new__(cls)
        if offload is None:
            buffer._start(_with_frames(state), seed, batch_sharding)
        else:
            buffer._start_offloaded(copy_of(state), seed, batch_sharding, offload)
        return buffer

    @classmethod
    def load(
        cls,
        path: Path,
        *,
        seed: int = 0,
        batch_sharding: Any = None,
        offload: Compressed | OnDisk | None = None,
        **options: Unpack[LoadOptions],
    ) -> Buffer[Any]:
        """Makes a buffer from a file that `save` wrote, with or without `offload`.

        Args:
            path: A local file. With `offload`, it may be larger than memory.
            seed, batch_sharding, offload: As for `Buffer`. The file holds none of them.
            **options: For `jaxreplay.load`: `like`, `device` and `sharding`.

        Returns:
            A buffer that holds what the saved one did.

        Examples:
            >>> import tempfile, jaxreplay as jrp
            >>> buffer = jrp.Buffer(0, capacity=10)
            >>> buffer.add(7)
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     buffer.save(f"{folder}/buffer.npz")
            ...     len(jrp.Buffer.load(f"{folder}/buffer.npz", seed=1))
            1
        """
        if offload is None:
            return cls.from_state(load(path, **options), seed=seed, batch_sharding=batch_sharding)
        buffer = cls.__new__(cls)
        fill = functools.partial(load_as, path=path, **options)
        buffer._start_offloaded(fill, seed, batch_sharding, offload)
        return buffer

    def _start(
        self, state: State, seed: int, batch_sharding: Any, store: Store | None = None
    ) -> None:
        if not isinstance(batch_sharding, jax.Device | Sharding | None):
            raise TypeError(
                f"batch_sharding must be a JAX device or a sharding, got {batch_sharding!r}."
            )
        if not isinstance(seed, int | np.integer):
            raise TypeError(f"seed must be an int, got {seed!r}. Give a PRNG key to sample.")
        keeper = self._keeper = Keeper(state, seed)
        self._seed, self._batch_sharding, self._store = seed, batch_sharding, store
        self._staging = (
            OffloadStaging(keeper, store) if store and state.offload else Staging(keeper)
        )
        self._checkup, self._supply = Checkup(keeper), Supply(keeper)

    def _start_offloaded(
        self, fill: Fill, seed: int, batch_sharding: Any, offload: Compressed | OnDisk
    ) -> None:
        store = Store(offload)
        try:
            state, frames = store.filled(fill)
            store.take(frames)
            self._start(state, seed, batch_sharding, store)
        except BaseException:
            store.close()  # So that the next attempt can have the folder.
            raise

    def _replace_state(self, state: State) -> None:
        """For a `Recorder`, whose `state` can be assigned. The caller holds the lock."""
        keeper, store = self._keeper, self._store
        self._supply.forget()
        if store is None or keeper.abstract.offload is None:
            keeper.replace(_with_frames(state))
        elif state.offload is keeper.abstract.offload and store.has_newest(state):
            keeper.replace(state)
        else:
            with keeper.shielded():
                state, frames = store.filled(copy_of(state))
            keeper.wait()
            with HeldSignals():
                keeper.replace(state)
                store.take(frames)

    def close(self) -> None:
        """Frees the state, any offloaded frames and their folder, as leaving `with buffer:` does.

        Batches and snapshots stay usable, but further writes and reads raise `ValueError`. A buffer
        that is never closed frees all this when it is garbage collected.
        """
        with self._keeper.lock:
            self._keeper.close()
            self._supply.forget()
            if self._store:
                self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def capacity(self) -> int:
        """The most transitions held: the capacity asked for, rounded up to whole envs."""
        return self._keeper.abstract.capacity

    @property
    def num_envs(self) -> int | None:
        """The length of the env axis of added steps, or `None` if they have none."""
        return self._keeper.abstract.num_envs

    @property
    def nbytes(self) -> int:
        """The memory that the state takes, on all devices together, without offloaded frames."""
        return self._keeper.abstract.nbytes

    @property
    def offloaded_nbytes(self) -> int:
        """The room that offloaded frames take now, in host memory or on disk."""
        with self._keeper.lock:
            return self._store.frames.nbytes if self._store else 0

    @property
    def env_sizes(self) -> np.ndarray:
        """How many transitions each env holds."""
        return self._keeper.sizes().reshape(tuple(self._keeper.abstract.schema.axes.values()))

    def add(
        self, step: Step | PyTree, *, mask: Numbers | None = None, errors: Numbers | None = None
    ) -> None:
        """Appends one step to each env, or in a buffer of items one item.

        Args:
            step: Leaves of shape `[num_envs, ...]`, or with no env axis if `num_envs` is `None`.
                Its arrays may be reused at once.
            mask: One flag per env; where it is false, the step is ignored.
            errors: One per env, which set the new steps' priorities. Ignored without priorities.

        Examples:
            >>> import jaxreplay as jrp
            >>> buffer = jrp.Buffer(0, capacity=10, num_envs=2)
            >>> buffer.add([7, 8], mask=[True, False])
            >>> buffer.env_sizes.tolist()
            [1, 0]
        """
        self._staging.add(step, mask, errors)
        self._checkup.tick()

    def extend(
        self, steps: Step | PyTree, *, mask: Numbers | None = None, errors: Numbers | None = None
    ) -> None:
        """Appends a block of steps or items. It equals one `add` for each entry of the time axis.

        Args:
            steps: Leaves of shape `[time, num_envs, ...]`, or with no env axis as for `add`.
            mask, errors: As for `add`, with time as their first axis.

        Examples:
            >>> import jaxreplay as jrp
            >>> buffer = jrp.Buffer(0, capacity=10)
            >>> buffer.extend([7, 8, 9])
            >>> len(buffer)
            3
        """
        self._checkup.tick(self._staging.extend(steps, mask, errors))

    def end_episode(self, mask: Numbers | None = None) -> None:
        """Closes open episodes as truncated, as when envs are reset from outside.

        Args:
            mask: One flag per env, for whether to close its episode. By default all are closed.
        """
        self._staging.end_episode(mask)

    def update_priorities(
        self, index: Index, errors: Numbers, *, mask: Numbers | None = None
    ) -> None:
        """Sets the priorities of transitions from their errors, if the buffer has priorities.

        Args:
            index: The transitions, such as `batch.index`. Those evicted since are left out.
            errors: One per transition, such as TD errors.
            mask: One flag per transition; where it is false, nothing changes.

        Examples:
            >>> import jaxreplay as jrp
            >>> buffer = jrp.Buffer(0, capacity=10, priority=jrp.Priority())
            >>> buffer.extend([7, 8, 9])
            >>> buffer.update_priorities(buffer.sample(2).index, [0.5, 2.0])
        """
        checked = priorities_write(index, errors, mask)
        if self._keeper.abstract.priorities is not None:
            self._staging.submit(checked)

    def update_extras(self, index: Index, extras: PyTree, *, mask: Numbers | None = None) -> None:
        """Overwrites the extras of transitions, or in a buffer of items the items.

        Args:
            index: The transitions, such as `batch.index`. Those evicted since are left out.
            extras: Some or all of the example's extras, with the axes of `index` in front.
            mask: One flag per transition; where it is false, nothing changes.
        """
        self._staging.submit(extras_write(self._keeper.abstract, index, extras, mask))

    def update_rewards(
        self, index: Index, rewards: Numbers, *, mask: Numbers | None = None
    ) -> None:
        """Overwrites the rewards of transitions.

        Args:
            index: The transitions, such as `batch.index`. Those evicted since are left out.
            rewards: One per transition, in the shape of the example's reward.
            mask: One flag per transition; where it is false, nothing changes.
        """
        self._staging.submit(rewards_write(self._keeper.abstract, index, rewards, mask))

    def since(self, bookmark: Index | None, length: int) -> NewSteps:
        """Reads each env's next steps after a bookmark, in order, as `jaxreplay.since` does.

        Args:
            bookmark: That of the previous call, or `None` to start at the oldest held step.
            length: The most steps to read per env.

        Returns:
            The steps, their mask, the next bookmark, and how many were evicted unread.
        """
        with self._keeper.reading() as state:
            new = since(state, bookmark, length)
            # An accelerator could otherwise ask for offloaded frames after `close`.
            return jax.block_until_ready(new) if state.offload else new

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
    def sample[BatchT: Batch](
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
            batch_size: An int or a shape, such as `(updates, 256)`.
            view: By default `Transitions()`, or for a buffer of items `Items()`.
            key: Replaces the buffer's next key, which is then kept for the next draw.
            **options: Those of `jaxreplay.sample`, such as `beta` and `hindsight`.

        Returns:
            The view's batch, on `batch_sharding` if the buffer has one.

        Raises:
            ValueError: If too few transitions are eligible.

        Examples:
            >>> import jaxreplay as jrp
            >>> step = jrp.Step(0.0, 1, 1.0, 0.5, False, False)
            >>> buffer = jrp.Buffer(step, capacity=10)
            >>> buffer.add(step)
            >>> buffer.sample(2, jrp.Transitions(gamma=0.5)).discount.tolist()
            [0.5, 0.5]
        """
        request = request_for(self._keeper.abstract, batch_size, view, **options)
        if key is not None:
            check_key(key)
        self._checkup.tick()
        batch = self._launch(_draw_one, request, key, keys=key is None)()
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
    def batches[BatchT: Batch](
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
            batch_size, view, **options: As for `sample`, and the same for every batch.
            ahead: How many batches are drawn at a time, as far as they fit in 2 MiB. A batch is at
                most twice that many draws old, and has seen no write since.

        Returns:
            The iterator. It raises as `sample` does, and can be used again afterwards.

        Examples:
            >>> import jaxreplay as jrp
            >>> buffer = jrp.Buffer(0, capacity=10)
            >>> buffer.add(7)
            >>> next(buffer.batches(2, ahead=2)).data.tolist()
            [7, 7]
        """
        request = request_for(self._keeper.abstract, batch_size, view, **options)
        key = jax.eval_shape(jax.random.key, 0)
        batch = jax.tree.leaves(jax.eval_shape(draw_batch, self._keeper.abstract, key, request))
        fitting = _MAX_GROUP_BYTES // sum(leaf.size * leaf.dtype.itemsize for leaf in batch)
        ahead = min(positive_int("ahead", ahead), max(fitting, 1))
        draw = functools.partial(self._launch, _DrawSeveral(ahead), request, keys=ahead)
        return Batches(draw, lambda group: self._deliver(request, group()), self._keeper.lock)

    def apply[T](
        self, function: Callable[..., tuple[State, T]], *arguments: Any, donate: bool = False
    ) -> T:
        """Runs your own function on the state, compiled and in place, after the waiting writes.

        Args:
            function: `(state, key, *arguments) -> (state, result)`, as `jax.jit` takes it. Define
                it once, since each new function object compiles anew.
            *arguments: Arrays, or pytrees of them. They are moved to the state's devices.
            donate: Lets the result reuse the memory of all `arguments`, as `jax.jit` does with
                `donate_argnums`. They are then gone, even if Ctrl-C stops the call.

        Returns:
            The function's result.

        Examples:
            >>> import jaxreplay as jrp
            >>> def total(state, key, scale):
            ...     return state, scale * jrp.sample(state, key, 2).data.sum()
            >>> buffer = jrp.Buffer(0, capacity=10)
            >>> buffer.add(7)
            >>> int(buffer.apply(total, 10))
            140
        """
        self._checkup.tick()
        changes = self._keeper.changes
        try:
            result = self._launch(_Apply(function), *arguments, keys=1, donate=donate)
            if self._keeper.abstract.offload:
                self._keeper.wait()  # The result may be None, which says nothing of the reads.
            return result()
        finally:
            if self._keeper.changes != changes:
                self._supply.forget()

    def __len__(self) -> int:
        """The number of transitions held, all envs together."""
        return int(self._keeper.sizes().sum())

    def can_sample(
        self,
        minimum: int = 1,
        view: View[Any] | None = None,
        *,
        prioritized: bool | None = None,
        newest: int | None = None,
    ) -> bool:
        """Whether a draw has enough to choose from. For most views, asking is free once it has.

        Args:
            minimum: How many transitions must be eligible.
            view, prioritized, newest: As for `sample`.

        Returns:
            Whether at least `minimum` transitions are eligible for `view`, and can be drawn.
        """
        return self._supply.reaches(minimum, view, prioritized, newest)

    @contextlib.contextmanager
    def borrow(self) -> Iterator[State]:
        """Lends the state, with every write in it, for reading. Other threads wait meanwhile.

        Returns:
            A context that gives the state. The next call that writes or draws consumes it.

        Examples:
            >>> import jaxreplay as jrp
            >>> buffer = jrp.Buffer(0, capacity=10)
            >>> buffer.extend([7, 8])
            >>> with buffer.borrow() as state:
            ...     int(jrp.get(state, jrp.locate(state, -1)).data)
            8
        """
        with self._keeper.lock:
            yield self._keeper.flush()

    def snapshot(self) -> State:
        """Copies the state.

        Returns:
            A state that later calls leave alone. It holds any offloaded frames itself, at their
            full size.
        """
        with self._keeper.reading() as state:
            return _with_frames(state) if state.offload else jax.tree.map(jnp.copy, state)

    def save(self, path: Path) -> None:
        """Writes all that the buffer holds to one npz file, as `jaxreplay.save` does.

        Args:
            path: A local file. One already there is replaced only once the new one is whole.
        """
        with self._keeper.reading() as state:
            save(path, state)

    def __getstate__(self) -> tuple[Any, ...]:
        offload = self._store and self._store.offload
        if isinstance(offload, OnDisk):
            raise TypeError(
                "A Buffer on disk cannot be pickled or copied, since two cannot share a folder. "
                "Use save, and Buffer.load with another folder."
            )
        with self._keeper.lock:
            keys_used = self._keeper.keys_used
            return self.snapshot(), self._seed, self._batch_sharding, offload, keys_used

    def __setstate__(self, parts: tuple[Any, ...]) -> None:
        state, seed, batch_sharding, offload, keys_used = parts
        check_arrays(state)
        if offload is None:
            self._start(state, seed, batch_sharding)
        else:
            self._start_offloaded(copy_of(state), seed, batch_sharding, offload)
        self._keeper.keys_used = keys_used

    def __repr__(self) -> str:
        from jaxreplay._src.inspect.text import state_text

        if self._keeper.is_closed:
            return "Buffer(closed)"
        with self._keeper.reading() as state:
            return state_text(state, "Buffer")

    def _repr_html_(self) -> str:
        from jaxreplay._src.inspect.html import state_html

        if self._keeper.is_closed:
            return repr(self)
        with self._keeper.reading() as state:
            return state_html(state, "Buffer")

    def _launch(self, function: Function, *arguments: Any, **options: Any) -> Callable[[], Any]:
        """Starts a call that may read frames, and gives a function that returns its result."""
        confirmed = self._store.watch() if self._store else None
        result = self._keeper.run(function, *arguments, **options)
        return lambda: confirmed(result) if confirmed else result

    def _deliver[BatchT: Batch](self, request: Request, batches: list[BatchT]) -> list[BatchT]:
        self._supply.check(request, batches[0])
        if self._batch_sharding is None:
            return batches
        with allowing(jax.transfer_guard_device_to_host):
            return jax.device_put(batches, self._batch_sharding)


def _with_frames(state: State) -> State:
    """`state`, or if its frames are offloaded, a copy that holds them itself."""
    try:
        return copy_of(state)(lambda layout: layout) if state.offload else state
    except MemoryError as error:
        raise MemoryError(
            "A snapshot or a pickle of an offloaded buffer takes the memory of a plain one of its "
            "capacity, and there is not that much. Use save and Buffer.load, which stream."
        ) from error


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
        if any(
            getattr(returned[0], x) != getattr(state, x) for x in ("schema", "shards", "offload")
        ):
            raise ValueError(
                "The function must return a state with this buffer's example, envs, sharding and "
                "offload. Derive it from the state that it is given."
            )
        results = jax.tree.leaves(returned[1], is_leaf=lambda x: isinstance(x, State))
        if any(isinstance(result, State) and result.offload for result in results):
            raise ValueError(
                "The function's result holds a state whose frames are offloaded, and it would "
                "outlive them. Take the Buffer's snapshot() after the call."
            )
        return returned
