"""The wrapper that users hold, and its access to the buffer."""

import threading
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils import RecordConstructorArgs
from gymnasium.vector import VectorEnv, VectorWrapper

from jaxreplay._src.base.pytrees import PyTree, is_concrete
from jaxreplay._src.contents.layout import check_arrays
from jaxreplay._src.episodes.index import Index
from jaxreplay._src.episodes.state import State, check_takes_steps
from jaxreplay._src.functions.calls import check_state
from jaxreplay._src.host.buffer import Buffer
from jaxreplay._src.host.gymnasium.tracker import Tracker
from jaxreplay._src.host.keeper import traced_error
from jaxreplay._src.inputs.schema import summary
from jaxreplay._src.inputs.step import Step


class Recorder(RecordConstructorArgs):
    """Wraps a single or vector env, and adds each of its transitions to `buffer`.

    It is a `gymnasium.Wrapper` or a `VectorWrapper`, as `env` needs, and returns what `env` does.
    What it stores is exactly what the env did, or it raises.

    Args:
        capacity: In transitions, all envs together.
        frame_axis: For observations that arrive as stacks, the axis of frames in one env's. Only
            the newest frame is stored, and a view's `frame_stack` restores the rest. If leaves
            differ, a dict or tuple like the observation, with None for a leaf that is no stack.
        edit: `(step, info) -> step`, called before each step is stored.
        extras: An example of one env's extras, which `edit` then fills in.
        options: For `Buffer`, such as `priority`, `device` and `seed`.

    >>> env = Recorder(gymnasium.make("CartPole-v1"), capacity=100)
    >>> obs, info = env.reset(seed=0)
    >>> obs, reward, terminated, truncated, info = env.step(1)
    >>> len(env.buffer)
    1
    """

    env: Any

    def __new__(cls, env: Any = None, *arguments: Any, **options: Any) -> "Recorder":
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
        **options: Any,
    ) -> None:
        if not isinstance(env, gymnasium.Env | VectorEnv):
            raise TypeError(
                f"env must be a gymnasium.Env or VectorEnv, got {type(env).__name__}. For other "
                "libraries, see jaxreplay.adapters."
            )
        options |= {"capacity": capacity, "frame_axis": frame_axis, "edit": edit, "extras": extras}
        self._saved_kwargs = _Options(options)  # Gymnasium puts them in `spec`.
        (VectorWrapper if isinstance(env, VectorEnv) else gymnasium.Wrapper).__init__(self, env)
        self._tracker = Tracker(env, **options)
        self._stepping_thread = threading.get_ident()

    @property
    def buffer(self) -> Buffer:
        """Holds the steps. Any thread may use it."""
        return self._tracker.buffer

    @property
    def state(self) -> State:
        """The buffer's state, borrowed until the next call that writes to it or draws from it.

        A state that is assigned is taken over, and so is consumed by the next of those calls. It
        keeps its own capacity and options.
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
        """A copy of `state` that stays usable."""
        return self.buffer.snapshot()

    def update_priorities(self, index: Index, errors: Any, *, mask: Any = None) -> None:
        """`buffer.update_priorities`."""
        self.buffer.update_priorities(index, errors, mask=mask)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        """Resets the env, and closes the episodes that this cuts short as truncated."""
        self._stepping_thread = threading.get_ident()
        return self._tracker.reset(seed, options)

    def step(self, action: Any) -> Any:
        """Steps the env, and records what it did."""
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
    def __deepcopy__(self, memo: Any) -> "_Options":
        """Each outer wrapper copies its `spec`, and a JAX device cannot be copied."""
        return _Options(self)


class SingleRecorder(Recorder, gymnasium.Wrapper[Any, Any, Any, Any]):
    pass


class VectorRecorder(Recorder, VectorWrapper):
    pass
