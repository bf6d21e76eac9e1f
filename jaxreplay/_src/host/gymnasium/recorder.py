"""The wrapper that users hold, and its access to the buffer."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Unpack

import gymnasium
import numpy as np
from gymnasium.utils import RecordConstructorArgs
from gymnasium.vector import VectorEnv, VectorWrapper
from jax.sharding import NamedSharding

from jaxreplay._src.base.pytrees import PyTree, is_concrete
from jaxreplay._src.contents.layout import check_arrays
from jaxreplay._src.episodes.index import Index
from jaxreplay._src.episodes.state import State, check_takes_steps
from jaxreplay._src.functions.calls import check_state
from jaxreplay._src.host.buffer import Buffer, HostOptions
from jaxreplay._src.host.gymnasium.tracker import Tracker
from jaxreplay._src.host.keeper import traced_error
from jaxreplay._src.inputs.schema import summary
from jaxreplay._src.inputs.step import Step
from jaxreplay._src.priorities.settings import Priority

if TYPE_CHECKING:
    # Only the env says which kind of wrapper a Recorder is, so type checkers take it for either.
    _Wrapper = Any
else:
    _Wrapper = RecordConstructorArgs


class RecorderOptions(HostOptions, total=False):
    """Those of `Buffer`, but for `num_envs`, which the env gives."""

    priority: Priority | None
    mean_episode_length: float | None
    sharding: NamedSharding | None
    device: Any


class Recorder(_Wrapper):
    """Wraps a single or vector env, and adds each of its transitions to `buffer`.

    It is a `gymnasium.Wrapper` or a `VectorWrapper`, as `env` needs, and returns what `env` does.
    What it stores is exactly what the env did, or it raises.

    Closing it closes the env, and leaves `buffer` usable.

    Args:
        env: A `gymnasium.Env` or `VectorEnv`, with any kind of autoreset.
        capacity: In transitions, all envs together.
        frame_axis: For observations that arrive as stacks, the axis of frames in one env's. Only
            the newest frame is stored, and a view's `frame_stack` restores the rest. If leaves
            differ, a dict or tuple like the observation, with None for a leaf that is no stack.
        edit: `(step, info) -> step`, called before each step is stored.
        extras: An example of one env's extras, which `edit` then fills in.
        **options: For `Buffer`, such as `priority`, `offload`, `device` and `seed`.

    Examples:
        >>> import gymnasium
        >>> from jaxreplay.gymnasium import Recorder
        >>> env = Recorder(gymnasium.make("CartPole-v1"), capacity=100)
        >>> obs, info = env.reset(seed=0)
        >>> obs, reward, terminated, truncated, info = env.step(1)
        >>> len(env.buffer)
        1
    """

    env: Any

    def __new__(cls, env: Any = None, *arguments: Any, **options: Any) -> Recorder:
        if cls is Recorder:
            cls = VectorRecorder if isinstance(env, VectorEnv) else SingleRecorder
        return object.__new__(cls)

    def __init__(
        self,
        env: Any,
        capacity: int,
        *,
        frame_axis: Any = None,
        edit: Callable[[Step, Any], Step] | None = None,
        extras: PyTree = None,
        **options: Unpack[RecorderOptions],
    ) -> None:
        if not isinstance(env, gymnasium.Env | VectorEnv):
            raise TypeError(
                f"env must be a gymnasium.Env or VectorEnv, got {type(env).__name__}. For other "
                "libraries, see jaxreplay.adapters."
            )
        # Gymnasium puts these in `spec`.
        self._saved_kwargs = _Options(
            options, capacity=capacity, frame_axis=frame_axis, edit=edit, extras=extras
        )
        (VectorWrapper if isinstance(env, VectorEnv) else gymnasium.Wrapper).__init__(self, env)
        self._tracker = Tracker(env, **self._saved_kwargs)
        self._stepping_thread = threading.get_ident()

    @property
    def buffer(self) -> Buffer:
        """Holds the steps. Any thread may use it."""
        return self._tracker.buffer

    @property
    def state(self) -> State:
        """The buffer's state, borrowed until the next call that writes to it or draws from it.

        A state that is assigned is taken over, and so is consumed by the next of those calls. It
        keeps its own capacity and options. With `offload`, a state from elsewhere is copied.
        """
        return self.buffer._keeper.lend()

    @state.setter
    def state(self, state: State) -> None:
        keeper = self.buffer._keeper
        with keeper.lock:
            old = keeper.flush()
            _check_fits(state, old)
            same_steps = old.is_donated or np.array_equal(old.cursor.serial, state.cursor.serial)
            if not same_steps and threading.get_ident() != self._stepping_thread:
                raise RuntimeError(
                    "Another thread steps the env, and state lacks its latest steps, so assigning "
                    "would lose them. Change it through the Recorder's .buffer, with "
                    "update_priorities or apply. To start afresh, first reset in this thread."
                )
            self._tracker.go_on_in(state, same_steps)

    def snapshot(self) -> State:
        """Copies the buffer's state.

        Returns:
            A state that later calls leave alone, as from `buffer.snapshot`.
        """
        return self.buffer.snapshot()

    def update_priorities(self, index: Index, errors: Any, *, mask: Any = None) -> None:
        """Sets the priorities of transitions from their errors, as `buffer.update_priorities` does.

        Args:
            index: The transitions, such as `batch.index`.
            errors: One per transition, such as TD errors.
            mask: One flag per transition; where it is false, nothing changes.
        """
        self.buffer.update_priorities(index, errors, mask=mask)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        """Resets the env, and closes the episodes that this cuts short as truncated.

        Args:
            seed, options: For the env. A vector env's `options` may hold a `reset_mask`.

        Returns:
            The env's own `(obs, info)`.
        """
        self._stepping_thread = threading.get_ident()
        return self._tracker.reset(seed, options)

    def step(self, action: Any) -> Any:
        """Steps the env, and records what it did.

        Args:
            action: For the env.

        Returns:
            The env's own `(obs, reward, terminated, truncated, info)`.
        """
        self._stepping_thread = threading.get_ident()
        self._tracker.buffer._checkup.tick()
        return self._tracker.step(action)


def _check_fits(state: State, old: State) -> None:
    check_state(state)
    if not is_concrete(state):
        raise traced_error()
    if state.num_envs != old.num_envs:
        raise ValueError(
            f"state must have this env's num_envs={old.num_envs}, got {state.num_envs}. A "
            "dataset importer takes num_envs too."
        )
    if state.schema != old.schema:
        raise ValueError(
            f"state must hold this env's steps, {summary(old.schema.example)}, got "
            f"{summary(state.schema.example)}. Use one with the same spaces and frame_axis."
        )
    check_arrays(state)
    check_takes_steps(state)
    if old.priorities and not state.priorities:
        raise ValueError(
            "This Recorder has priorities, but state has none, so they would stop working. "
            "Make or import the state with priority=, or the Recorder without it."
        )


class _Options(dict[str, Any]):
    def __deepcopy__(self, memo: Any) -> _Options:
        """Outer wrappers deep-copy `spec`, which fails on a JAX device, so this copy is shallow."""
        return _Options(self)


class SingleRecorder(Recorder, gymnasium.Wrapper[Any, Any, Any, Any]):
    pass


class VectorRecorder(Recorder, VectorWrapper):
    pass
